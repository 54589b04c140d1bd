# @package _global_
# RL Baselines3 Zoo's settings, with normalised rewards.
defaults:
  - override /env: lunarlander

total_frames: 999_424
collector: {num_envs: 16, frames_per_batch: 16_384}
eval: {episodes: 32}
algo:
  lr: 3e-4
  epochs: 4
  minibatch_size: 64
  gamma: 0.999
  lmbda: 0.98
  entropy_coeff: 0.01
  schedules: {lr: constant, clip_epsilon: constant}
