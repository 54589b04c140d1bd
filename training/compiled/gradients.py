"""Computing a loss and its gradients eagerly, which is all of a `LossStep` but the optimiser's part.

`LossStep` calls `compute_gradients` when it uses no trace. It is also the function that is traced, and that a trace is
compared with.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from ...common.keys import Key, Values, as_key, nest


class LossPart(NamedTuple):
    """What the loss returned for a part of the minibatch, which is usually the whole of it."""

    results: TensorDictBase
    fraction: float  # This is the part's size divided by the minibatch's.


@dataclass(slots=True)
class StepInputs:
    """All that the gradients of one step are computed from.

    Attributes:
        loss: The user's loss.
        run_loss: It calls that loss on a minibatch, in one part or in several.
        parameters: The tensors whose gradients are wanted.
        max_grad_norm: The norm to clip the gradients to, or None.
        values: The minibatch's tensors.
        shape: The minibatch's batch size.
        tensordict: The minibatch as the caller gave it, if that was a TensorDict.
        diagnostics: Whether the loss's other results are wanted, besides its `loss*` entries.
    """

    loss: Any
    run_loss: Callable[[TensorDictBase], Iterable[LossPart]]
    parameters: list[Tensor]
    max_grad_norm: float | None
    values: Values
    shape: Sequence[int]
    tensordict: TensorDictBase | None
    diagnostics: bool

    def with_values(self, values: Values) -> StepInputs:
        return dataclasses.replace(self, values=values)


@dataclass(slots=True)
class StepOutputs:
    """What the loss gave for one step. No tensor here is attached to autograd.

    Attributes:
        metrics: What the loss returned.
        written: What the loss wrote to the minibatch, such as priorities. It is empty unless that was a TensorDict.
        gradients: The gradient of each parameter that the loss used, by its index in `StepInputs.parameters`.
        clip_divisor: The number to divide the gradients by, so that they are clipped. It is None for no clipping.
    """

    metrics: Values
    written: Values
    gradients: dict[int, Tensor]
    clip_divisor: Tensor | None


@torch.enable_grad()
def compute_gradients(inputs: StepInputs) -> StepOutputs:
    """Run the loss, and take the gradient of the sum of its `loss*` entries. No parameter's `grad` is touched.

    Raises:
        ValueError: The loss returned no such entry.
    """
    minibatch = _as_tensordict(inputs)
    metrics: Values = {}
    gradients: dict[int, Tensor] = {}
    for results, fraction in inputs.run_loss(minibatch):
        entries = flat_values(results)
        objective = _sum_of_losses(entries)
        if fraction != 1:
            objective = objective * fraction
        _add_gradients(gradients, objective, inputs.parameters)
        _add_metrics(metrics, entries, fraction, inputs.diagnostics)

    _lay_out_like_parameters(gradients, inputs.parameters)
    clip_divisor = _clip_divisor(gradients.values(), inputs.max_grad_norm)
    written = _written_entries(minibatch, inputs)
    return StepOutputs(metrics, written, gradients, clip_divisor)


def flat_values(tensordict: TensorDictBase) -> Values:
    return {as_key(key): value for key, value in tensordict.items(include_nested=True, leaves_only=True)}


def _as_tensordict(inputs: StepInputs) -> TensorDictBase:
    """Return a TensorDict that the loss may add entries to."""
    nested = nest(inputs.values)
    if inputs.tensordict is None:
        return TensorDict(nested, inputs.shape)
    # A copy of the caller's keeps its names of dimensions, its nested batch sizes, and what is not a tensor.
    return inputs.tensordict.copy().update(nested)


def _is_loss(key: Key) -> bool:
    return key[0].startswith("loss")


def _sum_of_losses(results: Values) -> Tensor:
    terms: list[Tensor] = [value.sum() for key, value in results.items() if _is_loss(key)]
    if not terms:
        names = list(nest(results))
        raise ValueError(f"the loss returned {names}, and no entry whose name begins with 'loss'")
    return sum(terms[1:], start=terms[0])


def _add_gradients(totals: dict[int, Tensor], objective: Tensor, parameters: Sequence[Tensor]) -> None:
    gradients = torch.autograd.grad(objective, parameters, allow_unused=True)
    for index, gradient in enumerate(gradients):
        if gradient is None:
            continue
        if index in totals:
            gradient = totals[index] + gradient
        totals[index] = gradient


def _add_metrics(totals: Values, results: Values, fraction: float, diagnostics: bool) -> None:
    """The metrics of a minibatch that is run in parts are the means over those parts."""
    for key, value in results.items():
        if not (diagnostics or _is_loss(key)):
            continue
        metric = value.detach()
        if fraction != 1:
            metric = metric.float().mean() * fraction
        if key in totals:
            metric = totals[key] + metric
        totals[key] = metric


def _lay_out_like_parameters(gradients: dict[int, Tensor], parameters: Sequence[Tensor]) -> None:
    """Give each gradient dense memory of its own, with its parameter's strides, as `backward` would.

    A fused optimiser relies on the strides, and clipping divides each gradient in place.
    """
    uses = Counter(id(gradient) for gradient in gradients.values())
    for index, gradient in gradients.items():
        parameter = parameters[index]
        is_shared = uses[id(gradient)] > 1
        if is_shared or gradient.stride() != parameter.stride():
            dense = gradient.to_dense()
            gradients[index] = dense.new_empty_strided(parameter.shape, parameter.stride()).copy_(dense)
            uses[id(gradient)] -= 1


def _clip_divisor(gradients: Iterable[Tensor], max_grad_norm: float | None) -> Tensor | None:
    if max_grad_norm is None:
        return None
    norms = [torch.linalg.vector_norm(gradient) for gradient in gradients]
    total_norm: Tensor = torch.linalg.vector_norm(torch.stack(norms))
    return (total_norm / max_grad_norm).clamp(min=1.0)


def _written_entries(minibatch: TensorDictBase, inputs: StepInputs) -> Values:
    """Return the entries that the loss has added, and its priorities, which a minibatch may have held already."""
    if inputs.tensordict is None:
        return {}
    written = {}
    for key, value in flat_values(minibatch).items():
        if key not in inputs.values or key[-1] == "td_error":
            written[key] = value.detach()
    return written
