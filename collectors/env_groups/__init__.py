"""Holds live envs, steps them and checks their data.

The hosts and groups run where the envs do: in a worker, or with `num_workers=0` in the caller. The caller also imports
the types that it shares with them, such as `EnvShard` and `SavedEnv`. Torch is imported only for an env that uses it.

Start at `step_host.py`, which answers the caller's requests. It has one group: `serial.py` for ordinary envs, or
`batched.py` for a vector env. `protocol.py` has what the caller and the worker say to each other.
"""
