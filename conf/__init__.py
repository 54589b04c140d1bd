"""Hydra config groups and experiment presets, read as `pkg://rollspec.conf`."""
