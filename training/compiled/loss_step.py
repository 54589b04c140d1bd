"""`LossStep`, which takes one step of an optimiser on a TorchRL loss. The algorithms use it, and so can users."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from ...common.keys import Values, nest
from ..ranks.averaging import average_step
from ..ranks.ranks import learning_ranks
from .gradients import (
    RunLoss,
    StepInputs,
    StepOutputs,
    clip_divisor,
    flat_values,
    gradients_by_backward,
    run_on_whole_minibatch,
)
from .optimizer_step import TracedOptimizerStep, step_optimizer
from .traced_loss import TracedLoss


class LossStep:
    """Takes the gradient of the sum of a loss's `loss*` entries, clips it, and steps the optimiser.

    One step is watched, to trace its tensor operations. Later calls run that trace, which is several times quicker and
    reads the loss's parameters and buffers in place. A new shape of minibatch gets a new trace, and so does any other
    change to what can be reached from the loss: an attribute, a hook, a class, a tensor's storage. A number in a global
    or a closure is out of reach, and only a comparison with the loss itself finds it: at a trace's first runs, and
    every thousandth. A loss that cannot be traced runs eagerly, with one warning that says why.

    One that an algorithm's constructor builds under `torchrun` averages the gradients of all ranks before it clips.

    Args:
        loss: A TorchRL loss, or any module that maps a TensorDict to a TensorDict of losses.
        optimizer: Any optimiser. Its parameters are the ones that get gradients.
        max_grad_norm: The norm to clip the gradients to. None does not clip.
        compile: False always runs the loss eagerly. On a GPU, `"graph"` runs each trace as a CUDA graph.
        run_loss: Called with the loss and the minibatch. It yields, for each part of the minibatch in turn, the loss's
            results and that part's share of the whole. By default there is one part.

    Attributes:
        traced: Whether the last step ran a trace, or made one.
    """

    def __init__(
        self,
        loss: Any,
        optimizer: torch.optim.Optimizer,
        max_grad_norm: float | None = None,
        *,
        compile: bool | str = True,
        run_loss: RunLoss = run_on_whole_minibatch,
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
        self._run_loss = run_loss
        self._ranks = learning_ranks()
        self._traced_loss: TracedLoss | None = None  # It is None if the loss is always to run eagerly.
        if compile:
            self._traced_loss = TracedLoss(cuda_graphs=compile == "graph")
        self._traced_optimizer_step = TracedOptimizerStep()
        self._networks_are_fixed = False

    def __call__(self, minibatch: TensorDictBase) -> TensorDictBase:
        """Take one step, and return what the loss returned, detached.

        What the loss writes to the minibatch, such as `td_error`, is written to the one given.
        """
        outputs = self._step(flat_values(minibatch), minibatch.batch_size, minibatch, diagnostics=True)
        # A trace's results were made in inference mode. The caller gets copies, which are ordinary tensors.
        for key, value in outputs.written.items():
            minibatch.set(key, value.clone())
        for key in outputs.removed:
            del minibatch[key]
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

    @contextlib.contextmanager
    def fixed_networks(self) -> Iterator[None]:
        """Inside this block the networks and the optimiser are checked only once, which makes small steps quicker.

        Between its steps, change nothing but the numbers in tensors, the learning rate and the loss's own attributes.
        """
        were_fixed = self._networks_are_fixed
        self._networks_are_fixed = True
        self._forget_checks()
        try:
            yield
        finally:
            self._networks_are_fixed = were_fixed

    def _forget_checks(self) -> None:
        self._traced_optimizer_step.forget_checks()
        if self._traced_loss is not None:
            self._traced_loss.forget_checks()

    def _step(
        self, values: Values, shape: Sequence[int], tensordict: TensorDictBase | None, diagnostics: bool
    ) -> StepOutputs:
        if not self._networks_are_fixed:
            self._forget_checks()
        trainable = _trainable_parameters(self.optimizer)  # The user may freeze or add some between steps.
        is_alone = self._ranks.world_size == 1
        max_grad_norm = self.max_grad_norm if is_alone else None  # It is the average that is to be clipped.
        inputs = StepInputs(self.loss, self._run_loss, trainable, max_grad_norm, values, shape, tensordict, diagnostics)
        outputs = self._compute_gradients(inputs)
        if not is_alone:
            averages = average_step(self._ranks, trainable, outputs.gradients, outputs.metrics)
            outputs.gradients = averages.gradients
            outputs.metrics = averages.metrics
            outputs.clip_divisor = clip_divisor(list(averages.gradients.values()), self.max_grad_norm)

        parameters = [trainable[index] for index in outputs.gradients]
        gradients = list(outputs.gradients.values())
        ran_no_user_code = False
        if self.traced:
            ran_no_user_code = self._traced_optimizer_step(self.optimizer, parameters, gradients, outputs.clip_divisor)
        else:
            step_optimizer(self.optimizer, parameters, gradients, outputs.clip_divisor)
        if not ran_no_user_code:
            self._forget_checks()
        return outputs

    def _compute_gradients(self, inputs: StepInputs) -> StepOutputs:
        """By a trace if one serves, and otherwise eagerly. `traced` says which."""
        keep_sparse = isinstance(self.optimizer, torch.optim.SparseAdam)  # A trace gives only dense gradients.
        outputs = None
        if self._traced_loss is not None and not keep_sparse:
            outputs = self._traced_loss.compute_gradients(inputs)
        came_from_tracing = outputs is not None
        if outputs is None:
            outputs = gradients_by_backward(inputs, keep_sparse)
        self._end_tracing_if_refused()  # Not before the loss has run, whose own error would be the thing to read.
        self.traced = came_from_tracing and self._traced_loss is not None
        return outputs

    def _end_tracing_if_refused(self) -> None:
        reason = None if self._traced_loss is None else self._traced_loss.refusal
        if reason is not None:
            self._traced_loss = None
            warnings.warn(f"{type(self.loss).__name__} runs plainly, and so more slowly, since {reason}", stacklevel=5)


def _trainable_parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    parameters = []
    for group in optimizer.param_groups:
        parameters += [parameter for parameter in group["params"] if parameter.requires_grad]
    return parameters
