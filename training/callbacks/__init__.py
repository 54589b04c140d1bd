"""What happens around the updates: live tuning, the user's callbacks, evaluation, episode replays and self-play.

Start at `base.py`, which has the hooks in the order that the trainer calls them.
"""
