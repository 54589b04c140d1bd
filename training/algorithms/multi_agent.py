"""One loss for several agents, made of a TorchRL loss for each group."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from ...specs import EnvSpecs
from .base import part_of


def networks_of(policy: Any, specs: EnvSpecs) -> dict[str, Any]:
    """What has each group's `.actor` and `.critic`."""
    if len(specs.groups) == 1 and not hasattr(policy, "groups"):
        return dict.fromkeys(specs.groups, policy)
    groups = part_of(policy, "groups", "PPO on several groups of agents", "actor_critic")
    if missing := [group for group in specs.groups if group not in groups]:
        raise ValueError(f"the policy's `.groups` lack {missing}")
    return {group: groups[group] for group in specs.groups}


class GroupLosses(torch.nn.Module):
    """Each entry's name ends with its group's. An agent that is absent counts as padding, which TorchRL leaves out."""

    def __init__(self, losses: Mapping[str, Any], specs: EnvSpecs) -> None:
        super().__init__()
        self.losses: Any = torch.nn.ModuleList(losses.values())
        self._sizes = {group: len(specs.groups[group]) for group in losses}
        for group, loss in losses.items():
            actions = [
                (group, *key) if isinstance(key, tuple) else (group, key)
                for key in specs.full_action_spec[group].keys(True, True)
            ]
            keys = {"advantage": "advantage", "value_target": "value_target", "value": "state_value"}
            keys |= {"sample_log_prob": "action_log_prob"}
            known = {name: (group, key) for name, key in keys.items() if hasattr(loss.tensor_keys, name)}
            loss.set_keys(**known, **({"action": actions[0]} if len(actions) == 1 else {}))

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        results: dict[str, Any] = {}
        for group, size in self._sizes.items():
            if (own := data.get(group, None)) is not None:
                own.batch_size = [*data.shape, size]
        for group, loss in zip(self._sizes, self.losses, strict=True):
            present = data.get((group, "mask"), None)
            given = data if present is None else data.copy().set(("collector", "mask"), present)
            results |= {f"{name}_{group}": value for name, value in loss(given).items()}
        return TensorDict(results)
