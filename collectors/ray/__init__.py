"""Runs the collector's workers as Ray actors. Start at `ray_collector.py`."""
