"""What a policy carries from one step to the next, with a row for each env.

That is whatever it writes under `next`, or under a name with a leading underscore, as TorchRL's Ornstein-Uhlenbeck
noise does. A reset zeroes it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ...common.keys import Key, Values, as_key
from ...common.torchrl_conventions import primers_of

if TYPE_CHECKING:
    from torchrl.envs import TensorDictPrimer


def find_state_sources(written: Iterable[Key]) -> dict[Key, Key]:
    """For each key of the state, find the key among the policy's outputs that it comes from."""
    keys = sorted(written)
    sources = {key: key for key in keys if key[-1].startswith("_") and key[0] not in ("next", "observation")}
    for key in keys:
        if key[0] == "next":
            sources[key[1:]] = key
    return sources


def zero_where_reset(state: Values, is_init: torch.Tensor) -> Values:
    zeroed = {}
    for key, value in state.items():
        trailing_dims = [1] * (value.ndim - 1)
        zeroed[key] = value.masked_fill(is_init.view(-1, *trailing_dims), 0)
    return zeroed


def initial_state(policy: Any, num_envs: int, device: torch.device) -> Values:
    """Zeros for the state that the policy declares through TorchRL's primers. Any other shows at its first step."""
    state = {}
    for primer in primers_of(policy):
        _check_starts_at_zero(primer)
        for key, spec in primer.primers.items(True, True):
            state[as_key(key)] = torch.zeros((num_envs, *spec.shape), dtype=spec.dtype, device=device)
    return state


def _check_starts_at_zero(primer: TensorDictPrimer) -> None:
    default = primer.default_value
    defaults = default.values() if isinstance(default, Mapping) else [default]
    if primer.random or any(callable(value) or np.any(np.asarray(value) != 0) for value in defaults):
        raise ValueError(
            f"the policy wants {list(primer.primers.keys())} to start from other values than zero, but a reset "
            "zeroes a policy's state. Set them where is_init is true, inside the policy."
        )
