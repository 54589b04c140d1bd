"""The parts of `rollspec report`.

Start at `experiments.py`, which sorts runs into experiments. `results_table.py` and `plot.py` present those, and
`curves.py` reads a run's metrics for both.
"""
