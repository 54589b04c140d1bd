"""The parts of `rollspec report`, in the order in which it uses them.

- `runs.py` reads each run, with its `settings.py` and its `curves.py`.
- `experiments.py` pools the runs that differ only in their seed. Start there.
- `results.py` computes the figures, with `statistics.py`, `baselines.py` and `scales.py`.
- `tables.py`, `spreadsheet.py` and `plot.py` present them.
"""
