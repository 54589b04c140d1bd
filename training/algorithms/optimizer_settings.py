"""Giving an algorithm's `lr` and `weight_decay` to its optimiser, which may be the user's own.

A setting is written only when its value changes. So what the user has put in the optimiser, by its constructor, by a
torch scheduler or by hand, holds until then, and is named in a warning if it is overwritten.

The optimiser's first group notes the settings that it was last given. A checkpoint has them only where they differ
from the group's own values.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

_NAMES = ("lr", "weight_decay")


def apply_settings(optimizer: Optimizer, settings: Mapping[str, float], *, warn: bool = True) -> dict[str, float]:
    """Write those of the optimiser's settings that have changed, and return the values that it then has for them."""
    first_group = optimizer.param_groups[0]
    _note_first_settings(first_group, settings)
    _note_lr_factors(optimizer)

    in_force = {}
    for name in _NAMES:
        if name not in settings:
            continue
        if settings[name] != first_group[f"{name}_setting"]:
            if warn:
                _warn_of_conflict(optimizer, name, settings[name])
            _write(optimizer, name, settings[name])
        in_force[name] = float(first_group.get(name, 0.0))
    return in_force


def optimizer_state(optimizer: Optimizer) -> dict[str, Any]:
    """Return its `state_dict`, without the notes that `apply_settings` can make again."""
    state = optimizer.state_dict()
    first_group = state["param_groups"][0]  # It is a copy.
    for name in _NAMES:
        if name in first_group and first_group.get(f"{name}_setting") == first_group[name]:
            del first_group[f"{name}_setting"]
    return state


def _note_first_settings(first_group: dict[str, Any], settings: Mapping[str, float]) -> None:
    """Say which values would be no change, where the group has no note of that yet."""
    if "lr_factor" in first_group:  # It has been given settings before, and may have been loaded since.
        for name in _NAMES:
            first_group.setdefault(f"{name}_setting", first_group.get(name, 0.0))
        return
    has_scheduler = "initial_lr" in first_group
    first_group["lr_setting"] = settings.get("lr") if has_scheduler else None
    first_group["weight_decay_setting"] = 0.0


def _note_lr_factors(optimizer: Optimizer) -> None:
    """The `lr` setting drives the first group, and the other groups' rates stay in proportion to that one's."""
    first_lr = optimizer.param_groups[0]["lr"]
    for group in optimizer.param_groups:
        if "lr_factor" not in group:
            group["lr_factor"] = float(group["lr"] / first_lr) if first_lr else 1.0


def _warn_of_conflict(optimizer: Optimizer, name: str, value: float) -> None:
    first_group = optimizer.param_groups[0]
    kind = type(optimizer).__name__
    if name not in first_group:
        warnings.warn(f"{kind} has no {name}, so the algorithm's {name} setting has no effect", stacklevel=1)
    elif first_group[name] not in (value, first_group[f"{name}_setting"]):
        warnings.warn(
            f"the algorithm's {name} setting has replaced the {name} that you, or a torch scheduler, gave to {kind}. "
            f"Give the algorithm the same {name}, and no schedule for it.",
            stacklevel=1,
        )


def _write(optimizer: Optimizer, name: str, value: float) -> None:
    first_group = optimizer.param_groups[0]
    first_group[f"{name}_setting"] = value
    if name == "lr":
        for group in optimizer.param_groups:
            group["lr"] = value * group["lr_factor"]
    elif name in first_group:
        first_group[name] = value
