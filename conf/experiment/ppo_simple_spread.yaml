# @package _global_
# MAPPO: three agents share one actor, and their critic reads the global state.
defaults:
  - override /env: simple_spread

total_frames: 200_000
collector: {num_envs: 40, frames_per_batch: 1000}
policy: {central_critic: true, hidden_sizes: [128, 128], activation: relu, normalize_observations: true}
algo:
  lr: 2e-3
  epochs: 10
  minibatch_size: 334
  gamma: 0.9
  lmbda: 0.6
  entropy_coeff: 0.01
  schedules: {clip_epsilon: constant}
