# @package _global_
defaults:
  - override /algo: dqn

total_frames: 99_840
checkpoint: {every: 5120}
eval: {episodes: 32}
