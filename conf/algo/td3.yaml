# @package _global_
# Stable-Baselines3's defaults.
defaults:
  - override /policy: deterministic_actor_critic

algo:
  _target_: rollspec.training.TD3
  lr: 1e-3
  weight_decay: 0.0
  gamma: 0.99
  tau: 0.005
  policy_delay: 2
  target_noise: 0.2
  target_noise_clip: 0.5
  buffer_size: 1_000_000
  minibatch_size: 256
  n_steps: 1
  learning_starts: 100
  updates_per_frame: 1.0
  max_grad_norm: null
  schedules:
    lr: constant
  compile: auto
