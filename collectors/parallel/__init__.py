"""Divides envs among workers, and keeps them running. It imports no torch.

It runs in whichever process holds the envs' workers: the caller, or a worker that runs the policy.

Start at `shared_envs.py`, which takes one step of all envs. Its `EnvWorkers` (`env_workers.py`) starts and asks the
workers. Its `StepArrays` (`step_arrays.py`) has the arrays, and a `Journal` of each worker's episodes, from which
`replacement.py` restores them in a new worker.
"""
