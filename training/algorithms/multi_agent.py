"""PPO with several agents: finding each group's networks, and joining a TorchRL loss for each group into one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.objectives import LossModule

from ...common.keys import as_key
from ...specs import EnvSpecs
from .losses import policy_part

# TorchRL's name for each key that a loss reads, and the batch's name for it inside a group.
_LOSS_KEYS = {
    "advantage": "advantage",
    "value_target": "value_target",
    "value": "state_value",
    "sample_log_prob": "action_log_prob",
}


def policies_by_group(policy: Any, specs: EnvSpecs) -> dict[str, Any]:
    """For each group of agents, the part of the policy that has its `.actor` and `.critic`."""
    if len(specs.groups) == 1 and not hasattr(policy, "groups"):
        return dict.fromkeys(specs.groups, policy)
    parts = policy_part(policy, "groups", needed_by="PPO on several groups of agents", factory="actor_critic")
    missing = [group for group in specs.groups if group not in parts]
    if missing:
        raise ValueError(f"the policy's `.groups` lack {missing}")
    return {group: parts[group] for group in specs.groups}


class GroupLosses(torch.nn.Module):
    """Runs each group's loss, and returns all their entries, with the group's name at the end of each name.

    An agent that is absent counts as padding, which TorchRL leaves out.
    """

    def __init__(self, losses: Mapping[str, LossModule], specs: EnvSpecs) -> None:
        super().__init__()
        self.losses = torch.nn.ModuleList(losses.values())
        self._num_agents = {group: len(specs.groups[group]) for group in losses}
        for group, loss in losses.items():
            _point_at_group(loss, group, specs)

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        # A minibatch is rebuilt from plain tensors, so its groups have lost the agents' batch dimension.
        for group, num_agents in self._num_agents.items():
            group_data = data.get(group, None)
            if group_data is not None:
                group_data.batch_size = [*data.shape, num_agents]

        entries = {}
        for group, loss in zip(self._num_agents, self.losses, strict=True):
            for name, value in loss(_with_padding_mask(data, group)).items():
                entries[f"{name}_{group}"] = value
        return TensorDict(entries)


def _point_at_group(loss: LossModule, group: str, specs: EnvSpecs) -> None:
    """Have the loss read its inputs from under the group's name."""
    keys = {name: (group, key) for name, key in _LOSS_KEYS.items() if hasattr(loss.tensor_keys, name)}
    action_keys = list(specs.full_action_spec[group].keys(include_nested=True, leaves_only=True))
    if len(action_keys) == 1:
        loss.set_keys(**keys, action=(group, *as_key(action_keys[0])))
    else:
        loss.set_keys(**keys)


def _with_padding_mask(data: TensorDictBase, group: str) -> TensorDictBase:
    is_present = data.get((group, "mask"), None)
    if is_present is None:
        return data
    return data.copy().set(("collector", "mask"), is_present)
