"""Private code that several of rollspec's packages share. It imports no other package of ours.

- The project's conventions: `keys.py` (the form of data inside rollspec), `seeds.py` and `global_rng.py` (why a run can
  be repeated), `internals/` (other libraries' private names), `fingerprint.py` (whether a module has changed)
  and `migrations/` (what earlier releases stored).
- Four features that cut across packages: `transform_statistics.py` (one `VecNormV2` for all envs),
  `captured_tensors.py` (a network inside an env follows the user's), `cuda_graphs.py`, and `opponents.py` (what
  two-player games need of the other packages).
- The other modules are small helpers, each of which can be read alone.

Only `weights.py`, `fingerprint.py`, `python_state.py`, `cuda_graphs.py`, the internals of torch itself and the
migrations of tensors import torch when they are imported. Workers that run no policy use the other modules, which must
therefore work without it.
"""
