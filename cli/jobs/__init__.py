"""One job of `rollspec train`: from a config that Hydra has composed to a call of `rollspec.training.train`.

Start at `job.py`. It uses these, in this order:

- `train_config.py` checks the config and makes it plain data, with `interpolations.py` for its secrets.
- `resuming.py` adds what comes from a stored run.
- `objective.py` chooses the value that the job returns.
- `targets.py` turns each `_target_` into a function, and `python_objects.py` puts in what `rollspec.train` was given.

Under `torchrun`, `torchrun.py` has rank 0 plan each job for all ranks.

`config_files.py` reads the user's files before any job begins, and `hydra_output.py` writes Hydra's own. A sweep is
several jobs in one process: `sweeps.py` checks it first, and `process_state.py` keeps one job from affecting the next.
"""

# Configs name it as `rollspec.cli.jobs.SweepCheck`.
from .sweeps import SweepCheck as SweepCheck
