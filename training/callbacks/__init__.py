"""What happens around the updates: evaluation, episode replays, live tuning and self-play."""
