"""The TensorDict modules around a network: the policy, and the parts that TorchRL's losses take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from tensordict import TensorDictBase
from tensordict.nn import (
    InteractionType,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModuleBase,
    TensorDictSequential,
    interaction_type,
)
from torch import nn
from torchrl.data import Unbounded
from torchrl.envs import TensorDictPrimer
from torchrl.modules import QValueModule, recurrent_mode

from ..common.internals import is_hooked
from ..specs import EnvSpecs
from ..specs.leaves import Key, Leaf
from .interface import ActingNetwork, BuiltInPolicy
from .networks.heads import LOG_PROB, Head, Units
from .networks.multi_agent import GroupNetwork, TeamNetwork
from .networks.network import MLP, Body, Keys, Network


def _keys(*keys: Key) -> list[Any]:
    return [key[0] if len(key) == 1 else key for key in keys]


def _body_keys(body: Body) -> list[Any]:
    return _keys(*body.keys, *body.state_sizes, *([("is_init",)] if body.memory else []))


def _act(network: Any, data: TensorDictBase) -> TensorDictBase:
    greedy = interaction_type() not in (InteractionType.RANDOM, None)
    for key, value in network(data, greedy, bool(recurrent_mode())).items():
        data.set(key, value.contiguous())
    return data


def _primer(state: dict[Key, tuple[int, ...]]) -> TensorDictPrimer:
    """How TorchRL's envs, and our collector, learn of a recurrent state."""
    return TensorDictPrimer({key: Unbounded(shape) for key, shape in state.items()}, expand_specs=True)


def _as_built(module: nn.Module) -> bool:
    """The quick ways to act read a layer's weights and do not call it, so it must be one that we know."""
    if type(module) in (nn.Linear, nn.Conv2d):
        return module.bias is not None
    return type(module) is nn.ModuleList or type(module).__module__.startswith(f"{__package__}.")


class Policy(TensorDictModuleBase, BuiltInPolicy):
    """Writes an action: a sample, or the likeliest under any exploration type but RANDOM."""

    def __init__(self, network: Any, parts: Sequence[Keys] = ()) -> None:
        """`parts` are the keys of each group's network, if there are groups."""
        super().__init__()
        self.network, parts = network, parts or [network.keys]
        self.in_keys = _keys(*dict.fromkeys(key for part in parts for key in (*part.reads, *part.masks)))
        self.out_keys = _keys(*(key for part in parts for key in part.writes))
        self._state = {key: shape for part in parts for key, shape in part.state.items()}

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        return _act(self.network, data)

    def update_normalization(self, batch: TensorDictBase) -> None:
        """Add a batch to the observation statistics. Call it after optimising, so that PPO's first ratio is 1."""
        self.network.update_normalization(batch)

    def make_tensordict_primer(self) -> TensorDictPrimer:
        return _primer(self._state)

    def acting_network(self) -> ActingNetwork | None:
        """What a collector may run in our place, unless that would skip some of the user's code."""
        hooked = any(map(is_hooked, self.modules()))
        return None if hooked or self._overridden() or not all(map(_as_built, self.network.modules())) else self.network

    def _overridden(self) -> bool:
        return type(self).forward is not Policy.forward

    def check_specs(self, specs: EnvSpecs) -> None:
        """Unless the user's code runs first, and may adapt the env to the network."""
        if not self._overridden() and not is_hooked(self, before_only=True):
            self.network.fit.check(specs)


class ActorCritic(Policy):
    """A policy whose `actor` and `critic` share its parameters."""

    actor: Actor
    critic: Critic

    def __init__(self, network: Network, value: MLP) -> None:
        super().__init__(network)
        self.value = value
        # Not registered, or every tensor would be in the state dict twice.
        self.__dict__.update(actor=Actor(network), critic=Critic(network.body, value))


class QPolicy(Policy):
    """An epsilon-greedy policy whose `qvalue`, for `DQNLoss`, shares its parameters."""

    qvalue: TensorDictSequential

    def __init__(self, network: Network, action_space: str) -> None:
        super().__init__(network)
        greedy = QValueModule(action_space, out_keys=[*_keys(network.head.key), "action_value", "chosen_action_value"])
        self.action_space = action_space
        self.__dict__["qvalue"] = TensorDictSequential(_Arguments(network), greedy)

    @property
    def epsilon(self) -> torch.Tensor:
        """The chance of a random action. Change it in place: `policy.epsilon.fill_(0.1)`."""
        return cast(torch.Tensor, self.network.head.epsilon)


class SoftActorCritic(Policy):
    """A policy with an `actor` and a list of two `qvalues` for `SACLoss`, which trains its own copy of those."""

    actor: Actor
    qvalues: list[ActionCritic]

    def __init__(self, network: Network, qvalues: list[ActionCritic]) -> None:
        super().__init__(network)
        self.__dict__.update(actor=Actor(network), qvalues=qvalues)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """The critics are not registered, since a collector needs none of them. They still follow `to`."""
        for qvalue in self.qvalues:
            qvalue._apply(*args, **kwargs)
        return super()._apply(*args, **kwargs)


class ActionCritic(TensorDictModuleBase):
    def __init__(self, body: Body, value: MLP, action: Leaf) -> None:
        super().__init__()
        self.body, self.value, self.units = body, value, Units(action)
        self.in_keys, self.out_keys = _body_keys(body) + _keys(action.key), ["state_action_value"]

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        features, _ = self.body(data)
        action = self.units(data[self.in_keys[-1]])
        return data.set("state_action_value", self.value(torch.cat([features, action], -1)))


class _Arguments(TensorDictModuleBase):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network, keys = network, network.keys
        self.in_keys, self.out_keys = _keys(*keys.reads, *keys.masks), _keys(*keys.arguments)

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        arguments = self.network.arguments(data, bool(recurrent_mode()))
        return data.update(dict(zip(self.out_keys, arguments, strict=True)))


class _Distribution:
    """Stands where TorchRL expects a distribution's class."""

    def __init__(self, head: Head) -> None:
        self._head = head

    def __call__(self, **arguments: torch.Tensor) -> torch.distributions.Distribution:
        return self._head.distribution(*(arguments[key] for key in self._head.keys))


class Actor(ProbabilisticTensorDictSequential, BuiltInPolicy):
    """A probabilistic actor as losses expect, with shorter ways to its distribution and to a sample."""

    def __init__(self, network: Any) -> None:
        keys = network.keys
        sampler = ProbabilisticTensorDictModule(
            in_keys=dict(zip(network.head.keys, _keys(*keys.arguments), strict=True)),
            out_keys=_keys(keys.action),
            distribution_class=_Distribution(network.head),
            default_interaction_type=InteractionType.RANDOM,
            return_log_prob=bool(keys.log_probs),
            log_prob_key=_keys(*keys.log_probs, LOG_PROB)[0],
        )
        super().__init__(_Arguments(network), sampler)
        self.__dict__["_network"] = network
        self.out_keys: list[Any] = [*self.out_keys, *(("next", *key) for key in keys.state)]

    def get_dist(self, tensordict: TensorDictBase, *_: Any, **__: Any) -> torch.distributions.Distribution:
        network = self._network
        arguments = network.arguments(tensordict, bool(recurrent_mode()))
        for key, value in zip(network.keys.arguments, arguments, strict=True):
            tensordict.set(key, value)
        return cast(Head, network.head).distribution(*arguments)

    def forward(self, tensordict: TensorDictBase, *args: Any, **kwargs: Any) -> TensorDictBase:
        return super().forward(tensordict, *args, **kwargs) if args or kwargs else _act(self._network, tensordict)

    def make_tensordict_primer(self) -> TensorDictPrimer:
        return _primer(self._network.keys.state)

    def acting_network(self) -> None:
        """An actor is called as TensorDict calls it."""

    def check_specs(self, specs: EnvSpecs) -> None:
        if not is_hooked(self, before_only=True):
            self._network.fit.check(specs)


class Critic(TensorDictModuleBase):
    """Writes `state_value`, with an entry for each component of the reward."""

    def __init__(self, body: Body, value: nn.Module) -> None:
        super().__init__()
        self.body, self.value = body, value
        self.in_keys, self.out_keys = _body_keys(body), ["state_value"]

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        features, _ = self.body(data, bool(recurrent_mode()))
        return data.set("state_value", self.value(features).float())


class GroupCritic(TensorDictModuleBase):
    """Writes each agent's `state_value`, from its own features and, if there is a `central` body, from that one's."""

    def __init__(self, network: GroupNetwork, values: Sequence[MLP], central: Body | None) -> None:
        super().__init__()
        self.bodies = nn.ModuleList(member.body for member in network.members)
        self.values, self.central, self._agents = nn.ModuleList(values), central, network.agents
        self.in_keys = _keys(*dict.fromkeys([*network.keys.reads, *(central.keys if central else ())]))
        self.out_keys = [(network.agents.group, "state_value")]

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        parts, dims = self._agents.split(data)
        shared, values = None if self.central is None else self.central(data)[0], []
        for part, body, value in zip(parts, self.bodies, self.values, strict=True):
            features, _ = body(part, bool(recurrent_mode()) and dims > 1)
            if shared is not None:
                features = torch.cat([features, shared.expand(len(features), *shared.shape)], -1)
            values.append(value(features).float())
        return data.set(self.out_keys[0], self._agents.join(values, dims))


class GroupParts(NamedTuple):
    actor: Actor
    critic: GroupCritic


class TeamActorCritic(Policy):
    """For several agents. `groups` has each group's `actor` and `critic`; with one group, so has the policy itself."""

    groups: dict[str, GroupParts]

    def __init__(self, network: TeamNetwork, critics: Sequence[GroupCritic]) -> None:
        super().__init__(network, [group.keys for group in network.groups])
        self.values = nn.ModuleList(critic.values for critic in critics)
        self.centrals = nn.ModuleList(critic.central for critic in critics if critic.central is not None)
        pairs = zip(network.groups, critics, strict=True)
        self.groups = {group.agents.group: GroupParts(Actor(group), critic) for group, critic in pairs}
        if len(critics) == 1:
            self.__dict__.update(next(iter(self.groups.values()))._asdict())

    def update_normalization(self, batch: TensorDictBase) -> None:
        for part in (self.network, *self.centrals):
            part.update_normalization(batch)
