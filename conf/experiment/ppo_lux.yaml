# @package _global_
# Each env takes seconds to start, so there are few of them.
defaults:
  - override /env: lux

total_frames: 20_480
collector: {num_envs: 2, frames_per_batch: 1024}
algo: {epochs: 4, gamma: 0.99, lmbda: 0.95, schedules: {clip_epsilon: constant}}
callbacks:
  self_play: {_target_: rollspec.training.SelfPlay, every: 4096, recent: 3}
checkpoint: {every: 20_480}
eval: {key: win, episodes: 0, final_episodes: 20, num_envs: 1, greedy: false, env_attrs: {opponents: [random]}}
replays: {count: 2}
episode_keys: [win]
