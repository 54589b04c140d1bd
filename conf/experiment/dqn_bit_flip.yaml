# @package _global_
# With buffer=uniform, it hardly ever reaches a goal.
defaults:
  - override /env: bit_flip
  - override /algo: dqn
  - override /buffer: hindsight

total_frames: 20_480
policy: {hidden_sizes: [128]}
collector: {num_envs: 16, frames_per_batch: 256}
eval: {episodes: 32, key: is_success}
episode_keys: [is_success]
trackers:
  success_rate: {key: is_success, statistic: mean, window: 100}
algo:
  lr: 3e-3
  gamma: 0.9
  minibatch_size: 128
  updates_per_frame: 0.125
  target_update_every: 50
  final_epsilon: 0.1
