# @package _global_
defaults:
  - override /env: mario

total_frames: 5_000_000
collector: {num_envs: 8, frames_per_batch: 1024}
algo:
  lr: 2.5e-4
  epochs: 4
  gamma: 0.9
  lmbda: 0.95
  entropy_coeff: 0.01
  schedules: {clip_epsilon: constant}
eval: {key: x_pos, greedy: false, max_steps: 2000}
episode_keys: [x_pos, flag_get]
trackers:
  x_pos_mean: {key: x_pos}
  x_pos_best: {key: x_pos, statistic: best}
