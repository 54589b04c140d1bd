"""Divides envs among workers, and keeps them running. All of it runs in the caller, and needs only NumPy.

Start at `shared_envs.py`, which takes one step of all envs. It has an `EnvWorkers` (`env_workers.py`), which starts,
asks and replaces the workers, and a `Journal` of each worker's episodes, from which a replacement restores them.
"""
