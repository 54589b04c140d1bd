"""A policy's recurrent state, and the first call that gives lazy layers their weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from ...common.keys import Key, Values, as_key
from ..batches.layout import Layout, allocate
from .forward import calling, in_eval_mode


def state_keys(written: Iterable[Key]) -> dict[Key, Key]:
    """Map each part of a policy's state to the output that it comes from.

    State is what a policy writes under `next`, or under a name with a leading underscore, as TorchRL's
    Ornstein-Uhlenbeck noise does.
    """
    keys = sorted(written)
    return {k: k for k in keys if k[-1].startswith("_") and k[0] not in ("next", "observation")} | {
        k[1:]: k for k in keys if k[0] == "next"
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
    with in_eval_mode(policy), calling(policy, None, "RANDOM", layout) as call:
        call(inputs)
