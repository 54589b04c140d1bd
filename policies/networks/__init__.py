"""The torch modules inside a built-in policy. Start at `network.py`.

A `Network` is a body (encoders, and perhaps a recurrent core), then an MLP, then a head that turns the MLP's output
into an action. It is all that a collector's worker unpickles of a built-in policy, so two rules hold in this folder:

- Nothing imports tensordict or TorchRL, which would cost each worker seconds and hundreds of megabytes.
- Every module class of a network is defined here, but for what a `UserEncoder` holds. If `NetworkPolicy.acting_network`
  finds any other class, the collector calls the policy on TensorDicts, which is much slower.

The names of submodules, parameters and buffers are those of stored weights, so they cannot change.
"""
