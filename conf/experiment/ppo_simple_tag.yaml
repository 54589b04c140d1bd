# @package _global_
# IPPO for both sides: three slow adversaries chase one fast agent. The best checkpoint is the last.
defaults:
  - override /env: simple_tag

total_frames: 250_000
collector: {num_envs: 40, frames_per_batch: 1000}
policy: {hidden_sizes: [128, 128], activation: relu, normalize_observations: true}
eval: {episodes: 0}
algo:
  lr: 1e-3
  epochs: 6
  minibatch_size: 334
  gamma: 0.9
  lmbda: 0.7
  entropy_coeff: 0.01
  schedules: {clip_epsilon: constant}
