"""Calling a policy on flat dicts of tensors, whatever kind it is.

A built-in policy hands over a plain `nn.Module` through `acting_network()`, which takes such a dict
itself: that is several times quicker than TensorDict modules are, and a worker needs only torch.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ...common.keys import Values, as_key
from ...policies.interface import ActingNetwork, BuiltInPolicy
from ...specs.env_specs import leaves_of
from ..batches.layout import IS_INIT, ROOT_FLAGS, Layout
from ..batches.tensordicts import from_tensordict, to_tensordict

GENERATORS = (np.random.BitGenerator, random.Random, torch.Generator)
Call = Callable[[Values], Values]  # leaves its inputs alone, and its outputs are new


class CopySettings(NamedTuple):
    """The caller's global settings, under which a copy of its policy acts in another process."""

    dtype: torch.dtype
    joint_log_prob: bool
    generators: tuple[Any, ...] = ()  # those that the copy owns

    @classmethod
    def current(cls) -> CopySettings:
        from tensordict.nn import composite_lp_aggregate

        return cls(torch.get_default_dtype(), bool(composite_lp_aggregate(nowarn=True)))


def plain_module(policy: Any) -> Any:
    if isinstance(policy, ActingNetwork):
        return policy
    return policy.acting_network() if isinstance(policy, BuiltInPolicy) else None


def check_policy(policy: Any) -> None:
    if not callable(policy):
        raise TypeError(f"a policy is a module or function that takes a TensorDict, not {policy!r}")
    is_function = inspect.isfunction(policy.func if isinstance(policy, functools.partial) else policy)
    if is_function and next(iter(inspect.signature(policy).parameters), None) == "specs":
        raise TypeError("this policy takes specs, so it is a factory. Pass it as policy_factory=.")


def exploration_name(value: Any) -> str | None:
    """That of one of TorchRL's `ExplorationType`s, which a worker may never import."""
    name = None if value is None else str(getattr(value, "name", value)).upper()
    if name not in (None, *(known := ["RANDOM", "DETERMINISTIC", "MODE", "MEDIAN", "MEAN"])):
        raise ValueError(f"exploration_type must be one of {known}, not {value!r}")
    return name


@contextlib.contextmanager
def calling(
    policy: Any, plain: Any, exploration: str | None, layout: Layout, copy: CopySettings | None = None
) -> Iterator[Call]:
    """Give a function from inputs to outputs, for the policy as it is now and one number of rows."""
    if plain is not None:
        with torch.inference_mode():
            yield plain.inference_fn(greedy=exploration not in ("RANDOM", None))
        return
    from .direct import direct_call

    nn, modules = sys.modules["tensordict.nn"], sys.modules["torchrl.modules"]
    interaction = nn.set_interaction_type(exploration and nn.InteractionType[exploration])
    # Inference mode is quicker, but a tensor that the policy made there and kept could not be trained.
    settings, mode = (
        (contextlib.nullcontext(), torch.no_grad()) if copy is None else (as_copy(copy), torch.inference_mode())
    )
    with settings, mode, interaction, modules.set_recurrent_mode(False):
        yield direct_call(policy, layout, exploration == "RANDOM") or _TensorDictCall(policy, layout)


@contextlib.contextmanager
def as_copy(copy: CopySettings) -> Iterator[None]:
    from tensordict.nn import set_composite_lp_aggregate

    before = torch.get_default_dtype()
    torch.set_default_dtype(copy.dtype)
    for generator in copy.generators:  # or every worker would draw the same numbers, in every batch
        _reseed(generator, int(torch.randint(2**62, ())))
    try:
        with set_composite_lp_aggregate(copy.joint_log_prob):
            yield
    finally:
        torch.set_default_dtype(before)


def _reseed(generator: np.random.BitGenerator | random.Random | torch.Generator, seed: int) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        generator.manual_seed(seed)


class _TensorDictCall:
    def __init__(self, policy: Any, layout: Layout) -> None:
        self._policy, self._groups = policy, leaves_of(layout.specs).groups
        self._ours = {*layout.before, *ROOT_FLAGS}  # the batch keeps the env's values of these
        in_keys = getattr(policy, "in_keys", None)
        self._flags = [flag for flag in ROOT_FLAGS if in_keys is None or flag[0] in in_keys]

    def __call__(self, inputs: Values) -> Values:
        given = {key: _copy(value) for key, value in inputs.items()}
        for flag in self._flags:
            given[flag] = torch.zeros_like(inputs[IS_INIT])
        data = to_tensordict(given, inputs[IS_INIT].shape[:1], self._groups)
        try:
            result = self._policy(data)
        except Exception as error:
            if not hasattr(self._policy, "in_keys") and _takes_a_tensor(self._policy, given):
                raise TypeError(
                    "a policy takes a TensorDict and writes to it, but this one takes a tensor. Wrap it: "
                    'TensorDictModule(network, in_keys=["observation"], out_keys=["action"]).'
                ) from error
            raise
        if not isinstance(result := data if result is None else result, sys.modules["tensordict"].TensorDictBase):
            raise TypeError(
                f"the policy returned a {type(result).__name__}, but it should write to the TensorDict that it is "
                "given and return that. Wrap it in TensorDictModule."
            )
        # Its state is among these, since it may have changed that in place. Any may be a buffer that it writes again.
        return {key: _copy(value) for key, value in from_tensordict(result).items() if key not in self._ours}


def _takes_a_tensor(policy: Any, inputs: Values) -> bool:
    try:
        return isinstance(policy(next(iter(inputs.values()))), torch.Tensor | tuple)
    except Exception:
        return False


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value


def overrule(policy: Any, plain: Any, values: Values, log_prob: torch.Tensor) -> None:
    """A random action, of this log-probability, has replaced the policy's. Mend the outputs that described that."""
    if plain is not None:
        plain.on_random_action(values, log_prob.float())
        return
    parts: list[Any] = list(policy.modules()) if isinstance(policy, torch.nn.Module) else []
    samplers = [part for part in parts if getattr(part, "return_log_prob", False) and hasattr(part, "log_prob_keys")]
    named = {as_key(key) for sampler in samplers for key in sampler.log_prob_keys}
    keys = [key for key in values if key in named or key[-1] == "action_log_prob"]
    for key in keys:
        joint = len(keys) == 1 and values[key].numel() == len(log_prob)
        values[key] = log_prob.to(values[key]).view_as(values[key]) if joint else torch.full_like(values[key], np.nan)
    for part in parts if ("next", "previous_action") in values else ():
        if isinstance(part, ActingNetwork):  # a built-in network, inside some other module
            part.on_random_action(values, log_prob.float())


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
