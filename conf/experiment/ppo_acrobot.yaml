# @package _global_
# CleanRL's settings for classic control, with normalised rewards.
defaults:
  - override /env: acrobot

total_frames: 499_712
collector: {num_envs: 4, frames_per_batch: 512}
eval: {episodes: 32}
algo:
  lr: 2.5e-4
  epochs: 4
  minibatch_size: 128
  gamma: 0.99
  lmbda: 0.95
  entropy_coeff: 0.01
  schedules: {clip_epsilon: constant}
