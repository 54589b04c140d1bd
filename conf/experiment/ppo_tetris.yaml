# @package _global_
defaults:
  - override /env: tetris

total_frames: 40_960
collector: {num_envs: 16, frames_per_batch: 1024}
policy: {score_rows: true, hidden_sizes: [32, 32]}
algo:
  lr: 3e-3
  epochs: 4
  gamma: 0.9
  lmbda: 0.8
  reward_weights: [1.0, 1.0, 1.0]  # lines, holes, losing
  schedules: {clip_epsilon: constant}
checkpoint: {every: 20_480}
eval: {key: lines, final_episodes: 200}
episode_keys: [lines, score]
trackers:
  lines_mean: {key: lines, window: 30}
  score_p10: {key: score, statistic: p10}
  score_p50: {key: score, statistic: p50}
  score_p90: {key: score, statistic: p90}
  score_per_line: {key: score, statistic: ratio, per: lines}
