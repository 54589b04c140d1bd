# @package _global_
# A smaller picture and a higher learning rate, for a CPU.
defaults:
  - ppo_mario
  - _self_

total_frames: 204_800
env:
  wrappers:
    - {id: gymnasium.wrappers.MaxAndSkipObservation, kwargs: {skip: 4}}
    - {id: gymnasium.wrappers.ResizeObservation, kwargs: {shape: [60, 60]}}
    - id: rollspec.envs.Silhouettes  # in grey, the enemies are nearly the sky's shade
    - {id: gymnasium.wrappers.FrameStackObservation, kwargs: {stack_size: 4}}
collector: {frames_per_batch: 512}
algo: {lr: 4e-4, minibatch_size: 128, gamma: 0.95, lmbda: 0.9}
eval: {episodes: 0, final_episodes: 50}
replays: {count: 0}
