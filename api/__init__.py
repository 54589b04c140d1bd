"""The command, from Python: `rollspec.train` in `train.py`, and `rollspec.load` in `run.py`.

`settings.py` turns the arguments of `train` into config keys, and `composing.py` has Hydra compose those. From there on
the job is the command's own, in `cli/jobs/`.
"""
