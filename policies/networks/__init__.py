"""The parts of a built-in policy that need only torch."""
