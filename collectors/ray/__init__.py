"""Ray actors in the place of worker processes."""
