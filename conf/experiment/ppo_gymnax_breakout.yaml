# @package _global_
# MinAtar's Breakout, in JAX. It is still improving at the end: 409,600 frames score several times as much.
defaults:
  - override /env: gymnax

total_frames: 81_920
collector: {num_envs: 128, num_workers: 0, frames_per_batch: 4096}
policy: {hidden_sizes: [64, 64], activation: relu}
algo:
  lr: 5e-3
  epochs: 2
  minibatch_size: 512
  gamma: 0.99
  lmbda: 0.9
  entropy_coeff: 0.01
  schedules: {clip_epsilon: constant}
checkpoint: {every: 40_960}
eval: {episodes: 100, num_envs: 100}
replays: {count: 0}
