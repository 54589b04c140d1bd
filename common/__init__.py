"""Helpers that several of rollspec's packages share. They are not for users, and import no other package of ours.

Each module can be read alone. Those that concern the whole project are `keys.py` (the form of data inside rollspec),
`seeds.py` and `global_rng.py` (why a run can be repeated), `internals.py` (other libraries' private names) and
`migrations/` (what earlier releases stored).

Only `weights.py`, `cuda_graphs.py` and the migrations of tensors import torch when they are imported. Workers that run
no policy use the other modules, which must therefore work without it.
"""
