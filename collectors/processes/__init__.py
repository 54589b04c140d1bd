"""Runs any object in worker processes, with timeouts and restarts. It knows no env and no policy.

Start at `backend.py`, which says what a worker is and how it is asked, and then read `pool.py`.
"""
