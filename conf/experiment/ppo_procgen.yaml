# @package _global_
# The Procgen paper's settings for its easy mode, but with the Nature CNN and shorter batches.
defaults:
  - override /env: procgen

total_frames: 25_000_000
collector: {num_envs: 64, frames_per_batch: 4096}
algo:
  lr: 5e-4
  epochs: 3
  minibatch_size: 512
  gamma: 0.999
  lmbda: 0.95
  entropy_coeff: 0.01
  schedules: {lr: constant, clip_epsilon: constant}
eval: {greedy: false}
episode_keys: [level_seed]
