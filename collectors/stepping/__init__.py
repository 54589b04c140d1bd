"""Stepping envs: groups, their checks, the resume journal, and envs shared among workers. NumPy only."""
