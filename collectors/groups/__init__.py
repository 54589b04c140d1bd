"""Env groups: each steps some envs and writes NumPy arrays. No torch, unless an env brings it."""
