"""Holds live envs, steps them and checks their data. All of it runs in a worker, and needs only NumPy.

Start at `step_host.py`, which answers the caller's requests. It has one group: `serial.py` for ordinary envs, or
`batched.py` for a vector env. `protocol.py` has what the caller and the worker say to each other.
"""
