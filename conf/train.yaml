defaults:
  - _self_
  - env: cartpole
  - collector: local
  - policy: actor_critic
  - algo: ppo
  - buffer: uniform
  - logger: csv
  - experiment: ppo_cartpole
  - override hydra/job_logging: none

seed: 0  # null draws one
total_frames: 100_000
resume: null  # a run folder to go on with; auto goes on in the job's own folder, if that has a run
init_from: null  # a run folder or a checkpoint, whose policy this run starts from
threads: auto  # the learner's: 1 for a small policy, else torch's default
rank_timeout: 600  # under torchrun: seconds that a rank waits for another, before it ends
progress: true
objective: eval_return_mean  # the entry of the summary that a sweep's job returns, or a list of them

checkpoint:
  every: null  # frames between evaluations and checkpoints; null is a tenth of the run
  keep: 3  # besides the best

eval:
  episodes: 10  # at each checkpoint; 0 makes the last checkpoint the best
  final_episodes: 100  # for the summary: the best checkpoint, on seeds that did not choose it
  key: null  # length or a final-info key, to choose the best by in place of the return
  greedy: true
  num_envs: 16
  max_steps: 30_000
  env_attrs: {}
  env: null  # another env, as an id or a recipe; training builds none, and judges by the latest training episodes

replays:  # for each checkpoint
  count: 5
  seed: 0
  video: false  # also render the first as a GIF, and give that to the logger
  opponent: null  # in a two-player game: self, random, a checkpoint or a function; null is as in eval

trackers:  # statistic: mean, min, max, p90 and the like, best, or ratio (with `per`)
  return_mean: {key: return, statistic: mean, window: 100}
  length_mean: {key: length, statistic: mean, window: 100}
  return_best: {key: return, statistic: best}

episode_keys: []  # final-info keys to record for each episode
python_path: []  # folders to import from; -cd adds its own
callbacks: {}  # by any name, each with a _target_

hydra:
  output_subdir: null  # a job writes .hydra/ itself, once it knows that the folder is its own
  callbacks:
    rollspec: {_target_: rollspec.cli.jobs.SweepCheck}
  job:
    name: rollspec train
  run:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S_%f}
  help:
    app_name: rollspec train
    header: "Train a policy. For example: rollspec train env.id=Acrobot-v1 algo.lr=3e-4 seed=1\n"
