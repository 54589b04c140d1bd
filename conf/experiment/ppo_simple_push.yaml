# @package _global_
# IPPO for both sides: an agent heads for a goal, and an adversary that is not told which tries to keep it away.
# The sum of their returns says little, so the best checkpoint is the last.
defaults:
  - override /env: simple_push

total_frames: 60_000
collector: {num_envs: 40, frames_per_batch: 1000}
policy: {normalize_observations: true}
eval: {episodes: 0}
algo:
  lr: 2e-3
  epochs: 6
  minibatch_size: 334
  gamma: 0.9
  lmbda: 0.7
  entropy_coeff: 0.01
  schedules: {clip_epsilon: constant}
