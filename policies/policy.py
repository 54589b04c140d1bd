"""The policies that the factories return: TensorDict modules around a network, with the parts that a loss takes.

Those parts share the policy's weights. They are not its submodules, or every weight would be stored twice.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Self, cast

from tensordict import TensorDictBase, unravel_key, unravel_key_list
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn
from torchrl.envs import TensorDictPrimer
from torchrl.modules import QValueModule

from ..common.internals.modules import convert_tensors, is_hooked, modules_in
from ..common.keys import Key
from ..specs import EnvSpecs
from . import networks
from .actor import Actor, ArgumentsModule, DeterministicActor, state_primer, write_action
from .critics import ActionCritic, Critic, GroupCritic
from .interface import ActingNetwork, BuiltInPolicy
from .networks.body import share_normalizers
from .networks.discrete_heads import EpsilonGreedyHead
from .networks.layers import MLP, module_list, set_unregistered
from .networks.multi_agent import MultiAgentNetwork
from .networks.network import Network, NetworkKeys
from .networks.user_encoder import UserEncoder

_NETWORKS_PREFIX = f"{networks.__name__}."


class NetworkPolicy(TensorDictModuleBase, BuiltInPolicy):
    """Writes an action: a sample, or the likeliest action under any exploration type but `RANDOM`."""

    def __init__(self, network: Network | MultiAgentNetwork, keys_by_group: Sequence[NetworkKeys]) -> None:
        """`keys_by_group` has the network's keys for each group of agents, or one entry if the env has no groups."""
        super().__init__()
        self.network = network

        in_keys: list[Key] = []
        out_keys: list[Key] = []
        self._state_shapes: dict[Key, tuple[int, ...]] = {}
        for keys in keys_by_group:
            in_keys += [key for key in keys.inputs if key not in in_keys]
            out_keys += keys.outputs
            self._state_shapes |= keys.state_shapes
        self.in_keys = unravel_key_list(in_keys)
        self.out_keys = unravel_key_list(out_keys)

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        return write_action(self.network, data)

    def update_normalization(self, batch: TensorDictBase) -> None:
        """Add a batch to the observation statistics, which the actor, the critics and any target networks share.

        Call it once for each collected batch. With PPO, do so after optimising, so that the first ratio is 1.
        """
        self.network.update_normalization(batch)

    def make_tensordict_primer(self) -> TensorDictPrimer:
        return state_primer(self._state_shapes)

    def acting_network(self) -> ActingNetwork | None:
        if self._overrides_forward() or any(map(is_hooked, modules_in(self))):
            return None
        # The module inside a `UserEncoder` does not count, since every way to act calls it.
        if not all(map(_is_built_in, modules_in(self.network, closed_class=UserEncoder))):
            return None
        return self.network

    def check_specs(self, specs: EnvSpecs) -> None:
        # The user's code may adapt the env's data to the network, if it runs first.
        if not self._overrides_forward() and not is_hooked(self, before_only=True):
            self.network.signature.check(specs)

    def _overrides_forward(self) -> bool:
        return type(self).forward is not NetworkPolicy.forward


def _is_built_in(module: nn.Module) -> bool:
    """Whether a factory could have put this module in a network.

    The quick ways to act read a layer's weights and do not call it, so they would skip the code of any other.
    """
    module_class = type(module)
    if module_class in (nn.Linear, nn.Conv2d):
        return module.bias is not None
    return module_class is nn.ModuleList or module_class.__module__.startswith(_NETWORKS_PREFIX)


class ActorCritic(NetworkPolicy):
    """A policy with an `actor` and a `critic` for TorchRL's on-policy losses."""

    actor: Actor
    critic: Critic

    def __init__(self, network: Network, value: MLP) -> None:
        super().__init__(network, [network.keys])
        self.value = value
        set_unregistered(self, actor=Actor(network), critic=Critic(network.body, value))


class QPolicy(NetworkPolicy):
    """An epsilon-greedy policy with a `qvalue` for `DQNLoss`."""

    network: Network
    qvalue: TensorDictSequential

    def __init__(self, network: Network, action_space: str) -> None:
        """`action_space` is TorchRL's word for how the action is encoded: "categorical" or "one-hot"."""
        super().__init__(network, [network.keys])
        self.normalizers = share_normalizers([network.body])
        self.action_space = action_space
        out_keys = [unravel_key(network.head.action_key), "action_value", "chosen_action_value"]
        take_best = QValueModule(action_space, out_keys=out_keys)
        set_unregistered(self, qvalue=TensorDictSequential(ArgumentsModule(network), take_best))

    @property
    def epsilon(self) -> Tensor:
        """The chance of a random action. Change it in place: `policy.epsilon.fill_(0.1)`."""
        head = self.network.head
        assert isinstance(head, EpsilonGreedyHead)
        return head.epsilon


class OffPolicyActorCritic(NetworkPolicy):
    """A policy with an `actor` and a list of two `qvalues` for SAC's or TD3's loss, which trains a copy of those.

    The `qvalues` are not among the policy's weights, since a collector needs none of them.
    """

    actor: Actor | DeterministicActor
    qvalues: list[ActionCritic]

    def __init__(self, network: Network, actor: Actor | DeterministicActor, qvalues: list[ActionCritic]) -> None:
        super().__init__(network, [network.keys])
        self.normalizers = share_normalizers([network.body, *(qvalue.body for qvalue in qvalues)])
        set_unregistered(self, actor=actor, qvalues=qvalues)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        """torch calls this for `to`, `cuda` and the like, which must reach the `qvalues` too."""
        for qvalue in self.qvalues:
            convert_tensors(qvalue, *args, **kwargs)
        super()._apply(*args, **kwargs)
        return self


class ActorAndCritic(NamedTuple):
    """What a loss takes for one group of agents."""

    actor: Actor
    critic: GroupCritic


class MultiAgentActorCritic(NetworkPolicy):
    """A policy for several agents, whose `groups` has an `actor` and a `critic` under each group's name.

    If there is only one group, the policy has them itself too.
    """

    def __init__(self, network: MultiAgentNetwork, critics: Sequence[GroupCritic]) -> None:
        super().__init__(network, [group.keys for group in network.groups])
        # These two register the weights that the critics do not share with the network.
        self.values = nn.ModuleList(cast(nn.Module, critic.values) for critic in critics)
        self.centrals = module_list(critic.central for critic in critics if critic.central is not None)

        self.groups: dict[str, ActorAndCritic] = {}
        for group, critic in zip(network.groups, critics, strict=True):
            self.groups[group.splitter.group] = ActorAndCritic(Actor(group), critic)
        if len(self.groups) == 1:
            (only_group,) = self.groups.values()
            set_unregistered(self, actor=only_group.actor, critic=only_group.critic)

    def update_normalization(self, batch: TensorDictBase) -> None:
        super().update_normalization(batch)
        for body in self.centrals:
            body.update_normalization(batch)
