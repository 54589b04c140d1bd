"""One job of `rollspec train`: from a config that Hydra has composed to a call of `rollspec.training.train`.

Start at `run_job`, in `job.py`. A sweep is several jobs in one process.
"""

# Configs name it as `rollspec.cli.jobs.SweepCheck`.
from .sweeps import SweepCheck as SweepCheck
