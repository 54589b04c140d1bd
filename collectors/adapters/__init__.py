"""Other libraries' envs, each behind a small adapter."""
