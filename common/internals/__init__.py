"""Every private name of another library that rollspec relies on, each behind a function with an ordinary name.

When an upgrade of NumPy, torch, TensorDict or TorchRL breaks rollspec, look here first: `test_internals.py` fails if
one of these details changes. Each module can be read alone.
"""
