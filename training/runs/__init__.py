"""The run folder: what a training writes there, and how a policy or a whole run is read back.

Start at `folder.py`. `checkpoints.py` has the keys of a checkpoint, and `common/runs.py` those of `run.json`.
"""
