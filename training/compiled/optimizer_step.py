"""The last part of a `LossStep`: clipping the gradients and handing them to the optimiser."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from ...common.internals import AdamStep, direct_adam_step, divide_gradients


def step_optimizer(
    optimizer: Optimizer, parameters: Sequence[Tensor], gradients: Sequence[Tensor], clip_divisor: Tensor | None
) -> None:
    """Step any optimiser in the ordinary way. The gradients may be changed, and no parameter is left with a `grad`."""
    optimizer.zero_grad()
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    divide_gradients(optimizer, gradients, clip_divisor)
    optimizer.step()
    optimizer.zero_grad()


class TracedOptimizerStep:
    """Applies the gradients that a trace gave, by calling Adam's kernel directly where that is possible.

    The direct call is bound to particular tensors of the optimiser's, so it is made again when those may have changed.
    """

    def __init__(self) -> None:
        self._direct_step: AdamStep | None = None
        self._made_for: list[int] = []
        self._held_state: object = None  # It is held so that no later state of the optimiser gets its id.

    def __call__(
        self,
        optimizer: Optimizer,
        parameters: Sequence[Tensor],
        gradients: Sequence[Tensor],
        clip_divisor: Tensor | None,
    ) -> None:
        signature = _optimizer_signature(optimizer, parameters)
        if signature != self._made_for:
            self._direct_step = direct_adam_step(optimizer, parameters)
            self._made_for = signature
            self._held_state = optimizer.state

        if self._direct_step is not None:
            self._direct_step(gradients, clip_divisor)
        else:
            # A trace's results were made in inference mode, so the optimiser could not change them in place.
            copies = [gradient.clone() for gradient in gradients]
            step_optimizer(optimizer, parameters, copies, clip_divisor)


def _optimizer_signature(optimizer: Optimizer, parameters: Sequence[Tensor]) -> list[int]:
    return [
        id(optimizer.state),  # `load_state_dict` replaces the state.
        len(optimizer.state),  # A parameter's first step adds to it.
        len(vars(optimizer)),  # A learning-rate scheduler adds a `step` attribute.
        *[parameter.data_ptr() for parameter in parameters],
    ]
