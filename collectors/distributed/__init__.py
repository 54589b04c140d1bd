"""Runs a rollout in each worker, so that a batch takes one exchange with it, and not one for each step.

This serves `inference="workers"`, `overlap=True` and Ray. Start at `worker_rollouts.py`, which is the caller's side.
`rollout_host.py` is the worker's. `rollout_envs.py` starts those workers, and keeps what it takes to replace one.
"""
