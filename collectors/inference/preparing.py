"""What is done to a policy once, when a collector, a rollout or a runner is given it."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch

from ...common.eval_mode import in_eval_mode
from ...common.global_rng import RngScope
from ...common.keys import Values
from ...common.seeds import SeedPurpose, derive_seed
from ...policies.interface import BuiltInPolicy
from ..batches.layout import Layout, allocate
from .devices import move_policy
from .forward import TensorDictForward
from .recurrent_state import initial_state

_EXPLORATION_TYPES = ["RANDOM", "DETERMINISTIC", "MODE", "MEDIAN", "MEAN"]


def exploration_name(exploration_type: Any) -> str | None:
    """TorchRL's `ExplorationType` is passed around by its name, since a worker may never import TorchRL."""
    if exploration_type is None:
        return None
    name = str(getattr(exploration_type, "name", exploration_type)).upper()
    if name not in _EXPLORATION_TYPES:
        raise ValueError(f"exploration_type must be one of {_EXPLORATION_TYPES}, not {exploration_type!r}")
    return name


def check_policy(policy: Any) -> None:
    """Raise `TypeError` for what cannot be a policy."""
    if not callable(policy):
        raise TypeError(f"a policy is a module or function that takes a TensorDict, not {policy!r}")
    function = policy.func if isinstance(policy, functools.partial) else policy
    if inspect.isfunction(function):
        first_parameter = next(iter(inspect.signature(policy).parameters), None)
        if first_parameter == "specs":
            raise TypeError("this policy takes specs, so it is a factory. Pass it as policy_factory=.")


def prepare_policy(policy: Any, layout: Layout, device: torch.device, seed: int | None) -> None:
    """Check the policy, move it to the device, and give its lazy layers their weights, from the seed if there is one.

    Raises:
        SpecMismatchError: It is a built-in policy, and was built for other specs.
    """
    check_policy(policy)
    if isinstance(policy, BuiltInPolicy):
        policy.check_specs(layout.specs)
    move_policy(policy, device)
    if seed is None:
        initialize_lazy_layers(policy, layout, device)
    else:
        with RngScope(derive_seed(seed, SeedPurpose.FACTORY)):
            initialize_lazy_layers(policy, layout, device)


def initialize_lazy_layers(policy: Any, layout: Layout, device: torch.device) -> None:
    """Call the policy once if it has lazy layers. Otherwise each worker would draw weights of its own."""
    if not isinstance(policy, torch.nn.Module):
        return
    if not any(map(torch.nn.parameter.is_lazy, [*policy.parameters(), *policy.buffers()])):
        return
    num_rows = 2  # Some layers refuse a batch of one.
    inputs = initial_state(policy, num_rows, device) | _blank_inputs(layout, num_rows, device)
    forward = TensorDictForward(policy, layout, "RANDOM", copy_settings=None)
    # In eval mode, running statistics do not see these zeros.
    with in_eval_mode(policy), forward.acting() as policy_fn:
        policy_fn(inputs)


def _blank_inputs(layout: Layout, num_rows: int, device: torch.device) -> Values:
    """Zeros and empty text, at the start of an episode in which every action is legal."""
    inputs: Values = {}
    for key, array in allocate(layout.before, num_rows).items():
        if array.dtype == object:
            array.fill("")
            inputs[key] = array
            continue
        if key[-1] in ("action_mask", "is_init"):
            array.fill(1)
        inputs[key] = torch.from_numpy(array).to(device)
    return inputs
