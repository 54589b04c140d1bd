"""Runs a policy on the envs' arrays: calls it, carries its recurrent state, and checks and writes its actions.

Start at `inference.py`, which has one step. `forward.py` chooses how a given policy is called.
"""
