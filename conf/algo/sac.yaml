# @package _global_
# RL Baselines3 Zoo's settings for Pendulum.
defaults:
  - override /policy: soft_actor_critic

algo:
  _target_: rollspec.training.SAC
  lr: 1e-3
  weight_decay: 0.0
  gamma: 0.99
  tau: 0.005
  buffer_size: 1_000_000
  minibatch_size: 256
  n_steps: 1
  learning_starts: 100
  updates_per_frame: 1.0
  max_grad_norm: null
  schedules:
    lr: constant
  compile: auto
