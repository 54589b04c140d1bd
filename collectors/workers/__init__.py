"""Worker processes: starting them, talking to them, and replacing them. No torch."""
