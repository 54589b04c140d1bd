"""Computing a loss and its gradients eagerly, which is all of a `LossStep` but the optimiser's part.

`LossStep` calls `gradients_by_backward` when it uses no trace, and traces are compared with that.
`gradients_for_tracing` does the same without touching any `grad`, and is the function that is traced.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from tensordict import TensorDict, TensorDictBase, is_leaf_nontensor, is_tensor_collection
from tensordict.utils import is_non_tensor
from torch import Tensor, nn

from ...common.keys import Key, Values, as_key, nest


class LossPart(NamedTuple):
    """What the loss returned for a part of the minibatch, which is usually the whole of it."""

    results: TensorDictBase
    fraction: float  # This is the part's size divided by the minibatch's.


# It takes the loss and a minibatch, and calls the loss on that: in one part, or in several.
RunLoss: TypeAlias = Callable[[Any, TensorDictBase], Iterable[LossPart]]


def run_on_whole_minibatch(loss: Any, minibatch: TensorDictBase) -> Iterator[LossPart]:
    yield LossPart(loss(minibatch), fraction=1.0)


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
    run_loss: RunLoss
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
        removed: The keys that it took out of the minibatch.
        gradients: The gradient of each parameter that the loss used, by its index in `StepInputs.parameters`.
        clip_divisor: The number to divide the gradients by, so that they are clipped. It is None for no clipping.
    """

    metrics: Values
    written: Values
    removed: list[Key]
    gradients: dict[int, Tensor]
    clip_divisor: Tensor | None


def gradients_by_backward(inputs: StepInputs, keep_sparse: bool = False) -> StepOutputs:
    """Run the loss, and call `backward` on the sum of its `loss*` entries, so that all that waits for that is run.

    Afterwards each parameter of the loss has the `grad` that it had before.

    Raises:
        ValueError: The loss returned no such entry.
    """
    minibatch = _as_tensordict(inputs)
    metrics: Values = {}
    others = inputs.loss.parameters() if isinstance(inputs.loss, nn.Module) else []
    with _fresh_gradient_pass(), _grads_set_aside([*inputs.parameters, *others]):
        for objective in _objectives(inputs, minibatch, metrics):
            objective.backward()
        grads = [parameter.grad for parameter in inputs.parameters]
    gradients = {index: grad for index, grad in enumerate(grads) if grad is not None}
    if not keep_sparse:
        _lay_out_like_parameters(gradients, inputs.parameters)
    return _outputs(inputs, minibatch, metrics, gradients)


def gradients_for_tracing(inputs: StepInputs) -> StepOutputs:
    """As `gradients_by_backward`, but with no use of `grad`. Some of these gradients may share their memory."""
    minibatch = _as_tensordict(inputs)
    metrics: Values = {}
    gradients: dict[int, Tensor] = {}
    with _fresh_gradient_pass():
        for objective in _objectives(inputs, minibatch, metrics):
            _add_gradients(gradients, objective, inputs.parameters)
    gradients = dict(sorted(gradients.items()))
    _lay_out_like_parameters(gradients, inputs.parameters)
    return _outputs(inputs, minibatch, metrics, gradients)


@contextlib.contextmanager
def _fresh_gradient_pass() -> Iterator[None]:
    """An autocast around several steps would otherwise go on using its casts of the first step's weights."""
    torch.clear_autocast_cache()
    try:
        with torch.enable_grad():
            yield
    finally:
        torch.clear_autocast_cache()


@contextlib.contextmanager
def _grads_set_aside(parameters: Sequence[Tensor]) -> Iterator[None]:
    grads = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad = grad


def _objectives(inputs: StepInputs, minibatch: TensorDictBase, metrics: Values) -> Iterator[Tensor]:
    """Yield the number to minimise for each part of the minibatch, and add the loss's results to `metrics`."""
    for results, fraction in inputs.run_loss(inputs.loss, minibatch):
        if not is_tensor_collection(results):
            raise TypeError(
                f"{type(inputs.loss).__name__} returned a {type(results).__name__}, but a loss returns a TensorDict, "
                "such as TensorDict(loss=...)"
            )
        entries = flat_values(results)
        objective = _sum_of_losses(entries)
        yield objective if fraction == 1 else objective * fraction
        _add_metrics(metrics, entries, fraction, inputs.diagnostics)


def _outputs(
    inputs: StepInputs, minibatch: TensorDictBase, metrics: Values, gradients: dict[int, Tensor]
) -> StepOutputs:
    divisor = clip_divisor(list(gradients.values()), inputs.max_grad_norm)
    if inputs.tensordict is None:
        return StepOutputs(metrics, {}, [], gradients, divisor)

    given = _all_entries(inputs.tensordict) | inputs.values
    entries = _all_entries(minibatch)
    written = {key: value.detach() for key, value in entries.items() if not _is_same(value, given.get(key))}
    removed = [key for key in given if key not in entries]
    return StepOutputs(metrics, written, removed, gradients, divisor)


def _all_entries(tensordict: TensorDictBase) -> Values:
    """Return its tensors, and also its other entries, such as text."""
    items = tensordict.items(include_nested=True, leaves_only=True, is_leaf=is_leaf_nontensor)
    return {as_key(key): value for key, value in items}


def _is_same(entry: Any, given: Any) -> bool:
    if is_non_tensor(entry) and is_non_tensor(given):  # A copy of a TensorDict wraps these anew.
        return repr(entry.tolist()) == repr(given.tolist())
    return entry is given


def flat_values(tensordict: TensorDictBase) -> Values:
    return {as_key(key): value for key, value in tensordict.items(include_nested=True, leaves_only=True)}


def _as_tensordict(inputs: StepInputs) -> TensorDictBase:
    """Return a TensorDict that the loss may add entries to."""
    nested = nest(inputs.values)
    if inputs.tensordict is None:
        return TensorDict(nested, inputs.shape)
    # A copy of the caller's keeps its names of dimensions, its nested batch sizes, and what is not a tensor.
    minibatch = inputs.tensordict.copy()
    if not isinstance(minibatch, TensorDict):  # A lazy stack would give new tensors each time that it is read.
        minibatch = minibatch.to_tensordict()
    return minibatch.update(nested)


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
    """Make each gradient dense, with its parameter's strides, which a fused optimiser relies on."""
    for index, gradient in gradients.items():
        parameter = parameters[index]
        if gradient.is_sparse or gradient.stride() != parameter.stride():
            dense = gradient.to_dense()
            gradients[index] = dense.new_empty_strided(parameter.shape, parameter.stride()).copy_(dense)


def clip_divisor(gradients: Sequence[Tensor], max_grad_norm: float | None) -> Tensor | None:
    if max_grad_norm is None or not gradients:
        return None
    norms = [torch.linalg.vector_norm(gradient.to_dense()) for gradient in gradients]
    total_norm: Tensor = torch.linalg.vector_norm(torch.stack(norms))
    return (total_norm / max_grad_norm).clamp(min=1.0)
