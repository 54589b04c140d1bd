"""Makes other libraries' envs look alike to the code that steps them.

One env is shown as a gymnasium env (`EnvAdapter`), and a batched one as a gymnasium vector env (`VectorAdapter`).
Both are declared in `interfaces.py`. `selection.py` picks the adapter for an env, so a new library is added there.
"""
