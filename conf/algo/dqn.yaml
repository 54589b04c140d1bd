# @package _global_
# RL Baselines3 Zoo's settings for CartPole.
defaults:
  - override /policy: q_network

algo:
  _target_: rollspec.training.DQN
  lr: 2.3e-3
  weight_decay: 0.0
  gamma: 0.99
  buffer_size: 100_000
  minibatch_size: 64
  n_steps: 1
  learning_starts: 1000
  updates_per_frame: 0.5
  target_update_every: 128
  final_epsilon: 0.04
  exploration_fraction: 0.16
  double: false
  max_grad_norm: 10.0
  schedules:
    lr: constant
  compile: auto
