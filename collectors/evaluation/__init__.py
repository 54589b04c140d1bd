"""Playing planned episodes: evaluation, replays and `check`."""
