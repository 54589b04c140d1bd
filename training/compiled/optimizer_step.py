"""The last part of a `LossStep`: clipping the gradients and handing them to the optimiser."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from ...common.internals.optimizers import AdamStep, direct_adam_step, divide_in_place, is_plain_fused_adam
from .tensor_state import TensorState
from .traced_loss import is_comparison_due


def step_optimizer(
    optimizer: Optimizer, parameters: Sequence[Tensor], gradients: Sequence[Tensor], clip_divisor: Tensor | None
) -> None:
    """Step any optimiser in the ordinary way. The gradients may be changed, and no parameter is left with a `grad`."""
    optimizer.zero_grad()
    if clip_divisor is not None:
        divide_in_place(list(gradients), clip_divisor)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    optimizer.step()
    optimizer.zero_grad()


class TracedOptimizerStep:
    """Applies the gradients that a trace gave, by calling Adam's kernel directly while the optimiser is a plain one.

    It leaves nothing in the optimiser.
    """

    def __init__(self) -> None:
        self._direct_steps: dict[tuple[int, ...], AdamStep] = {}  # The keys have the ids of the parameters.
        self._step_counter = itertools.count()
        self._has_differed = False

    def forget_checks(self) -> None:
        """Say that the optimiser may have changed. Between these calls, a plain one is taken to stay so."""
        self._direct_steps.clear()

    def __call__(
        self,
        optimizer: Optimizer,
        parameters: Sequence[Tensor],
        gradients: Sequence[Tensor],
        clip_divisor: Tensor | None,
    ) -> bool:
        """Return whether the optimiser was plain, so that no code of the user's has run."""
        key = tuple(map(id, parameters))
        if key not in self._direct_steps and is_plain_fused_adam(optimizer, parameters):
            self._direct_steps[key] = direct_adam_step(optimizer, parameters)
        if self._has_differed or key not in self._direct_steps:
            step_optimizer(optimizer, parameters, _copies(gradients), clip_divisor)
            return False

        if is_comparison_due(next(self._step_counter)):
            self._step_both_ways(optimizer, parameters, gradients, clip_divisor)
        else:
            self._direct_steps[key](gradients, clip_divisor)
        return True

    def _step_both_ways(
        self,
        optimizer: Optimizer,
        parameters: Sequence[Tensor],
        gradients: Sequence[Tensor],
        clip_divisor: Tensor | None,
    ) -> None:
        """Compare the weights and the optimiser's state. If they differ, the optimiser's own step stands."""
        tensors = list(parameters)
        for parameter in parameters:
            tensors += [value for value in optimizer.state[parameter].values() if isinstance(value, Tensor)]
        copies = _copies(gradients)

        before = TensorState(tensors)
        direct_adam_step(optimizer, parameters)(gradients, clip_divisor)
        after_direct_step = TensorState(tensors)
        before.restore()
        step_optimizer(optimizer, parameters, copies, clip_divisor)
        self._has_differed = not after_direct_step.is_current()


def _copies(gradients: Sequence[Tensor]) -> list[Tensor]:
    """A trace's results were made in inference mode, so an optimiser could not change them in place."""
    return [gradient.clone() for gradient in gradients]
