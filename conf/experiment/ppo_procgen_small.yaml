# @package _global_
# Ten levels of CoinRun, for a CPU.
defaults:
  - ppo_procgen
  - _self_

total_frames: 819_200
env: {kwargs: {start_level: 0, num_levels: 10}}
collector: {num_envs: 32, frames_per_batch: 2048}
algo:
  epochs: 2
  minibatch_size: 256
  gamma: 0.99
  lmbda: 0.9
  schedules: {lr: linear}
eval:
  episodes: 0
  final_episodes: 200
  env:  # all two billion levels, among which a training level hardly ever comes up
    id: ${env.id}
    kwargs: {game: "${env.kwargs.game}", num_levels: 0}
    wrappers: ${env.wrappers}
    batched: true
replays: {count: 0}
