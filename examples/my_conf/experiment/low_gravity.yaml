# @package _global_
env:
  id: Pendulum-v1
  kwargs: {g: 4.0}
policy: {hidden_sizes: [32, 32]}
algo: {gamma: 0.9, epochs: 4}
total_frames: 4096
eval: {episodes: 0, final_episodes: 10}
checkpoint: {every: 2048}
callbacks:
  effort: {_target_: my_callbacks.MeanEffort}
