"""`LossStep`: one optimiser step on a TorchRL loss, made several times quicker by tracing the loss.

Most of a small network's update is spent in Python. A trace is the list of tensor operations that one call of the loss
made, with those of its gradients. Running that list again does the same arithmetic without the Python.

Read the files in this order:

- `loss_step.py` has the public class, which computes gradients by a trace or eagerly and then steps the optimiser.
- `gradients.py` computes them eagerly. That is also what is traced.
- `traced_loss.py` keeps a loss's traces, each for as long as its `common/fingerprint.py` holds, and checks them.
- `tracer.py` traces any function of tensors, into the types of `operations.py`.
- `passes.py` shortens a trace, and `interpreter.py` runs it.
- `lanes.py` divides a trace between two threads, and `two_threads.py` runs it so while that is quicker.
- `optimizer_step.py` applies the gradients.
- `tensor_state.py` undoes and compares the runs that are made only as checks.
- `denormals.py` keeps the tiniest floats from slowing the processor.
"""
