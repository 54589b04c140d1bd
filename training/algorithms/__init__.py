"""What turns a batch into new weights. Nothing here knows of callbacks or the run folder.

Start at `base.py`, which has what every algorithm shares. `off_policy.py` adds a replay buffer to that, and
`dqn.py` is the shortest whole algorithm.
"""
