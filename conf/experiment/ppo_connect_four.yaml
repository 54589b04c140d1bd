# @package _global_
defaults:
  - override /env: connect_four

total_frames: 81_920
collector: {num_envs: 32, frames_per_batch: 1024}
algo: {epochs: 3, gamma: 0.95, lmbda: 0.8, entropy_coeff: 0.01, normalize_rewards: false, schedules: {clip_epsilon: constant}}
callbacks:
  self_play: {_target_: rollspec.training.SelfPlay, every: 8192, recent: 4, others: [random]}
checkpoint: {every: 20_480}
eval: {key: win, episodes: 100, final_episodes: 500, env_attrs: {opponents: [random]}}
replays: {opponent: self}
episode_keys: [win, side]
trackers:
  win_rate: {key: win, window: 500}
