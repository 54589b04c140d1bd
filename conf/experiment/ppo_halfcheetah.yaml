# @package _global_
# CleanRL's settings for MuJoCo, but over 4 envs and with minibatches of 128, not 1 and 64.
defaults:
  - override /env: halfcheetah

total_frames: 999_424
collector: {num_envs: 4, frames_per_batch: 2048}
policy: {normalize_observations: true}
algo:
  lr: 3e-4
  epochs: 10
  minibatch_size: 128
  gamma: 0.99
  lmbda: 0.95
  schedules: {clip_epsilon: constant}
