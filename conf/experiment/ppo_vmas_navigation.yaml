# @package _global_
# IPPO: three agents share one policy, and each is to reach its own goal without touching another.
defaults:
  - override /env: vmas

total_frames: 192_000
env: {kwargs: {n_agents: 3}}
collector: {num_envs: 256, num_workers: 0, frames_per_batch: 6400}
algo:
  lr: 3e-3
  epochs: 4
  minibatch_size: 800
  gamma: 0.95
  lmbda: 0.8
  entropy_coeff: 0.001
  schedules: {clip_epsilon: constant}
checkpoint: {every: 64_000}
eval: {episodes: 100, num_envs: 100}
replays: {count: 0}
