"""The value functions that TorchRL's losses take. The factories build them, and the policies hold them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase, unravel_key, unravel_key_list
from tensordict.nn import TensorDictModuleBase
from torchrl.modules import recurrent_mode

from ..specs.leaves import Leaf
from .networks.body import Body
from .networks.continuous_heads import ActionScaler
from .networks.layers import MLP, module_list
from .networks.multi_agent import GroupNetwork


class Critic(TensorDictModuleBase):
    """Writes `state_value`, with an entry for each component of the reward."""

    def __init__(self, body: Body, value: MLP) -> None:
        super().__init__()
        self.body = body
        self.value = value
        self.in_keys = unravel_key_list(body.input_keys)
        self.out_keys = ["state_value"]

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        features = self.body(data, bool(recurrent_mode())).features
        return data.set("state_value", self.value(features).float())


class ActionCritic(TensorDictModuleBase):
    """Writes `state_action_value`, from the observation and a continuous action."""

    def __init__(self, body: Body, value: MLP, action: Leaf) -> None:
        super().__init__()
        self.body = body
        self.value = value
        # Stored weights know the scaler by this name.
        self.units = ActionScaler(action)
        self.in_keys = [*unravel_key_list(body.input_keys), unravel_key(action.key)]
        self.out_keys = ["state_action_value"]

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        *_, action_key = self.in_keys
        features = self.body(data).features
        scaled_action = self.units(data[action_key])
        value = self.value(torch.cat([features, scaled_action], -1))
        return data.set("state_action_value", value)


class GroupCritic(TensorDictModuleBase):
    """Writes a `state_value` for each agent of a group.

    Each of the group's networks has an MLP in `values`, which reads the features of that network's body. If there is
    a `central` body, which sees the whole env, the MLP reads its features too.
    """

    def __init__(self, network: GroupNetwork, values: Sequence[MLP], central: Body | None) -> None:
        super().__init__()
        self.bodies = module_list(member.body for member in network.members)
        self.values = module_list(values)
        self.central = central
        self._splitter = network.splitter

        in_keys = list(network.keys.body_inputs)
        if central is not None:
            in_keys += [key for key in central.observation_keys if key not in in_keys]
        self.in_keys = unravel_key_list(in_keys)
        self.out_keys = [(network.splitter.group, "state_value")]

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        split = self._splitter.split(data)
        sequences = bool(recurrent_mode()) and split.has_time
        central_features = None if self.central is None else self.central(data).features

        results = []
        for part, body, mlp in zip(split.parts, self.bodies, self.values, strict=True):
            features = body(part, sequences).features
            if central_features is not None:
                for_each_agent = central_features.expand(len(features), *central_features.shape)
                features = torch.cat([features, for_each_agent], -1)
            results.append(mlp(features).float())
        (value_key,) = self.out_keys
        return data.set(value_key, split.join(results))
