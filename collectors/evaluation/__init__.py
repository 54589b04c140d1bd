"""Plays whole episodes, each on a seed of its own: for evaluations, datasets, episode replays and `check`.

Start at `evaluate.py`. What to play is decided in `episode_plan.py`, and `episodes.py` plays it.
"""
