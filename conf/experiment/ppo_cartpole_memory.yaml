# @package _global_
# With `policy.recurrent=null policy.previous_action=false`, this is the feed-forward baseline.
defaults:
  - override /env: cartpole_memory

total_frames: 499_712
collector: {num_envs: 32, frames_per_batch: 2048}
policy: {recurrent: gru, previous_action: true, normalize_observations: true, hidden_sizes: [64]}
eval: {episodes: 32}
algo:
  lr: 2e-3
  epochs: 6
  minibatch_size: 512
  sequence_length: 8
  gamma: 0.98
  lmbda: 0.9
  schedules: {clip_epsilon: constant}
