"""Running any object in worker processes, with timeouts and restarts. Knows no env and no policy."""
