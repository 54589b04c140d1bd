"""`LossStep`, which takes one step of an optimiser on a TorchRL loss. The algorithms use it, and so can users."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from ...common.keys import Values, nest
from .gradients import LossPart, StepInputs, StepOutputs, compute_gradients, flat_values
from .optimizer_step import TracedOptimizerStep, step_optimizer
from .traced_loss import TracedLoss
from .tracer import TracingError


class LossStep:
    """Takes the gradient of the sum of a loss's `loss*` entries, clips it, and steps the optimiser.

    The loss is run once to trace its tensor operations. Later calls run that trace, which is several times quicker and
    reads the loss's parameters and buffers in place. A new shape of minibatch, or a new value of a number, string or
    flag among the attributes of the loss's modules, gets a new trace. A trace's first runs, and every thousandth, are
    compared with the loss itself. A loss that cannot be traced runs eagerly, with one warning that says why.

    Args:
        loss: A TorchRL loss, or any module that maps a TensorDict to a TensorDict of losses.
        optimizer: Any optimiser. Its parameters are the ones that get gradients.
        max_grad_norm: The norm to clip the gradients to. None does not clip.
        compile: False always runs the loss eagerly. On a GPU, `"graph"` runs each trace as a CUDA graph.

    Attributes:
        traced: Whether the last step ran a trace.
    """

    def __init__(
        self,
        loss: Any,
        optimizer: torch.optim.Optimizer,
        max_grad_norm: float | None = None,
        *,
        compile: bool | str = True,
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive, not {max_grad_norm!r}. To turn clipping off, use None.")
        if compile not in (True, False, "graph"):
            raise ValueError(f"compile must be true, false or graph, not {compile!r}")
        if compile == "graph" and optimizer.param_groups[0]["params"][0].is_cpu:
            raise ValueError("compile=graph needs the loss on a GPU, and its parameters are on the CPU")

        self.loss = loss
        self.optimizer = optimizer
        self.max_grad_norm = max_grad_norm
        self.traced = False
        self._traced_loss: TracedLoss | None = None  # It is None if the loss is always to run eagerly.
        if compile:
            self._traced_loss = TracedLoss(cuda_graphs=compile == "graph")
        self._traced_optimizer_step = TracedOptimizerStep()

    def __call__(self, minibatch: TensorDictBase) -> TensorDictBase:
        """Take one step, and return what the loss returned, detached.

        What the loss writes to the minibatch, such as `td_error`, is written to the one given.
        """
        outputs = self._step(flat_values(minibatch), minibatch.batch_size, minibatch, diagnostics=True)
        # A trace's results were made in inference mode. The caller gets copies, which are ordinary tensors.
        for key, value in outputs.written.items():
            minibatch.set(key, value.clone())
        metrics = {key: value.clone() for key, value in outputs.metrics.items()}
        return TensorDict(nest(metrics))

    def on_tensors(self, values: Values, shape: Sequence[int], diagnostics: bool = True) -> Values:
        """Take one step with no TensorDict, which is quicker than a call.

        Args:
            values: The minibatch, as a flat dict whose keys are tuples of names. The result has the same form.
            shape: The minibatch's batch size.
            diagnostics: If it is False, the result has only the `loss*` entries, and a trace computes no others.
        """
        return self._step(values, shape, None, diagnostics).metrics

    def _losses(self, minibatch: TensorDictBase) -> Iterator[LossPart]:
        """Call the loss. A subclass may override this, to call it on one part of the minibatch at a time."""
        yield LossPart(self.loss(minibatch), fraction=1.0)

    def _step(
        self, values: Values, shape: Sequence[int], tensordict: TensorDictBase | None, diagnostics: bool
    ) -> StepOutputs:
        trainable = _trainable_parameters(self.optimizer)  # The user may freeze or add some between steps.
        inputs = StepInputs(
            self.loss, self._losses, trainable, self.max_grad_norm, values, shape, tensordict, diagnostics
        )
        outputs = self._gradients_by_trace(inputs)
        self.traced = outputs is not None
        if outputs is None:
            outputs = compute_gradients(inputs)

        parameters = [trainable[index] for index in outputs.gradients]
        gradients = list(outputs.gradients.values())
        if self.traced:
            self._traced_optimizer_step(self.optimizer, parameters, gradients, outputs.clip_divisor)
        else:
            step_optimizer(self.optimizer, parameters, gradients, outputs.clip_divisor)
        return outputs

    def _gradients_by_trace(self, inputs: StepInputs) -> StepOutputs | None:
        """Return None if this step must run eagerly."""
        if self._traced_loss is None:
            return None
        try:
            return self._traced_loss.compute_gradients(inputs)
        except TracingError as error:
            self._traced_loss = None
            warnings.warn(f"{type(self.loss).__name__} runs plainly, and so more slowly, since {error}", stacklevel=4)
            return None


def _trainable_parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    parameters = []
    for group in optimizer.param_groups:
        parameters += [parameter for parameter in group["params"] if parameter.requires_grad]
    return parameters
