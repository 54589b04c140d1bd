"""Where a run's numbers go besides its folder: running statistics of episodes, loggers and the progress bar.

Start at `trackers.py` for the statistics, and at `loggers.py` for TensorBoard, MLflow and the like.
"""
