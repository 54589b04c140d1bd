"""One step of an optimiser on a TorchRL loss, recorded once and replayed."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import interaction_type
from torch import Tensor
from torchrl.modules import recurrent_mode

from ...common.cuda_graphs import SCALARS, outside_streams
from ...common.global_rng import get_global_rng_state, set_global_rng_state
from ...common.internals import direct_adam_step, divide_gradients, member_dicts
from ...common.keys import Values, as_key, nest
from ...common.weights import weights_of
from .tracer import TracedFunction, TracingError

_MAX_RECORDS, _MAX_MISSES = 16, 8
_FIRST_CHECKS, _CHECK_EVERY = 3, 1000


class _Outcome(NamedTuple):
    """All of a step but the optimiser's part."""

    metrics: Values
    written: Values  # to the minibatch, as priorities are
    gradients: dict[int, Tensor]  # by the parameter's place
    divisor: list[Tensor]  # that clips them, if they are to be

    def tensors(self) -> list[Tensor]:
        return [*self.metrics.values(), *self.written.values(), *self.gradients.values(), *self.divisor]

    def holding(self, tensors: Sequence[Any]) -> _Outcome:
        rest = iter(tensors)
        parts: Any = self[:3]
        metrics, written, gradients = (dict(zip(part, rest, strict=False)) for part in parts)
        return _Outcome(metrics, written, gradients, list(rest))


class LossStep:
    """Takes the gradient of the sum of a loss's `loss*` entries, clips it, and steps the optimiser.

    The loss is run once to record its tensor operations, which later calls replay several times more quickly. They read
    its parameters and buffers in place. A new shape of minibatch, or a new value of a plain attribute of any of its
    modules, gets a new record. The first replays, and every thousandth, are compared with the loss itself. A loss that
    cannot be recorded runs plainly, with one warning that says why.

    Args:
        loss: A TorchRL loss, or any module that maps a TensorDict to one of losses.
        optimizer: Any. Its parameters are the ones that get gradients.
        max_grad_norm: None does not clip.
        compile: False always runs the loss plainly. On a GPU, `"graph"` replays each record as a CUDA graph.

    Attributes:
        traced: Whether the last call was a replay.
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
        self.loss, self.optimizer, self.max_grad_norm, self.traced = loss, optimizer, max_grad_norm, False
        self._recording, self._misses = compile, 0
        self._records: dict[Any, tuple[TracedFunction, _Outcome, Iterator[int]]] = {}
        self._scalars: list[tuple[Any, str]] | None = None
        self._objects: list[tuple[Any, str]] = []
        self._held: list[Any] = []  # so that no id in a record's key is used again
        self._fused: tuple[Any, Any] = (), None

    def __call__(self, minibatch: TensorDictBase) -> TensorDictBase:
        """Return what the loss returned, detached."""
        values = {as_key(key): value for key, value in minibatch.items(True, True)}
        outcome = self._step(values, minibatch.batch_size, minibatch)
        for key, value in outcome.written.items():
            minibatch.set(key, value.clone())
        return TensorDict(nest({key: value.clone() for key, value in outcome.metrics.items()}))

    def on_tensors(self, values: Values, shape: Sequence[int], diagnostics: bool = True) -> Values:
        """As a call, with no TensorDict: the minibatch and the result are dicts by tuples of names.

        Without `diagnostics` the result has only the `loss*` entries, and a replay computes no others.
        """
        return self._step(values, shape, None, diagnostics).metrics

    def _step(
        self, values: Values, shape: Sequence[int], like: TensorDictBase | None, diagnostics: bool = True
    ) -> _Outcome:
        self._parameters = [p for group in self.optimizer.param_groups for p in group["params"] if p.requires_grad]
        self._like, self._diagnostics, outcome = like, diagnostics, None
        if self._recording:
            try:
                outcome = self._replayed({key: value.contiguous() for key, value in values.items()}, shape)
            except TracingError as error:
                self._recording, self._records = False, {}
                warnings.warn(
                    f"{type(self.loss).__name__} runs plainly, and so more slowly, since {error}", stacklevel=3
                )
        self.traced = outcome is not None
        self._apply(outcome := outcome or self._plain(values, shape))
        return outcome

    def _losses(self, data: TensorDictBase) -> Iterator[tuple[TensorDictBase, float]]:
        """Each part's results, and its share of the minibatch."""
        yield self.loss(data), 1.0

    @torch.enable_grad()
    def _plain(self, values: Values, shape: Sequence[int]) -> _Outcome:
        data = TensorDict(nest(values), shape) if self._like is None else self._like.copy().update(nest(values))
        metrics, gradients = Values(), dict[int, Tensor]()
        for results, share in self._losses(data):
            outputs = {as_key(key): value for key, value in results.items(True, True)}
            if not (terms := [value.sum() for key, value in outputs.items() if key[0].startswith("loss")]):
                raise ValueError(
                    f"the loss returned {list(results.keys())}, and no entry whose name begins with 'loss'"
                )
            total = sum(terms[1:], terms[0])
            found = torch.autograd.grad(total if share == 1 else total * share, self._parameters, allow_unused=True)
            for place, gradient in ((place, g) for place, g in enumerate(found) if g is not None):
                gradients[place] = gradients[place] + gradient if place in gradients else gradient
            for key, value in (item for item in outputs.items() if self._diagnostics or item[0][0].startswith("loss")):
                value = value.detach() if share == 1 else value.detach().float().mean() * share
                metrics[key] = metrics[key] + value if key in metrics else value
        for place, gradient in gradients.items():  # in memory of its own, laid out as its parameter is
            if (
                gradient.stride() != (like := self._parameters[place]).stride()
                or sum(g is gradient for g in gradients.values()) > 1
            ):
                gradients[place] = (
                    gradient.to_dense().new_empty_strided(like.shape, like.stride()).copy_(gradient.to_dense())
                )
        divisor = []
        if self.max_grad_norm is not None:
            norm = torch.linalg.vector_norm(torch.stack([torch.linalg.vector_norm(g) for g in gradients.values()]))
            divisor = [(norm / self.max_grad_norm).clamp(min=1.0)]
        items = ((as_key(key), value) for key, value in data.items(True, True) if self._like is not None)
        return _Outcome(
            metrics,
            {key: value.detach() for key, value in items if key not in values or key[-1] == "td_error"},
            gradients,
            divisor,
        )

    def _apply(self, outcome: _Outcome) -> None:
        optimizer, gradients, divisor = self.optimizer, outcome.gradients, next(iter(outcome.divisor), None)
        parameters = [self._parameters[place] for place in gradients]
        # Loading a state replaces the optimiser's own.
        key = [id(optimizer.state), len(optimizer.state), len(vars(optimizer)), *(p.data_ptr() for p in parameters)]
        if key != self._fused[0]:
            self._fused, self._state = (key, direct_adam_step(optimizer, parameters)), optimizer.state
        if self.traced and self._fused[1] is not None:
            self._fused[1](gradients.values(), divisor)
            return
        optimizer.zero_grad()
        for parameter, gradient in zip(parameters, gradients.values(), strict=True):
            parameter.grad = gradient.clone() if self.traced else gradient
        divide_gradients(optimizer, [parameter.grad for parameter in parameters], divisor)
        optimizer.step()
        optimizer.zero_grad()

    # Records

    def _replayed(self, values: Values, shape: Sequence[int]) -> _Outcome | None:
        if self._scalars is None or self._held[0] is not self.loss:
            with self._without_effect():  # a first call may fill caches
                self._plain(values, shape)
            self._watch()
        if (key := self._key(values, shape)) not in self._records:
            self._records[key] = self._record(values, shape)
        record, form, calls = self._records[key]
        autocast = torch.is_autocast_enabled(device := self._parameters[0].device.type)
        if (call := next(calls)) < _FIRST_CHECKS or call % _CHECK_EVERY == 0:
            with self._without_effect():
                expected = self._plain(_copied(values), shape)
            with self._without_effect(), torch.autocast(device, enabled=False):
                _compare(record(list(_copied(values).values())), expected.tensors())
        with torch.autocast(device, enabled=False) if autocast else contextlib.nullcontext():
            tensors = record(list(values.values()))
        self._misses = max(0, self._misses - 1) if tensors else self._misses + 2
        if self._misses > _MAX_MISSES:
            raise TracingError("it branches on its data")
        return form.holding(tensors) if tensors else None

    def _watch(self) -> None:
        modules = list(self.loss.modules()) if isinstance(self.loss, torch.nn.Module) else []
        owners, self._held, self._records = [vars(module) for module in modules], [self.loss], {}
        owners += [item for own in owners for name, item in own.items() if type(item) is dict and name[0] != "_"]
        owners += [members for module in modules for members in member_dicts(module)]
        places = [(own, name, item) for own in owners for name, item in own.items()]
        self._scalars = [(own, name) for own, name, item in places if isinstance(item, SCALARS)]
        self._objects = [(own, name) for own, name, item in places if isinstance(item, Tensor | torch.nn.Module)]

    def _key(self, values: Values, shape: Sequence[int]) -> tuple[Any, ...]:
        """All that a record has frozen, as far as that can be seen."""
        return (
            *[own.get(name) for own, name in self._scalars or ()],
            *[id(own.get(name)) for own, name in self._objects],
            *[parameter.data_ptr() for parameter in self._parameters],
            *[(key, value.shape, value.dtype) for key, value in values.items()],
            *(tuple(shape), self._like is None, self._diagnostics, self.max_grad_norm),
            *(
                recurrent_mode(),
                interaction_type(),
                torch.is_autocast_enabled("cpu"),
                torch.is_autocast_enabled("cuda"),
            ),
        )

    def _record(self, values: Values, shape: Sequence[int]) -> tuple[TracedFunction, _Outcome, Iterator[int]]:
        if len(self._records) >= _MAX_RECORDS:
            raise TracingError("its attributes or its minibatch's shape keep changing. Keep numbers in tensors.")
        forms, key = [], self._key(values, shape)

        def function(*tensors: Tensor) -> list[Tensor]:
            forms.append(self._plain(dict(zip(values, tensors, strict=True)), shape))
            return forms[0].tensors()

        try:
            with self._without_effect():
                before = outside_streams()
                graph = type(self.loss).__name__ if self._recording == "graph" else ""
                record = TracedFunction(function, list(values.values()), graph)
                if before != outside_streams():
                    raise TracingError("it draws random numbers outside torch")
                if key != self._key(values, shape):
                    raise TracingError("it changes its own attributes")
        except TracingError:
            raise
        except Exception as error:
            raise TracingError(f"recording it raised {error!r}") from error
        self._held += [own.get(name) for own, name in self._objects]
        return record, forms[0].holding([None] * len(forms[0].tensors())), itertools.count()

    @contextlib.contextmanager
    def _without_effect(self) -> Iterator[None]:
        """On the random streams, or on the loss's buffers and plain attributes."""
        buffers = [] if not isinstance(self.loss, torch.nn.Module) else weights_of(self.loss).values()
        tensors = [(tensor, tensor.clone()) for tensor in buffers if not (tensor.requires_grad or tensor.is_meta)]
        modules = self.loss.modules() if isinstance(self.loss, torch.nn.Module) else ()
        numbers = [
            (vars(m), name, item) for m in modules for name, item in vars(m).items() if type(item) in (int, float)
        ]
        streams = get_global_rng_state()
        try:
            yield
        finally:
            set_global_rng_state(streams)
            for tensor, before in tensors:
                tensor.data.copy_(before)
            for own, name, item in numbers:
                own[name] = item


def _copied(values: Values) -> Values:
    return {key: value.clone() for key, value in values.items()}


def _close(found: Tensor, expected: Tensor) -> bool:
    """On a GPU, two runs of one convolution's gradient round differently."""
    noise = 0 if found.is_cpu or not found.numel() else 1e-2 * expected.float().nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(found, expected, 1e-4, 1e-7 + noise, True)


def _compare(found: Sequence[Tensor] | None, expected: Sequence[Tensor]) -> None:
    if found is not None and not (len(found) == len(expected) and all(map(_close, found, expected))):
        raise TracingError("a replay differed from it, so it depends on something that is not a tensor")
