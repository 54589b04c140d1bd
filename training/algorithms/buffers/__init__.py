"""The replay buffers of an `OffPolicyAlgorithm`. Start at `replay_buffer.py`, which the other two build on."""
