"""All that a run reports: its CSV files, running statistics of episodes, TorchRL's loggers and the progress bar.

Start at `run_log.py`, through which the trainer and the callbacks reach everything but the progress bar.
"""
