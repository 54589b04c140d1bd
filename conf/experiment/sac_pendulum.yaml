# @package _global_
# Its networks are 128 wide, not the Zoo's 256.
defaults:
  - override /env: pendulum
  - override /algo: sac

total_frames: 20_000
policy: {hidden_sizes: [128, 128]}
collector: {num_envs: 4, frames_per_batch: 100, init_random_frames: 100}
