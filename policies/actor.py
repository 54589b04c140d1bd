"""A network in the form that TorchRL's losses take as their actor. The policies in `policy.py` hold one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensordict import TensorDictBase, unravel_key, unravel_key_list
from tensordict.nn import (
    InteractionType,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModuleBase,
    interaction_type,
)
from torch import Tensor, nn
from torch.distributions import Distribution
from torchrl.data import Unbounded
from torchrl.envs import TensorDictPrimer
from torchrl.modules import recurrent_mode

from ..common.internals.modules import is_hooked
from ..common.keys import Key
from ..specs import EnvSpecs
from .interface import BuiltInPolicy
from .networks.heads import LOG_PROB, Head
from .networks.layers import set_unregistered
from .networks.multi_agent import GroupNetwork
from .networks.network import Network


def write_action(network: nn.Module, data: TensorDictBase) -> TensorDictBase:
    """Write the network's outputs to `data`, under TorchRL's current exploration type and recurrent mode."""
    greedy = interaction_type() not in (InteractionType.RANDOM, None)
    outputs = network(data, greedy, bool(recurrent_mode()))
    for key, value in outputs.items():
        data.set(key, value.contiguous())
    return data


def state_primer(state_shapes: Mapping[Key, tuple[int, ...]]) -> TensorDictPrimer:
    """Return the transform from which TorchRL's envs, and rollspec's collector, learn of a policy's state."""
    specs = {key: Unbounded(shape) for key, shape in state_shapes.items()}
    return TensorDictPrimer(specs, expand_specs=True)


class ArgumentsModule(TensorDictModuleBase):
    """Writes the arguments of the action's distribution, such as `logits`, or a Q-network's `action_value`."""

    def __init__(self, network: Network | GroupNetwork) -> None:
        super().__init__()
        keys = network.keys
        self.network = network
        self.in_keys = unravel_key_list(keys.inputs)
        self.out_keys = unravel_key_list(list(keys.distribution_args.values()))

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        arguments = self.network.distribution_args(data, bool(recurrent_mode()))
        return data.update(dict(zip(self.out_keys, arguments.values(), strict=True)))


class DeterministicActor(TensorDictModuleBase):
    """Writes the action with no noise, whatever the exploration type, as `TD3Loss` and `DDPGLoss` expect."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.in_keys = unravel_key_list(network.keys.inputs)
        self.out_keys = [unravel_key(network.keys.action)]

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        (action_key,) = self.out_keys
        return data.set(action_key, self.network.distribution_args(data)["loc"])


class _DistributionFactory:
    """Stands where TorchRL expects the class of a distribution."""

    def __init__(self, head: Head) -> None:
        self._head = head

    def __call__(self, **arguments: Tensor) -> Distribution:
        return self._head.distribution(arguments)


class Actor(ProbabilisticTensorDictSequential, BuiltInPolicy):
    """A probabilistic actor as TorchRL's losses expect it, with quicker ways to its distribution and to a sample."""

    _network: Network | GroupNetwork

    def __init__(self, network: Network | GroupNetwork) -> None:
        keys = network.keys
        sampler = ProbabilisticTensorDictModule(
            in_keys={name: unravel_key(key) for name, key in keys.distribution_args.items()},
            out_keys=[unravel_key(keys.action)],
            distribution_class=_DistributionFactory(network.head),
            default_interaction_type=InteractionType.RANDOM,
            return_log_prob=keys.log_prob is not None,
            log_prob_key=unravel_key(LOG_PROB if keys.log_prob is None else keys.log_prob),
        )
        super().__init__(ArgumentsModule(network), sampler)
        self.out_keys: list[str | Key] = [*self.out_keys, *keys.next_state]
        set_unregistered(self, _network=network)

    def forward(self, tensordict: TensorDictBase, *args: Any, **kwargs: Any) -> TensorDictBase:
        if args or kwargs:
            return super().forward(tensordict, *args, **kwargs)
        return write_action(self._network, tensordict)

    def get_dist(self, tensordict: TensorDictBase, *_args: Any, **_kwargs: Any) -> Distribution:
        """Return the action's distribution, and write its arguments to the TensorDict."""
        network = self._network
        arguments = network.distribution_args(tensordict, bool(recurrent_mode()))
        for name, key in network.keys.distribution_args.items():
            tensordict.set(key, arguments[name])
        return network.head.distribution(arguments)

    def make_tensordict_primer(self) -> TensorDictPrimer:
        return state_primer(self._network.keys.state_shapes)

    def acting_network(self) -> None:
        """A collector that is given an actor calls it on TensorDicts."""

    def check_specs(self, specs: EnvSpecs) -> None:
        # A hook that runs first may adapt the env's data to the network.
        if not is_hooked(self, before_only=True):
            self._network.signature.check(specs)
