# @package _global_
# The PPO paper's settings for Atari. Add collector.device=cuda if there is a GPU.
defaults:
  - override /env: pong

total_frames: 10_000_000
collector: {num_envs: 8, frames_per_batch: 1024}
algo:
  lr: 2.5e-4
  epochs: 4
  minibatch_size: 256
  gamma: 0.99
  lmbda: 0.95
  clip_epsilon: 0.1
  entropy_coeff: 0.01
  normalize_rewards: false
  schedules: {clip_epsilon: constant}
