"""Calling a policy on flat dicts of tensors, whatever kind it is.

A built-in policy hands over a plain `nn.Module` through `_plain_module()`, which takes such a dict
itself: that is several times quicker than TensorDict modules are, and a worker needs only torch.
"""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ..specs import EnvSpecs
from ..specs.leaves import Array, Key
from .layout import IS_INIT, Layout, allocate, as_key

Values = dict[Key, Any]  # tensors or arrays; text is in object arrays
GENERATORS = (np.random.BitGenerator, random.Random, torch.Generator)
_FLAGS = (("done",), ("terminated",), ("truncated",))


class Actor(NamedTuple):
    """A policy as a rollout runs it."""

    module: Any
    plain: bool
    exploration: str | None  # the name of an ExplorationType
    is_copy: bool = False
    # The caller's global settings, which a copy acts under.
    dtype: torch.dtype = torch.float32
    joint_log_prob: bool = False
    generators: tuple[Any, ...] = ()  # those that a copy owns


def as_actor(policy: Any, exploration: Any) -> Actor:
    from tensordict.nn import composite_lp_aggregate

    plain = policy._plain_module() if hasattr(type(policy), "_plain_module") else None
    return Actor(
        policy if plain is None else plain,
        plain is not None,
        getattr(exploration, "name", None),
        dtype=torch.get_default_dtype(),
        joint_log_prob=bool(composite_lp_aggregate(nowarn=True)),
    )


def check_fit(policy: Any, specs: EnvSpecs) -> None:
    """Only a built-in policy knows the specs that it was built for."""
    if hasattr(type(policy), "_check_fit"):
        policy._check_fit(specs)


@contextlib.contextmanager
def acting(actor: Actor, layout: Layout, size: int) -> Iterator[Callable[[Values], Values]]:
    """Give a function from inputs to outputs. It leaves its inputs alone, and its outputs are new."""
    if actor.plain:
        with torch.inference_mode():
            yield actor.module.frozen(greedy=actor.exploration not in ("RANDOM", None))
        return
    from tensordict.nn import InteractionType, set_composite_lp_aggregate, set_interaction_type

    from .direct import direct_call

    with contextlib.ExitStack() as stack:
        if actor.is_copy:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(actor.dtype)
            stack.enter_context(set_composite_lp_aggregate(actor.joint_log_prob))
            for generator in actor.generators:  # or every worker would draw the same numbers, in every batch
                reseed(generator, int(torch.randint(2**62, ())))
        # Inference mode is quicker, but a tensor that the policy made there and kept could not be trained.
        stack.enter_context(torch.inference_mode() if actor.is_copy else torch.no_grad())
        stack.enter_context(set_interaction_type(actor.exploration and InteractionType[actor.exploration]))
        if modules := sys.modules.get("torchrl.modules"):
            stack.enter_context(modules.set_recurrent_mode(False))
        direct = direct_call(actor.module, layout) if actor.exploration == "RANDOM" else None
        yield direct or _TensorDictCall(actor.module, layout, size)


def reseed(generator: np.random.BitGenerator | random.Random | torch.Generator, seed: int) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        generator.manual_seed(seed)


class _TensorDictCall:
    def __init__(self, policy: Any, layout: Layout, size: int) -> None:
        from tensordict import TensorDict, TensorDictBase
        from tensordict.utils import is_non_tensor

        self._policy, self._size = policy, torch.Size([size])
        self._class, self._base, self._is_non_tensor = TensorDict, TensorDictBase, is_non_tensor
        self._ours = {*layout.before, *_FLAGS}  # the batch keeps the env's values of these
        in_keys = getattr(policy, "in_keys", None)
        self._flags = [flag for flag in _FLAGS if in_keys is None or flag[0] in in_keys]

    def __call__(self, inputs: Values) -> Values:
        given = {key: value.clone() if isinstance(value, torch.Tensor) else value for key, value in inputs.items()}
        for flag in self._flags:
            given[flag] = torch.zeros_like(inputs[IS_INIT])
        data = self._class._new_unsafe(nest(given), self._size)
        try:
            result = self._policy(data)
        except Exception as error:
            if not hasattr(self._policy, "in_keys"):
                error.add_note("A policy takes a TensorDict and writes to it: wrap a network in TensorDictModule.")
            raise
        result = data if result is None else result
        if not isinstance(result, self._base):
            raise TypeError(
                f"the policy returned a {type(result).__name__}, but it should write to the TensorDict that it is "
                "given and return that. Wrap it in TensorDictModule."
            )
        outputs: Values = {}
        self._gather(result, (), outputs)
        return outputs

    def _gather(self, data: Any, prefix: Key, outputs: Values) -> None:
        for name, value in data.items():
            key = (*prefix, name)
            if key in self._ours:  # but not the policy's state, which it may have changed in place
                continue
            if isinstance(value, torch.Tensor):
                outputs[key] = value.clone()  # it may be a buffer that the policy writes again
            elif self._is_non_tensor(value):
                outputs[key] = objects(value.tolist())
            else:
                self._gather(value, key, outputs)


def overrule(actor: Actor, values: Values, log_prob: torch.Tensor) -> None:
    """A random action, of this log-probability, has replaced the policy's. Mend the outputs that described that."""
    if actor.plain:
        actor.module.overruled(values, log_prob.float())
        return
    parts: list[Any] = list(actor.module.modules()) if isinstance(actor.module, torch.nn.Module) else []
    samplers = [part for part in parts if getattr(part, "return_log_prob", False) and hasattr(part, "log_prob_keys")]
    named = {as_key(key) for sampler in samplers for key in sampler.log_prob_keys}
    keys = [key for key in values if key in named or key == ("action_log_prob",)]
    for key in keys:
        joint = len(keys) == 1 and values[key].numel() == len(log_prob)
        values[key] = log_prob.to(values[key]).view_as(values[key]) if joint else torch.full_like(values[key], np.nan)
    for part in parts if ("next", "previous_action") in values else ():
        if hasattr(type(part), "overruled"):  # a built-in network, inside some other module
            part.overruled(values, log_prob.float())


def objects(items: list[Any]) -> Array:
    return np.fromiter(items, object, len(items))


def nest(values: Mapping[Key, Any]) -> dict[str, Any]:
    """Turn flat values into what `TensorDict` takes."""
    nested: dict[str, Any] = {}
    for key, value in values.items():
        parent = nested
        for part in key[:-1]:
            parent = parent.setdefault(part, {})
        parent[key[-1]] = _non_tensor(value) if isinstance(value, np.ndarray) else value
    return nested


def _non_tensor(values: Array) -> Any:
    from tensordict import NonTensorData, NonTensorStack

    if values.ndim > 1:
        return NonTensorStack(*map(_non_tensor, values))
    return NonTensorStack(*(NonTensorData(value) for value in values))


def state_keys(written: Iterable[Key]) -> dict[Key, Key]:
    """Map each part of a policy's state to the output that it comes from.

    State is what a policy writes under `next`, or under a name with a leading underscore, as TorchRL's
    Ornstein-Uhlenbeck noise does.
    """
    keys = sorted(written)
    return {k: k for k in keys if k[-1].startswith("_") and k[0] not in ("next", "observation")} | {
        k[1:]: k for k in keys if k[0] == "next"
    }


def next_state(state: Values, keys: Mapping[Key, Key], row: Values) -> Values:
    return {key: row.get(key, value) for key, value in state.items()} | {
        key: row[source] for key, source in keys.items()
    }


def zero_state(state: Values, is_init: torch.Tensor) -> Values:
    return {key: value.masked_fill(is_init.view(-1, *[1] * (value.ndim - 1)), 0) for key, value in state.items()}


def initial_state(policy: Any, size: int, device: torch.device) -> Values:
    """Zeros for the recurrent state that the policy declares through TorchRL's primers."""
    if not isinstance(policy, torch.nn.Module):
        return {}
    from torchrl.modules.utils import get_primers_from_module

    found = get_primers_from_module(policy, warn=False)
    primers = [] if found is None else getattr(found, "transforms", [found])
    for primer in primers:
        default = primer.default_value
        defaults = default.values() if isinstance(default, Mapping) else [default]
        if primer.random or any(callable(value) or np.any(np.asarray(value) != 0) for value in defaults):
            raise ValueError(
                f"the policy wants {list(primer.primers.keys())} to start from other values than zero, but a reset "
                "zeroes a policy's state. Set them where is_init is true, inside the policy."
            )
    specs = (item for primer in primers for item in primer.primers.items(True, True))
    return {as_key(key): torch.zeros((size, *spec.shape), dtype=spec.dtype, device=device) for key, spec in specs}


def materialize(policy: Any, layout: Layout, device: torch.device) -> None:
    """Give lazy layers their weights here, once, or each worker would draw its own."""
    if not isinstance(policy, torch.nn.Module):
        return
    if not any(map(torch.nn.parameter.is_lazy, [*policy.parameters(), *policy.buffers()])):
        return
    size = 2  # some layers refuse a batch of one
    inputs: Values = initial_state(policy, size, device)
    for key, array in allocate(layout.before, size).items():
        array[...] = "" if array.dtype == object else key[-1] in ("action_mask", "is_init")
        inputs[key] = array if array.dtype == object else torch.from_numpy(array).to(device)
    # In eval mode, so that running statistics do not see these zeros.
    with in_eval_mode(policy), acting(Actor(policy, False, "RANDOM"), layout, size) as act:
        act(inputs)


@contextlib.contextmanager
def in_eval_mode(policy: Any) -> Iterator[None]:
    modes = {module: module.training for module in policy.modules()} if isinstance(policy, torch.nn.Module) else {}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
