# @package _global_
# The Zoo's discount and noise, with far smaller networks.
defaults:
  - override /env: pendulum
  - override /algo: td3

total_frames: 20_000
policy: {hidden_sizes: [64, 64]}
collector: {num_envs: 4, frames_per_batch: 100, init_random_frames: 1000}
algo: {lr: 2e-3, gamma: 0.98, tau: 0.02, minibatch_size: 128, learning_starts: 1000, updates_per_frame: 0.5}
