"""The run folder: what a training writes there, and how a policy or a whole run is read back.

Start at `folder.py`. `description.py` has the keys of `run.json`, and `checkpoints.py` those of a checkpoint.
"""
