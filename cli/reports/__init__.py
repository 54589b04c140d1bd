"""The parts of `rollspec report`."""
