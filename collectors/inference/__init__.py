"""Calling a policy, carrying its state, random actions, and its weights in other processes."""
