"""The run folder: what a training writes there, and how a policy or a whole run is read back.

Start at `folder.py`, which names every file of a run.
"""
