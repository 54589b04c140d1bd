"""Live envs and the checks on their data. Runs in a worker."""
