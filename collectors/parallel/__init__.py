"""Envs divided among workers. Runs in the caller."""
