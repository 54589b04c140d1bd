# @package _global_
# A short run, for comparing algo.n_steps and buffer=prioritized with neither.
defaults:
  - override /env: acrobot
  - override /algo: dqn

total_frames: 30_720
policy: {hidden_sizes: [64, 64]}
algo: {lr: 1e-3, updates_per_frame: 0.25, double: true, final_epsilon: 0.1}
