# @package _global_
# One small network scores every move of every unit, and learns against a random player.
defaults:
  - override /env: lux

total_frames: 30_720
env:
  kwargs: {view: moves, sight_reward: 0.002}
  wrappers:  # or a match's result, which is mostly luck at first, drowns the points
    - {id: gymnasium.wrappers.ClipReward, kwargs: {max_reward: 0.1}}
collector: {num_envs: 2, frames_per_batch: 1024}
policy: {score_rows: true, hidden_sizes: [32]}
algo: {lr: 1e-2, epochs: 16, gamma: 0.9, lmbda: 0.8, clip_epsilon: 0.4, schedules: {clip_epsilon: constant}}
eval: {key: win, episodes: 0, final_episodes: 100, num_envs: 1, greedy: false}
checkpoint: {every: 30_720}
replays: {count: 1}
episode_keys: [win]
trackers:
  win_mean: {key: win, window: 20}
