"""One optimiser step on a TorchRL loss, made quicker by tracing the loss once and running the trace after that.

Start at `loss_step.py`.
"""
