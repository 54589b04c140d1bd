"""The built-in policies, each a function of an env's specs.

The order in which a factory builds its layers decides which initial weights a seed gives, so it cannot change.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, cast

from ..common.callables import encode_callables
from ..common.keys import Key, as_key
from ..common.origins import note_origin
from ..specs import EnvSpecs
from ..specs.env_specs import leaves_of
from ..specs.leaves import Leaf
from .actor import Actor, DeterministicActor
from .critics import ActionCritic, GroupCritic
from .encoder_option import EncoderOption, check_encoder_keys, choose_encoders
from .leaf_selection import central_leaves, observation_leaves, only_action
from .networks.body import Body
from .networks.continuous_heads import DeterministicHead, GaussianHead, SquashedGaussianHead
from .networks.discrete_heads import BernoulliHead, CategoricalHead, EpsilonGreedyHead
from .networks.heads import Head
from .networks.layers import MLP, RowScorer
from .networks.multi_agent import GroupNetwork, MultiAgentNetwork
from .networks.network import Network
from .networks.normalizer import Normalizer
from .networks.spec_signature import SpecSignature
from .policy import ActorCritic, MultiAgentActorCritic, NetworkPolicy, OffPolicyActorCritic, QPolicy

FactoryT = TypeVar("FactoryT", bound=Callable[..., NetworkPolicy])

_ON_POLICY_HIDDEN_SIZES = (64, 64)
_OFF_POLICY_HIDDEN_SIZES = (256, 256)
_RECURRENT_SIZE = 64


def _factory(build: FactoryT) -> FactoryT:
    """Make the function check that it is given specs, and note on its policy how to build that again."""

    @functools.wraps(build)
    def factory(specs: EnvSpecs, **options: Any) -> NetworkPolicy:
        if not isinstance(specs, EnvSpecs):
            raise TypeError(
                f"a policy is built from specs, such as collector.specs or SpecRegistry().get(env), not {specs!r}"
            )
        policy = build(specs, **options)
        _warn_of_idle_options(policy, options)
        keywords = encode_callables(options)
        note_origin(policy, {"id": f"{__package__}.{build.__name__}", "kwargs": keywords}, specs.to_dict())
        return policy

    return cast(FactoryT, factory)


def _warn_of_idle_options(policy: NetworkPolicy, options: Mapping[str, Any]) -> None:
    if options.get("recurrent_size", _RECURRENT_SIZE) != _RECURRENT_SIZE and options.get("recurrent") is None:
        warnings.warn("recurrent_size has no effect without recurrent='lstm' or 'gru'", stacklevel=3)
    has_normalizer = any(isinstance(module, Normalizer) for module in policy.modules())
    if options.get("normalize_observations") and not has_normalizer:
        warnings.warn(
            "normalize_observations has no effect here, since the policy reads only indices, flags or uint8 pixels",
            stacklevel=3,
        )


@_factory
def actor_critic(
    specs: EnvSpecs,
    *,
    encoder: EncoderOption = None,
    hidden_sizes: Sequence[int] | None = None,
    activation: Literal["tanh", "relu", "elu"] = "tanh",
    recurrent: Literal["lstm", "gru"] | None = None,
    recurrent_size: int = _RECURRENT_SIZE,
    previous_action: bool = False,
    normalize_observations: bool = False,
    masked: bool = True,
    score_rows: bool = False,
    in_keys: Sequence[str | Sequence[str]] | None = None,
    share_weights: bool = True,
    central_critic: bool = False,
) -> ActorCritic | MultiAgentActorCritic:
    """Build a policy with an `.actor` and a `.critic` for TorchRL's on-policy losses.

    Images go through a CNN, indices become one-hot, other numbers are flattened, and text is ignored.
    The actor and the critic share those encoders and any recurrent core, and have an MLP each. The head
    is categorical, Bernoulli or Gaussian, as the action spec says.

    Args:
        specs: The env's.
        encoder: A class of your own in place of those encoders. It is built with the observation's space, and maps a
            batch of observations to a batch of features. It may also be a partial or an import path, or a dict of
            these by key, such as `{"image": MyCNN}`, which leaves the other keys to the built-in encoders.
        hidden_sizes: Of each MLP. By default (64, 64), or none after the built-in encoder of a lone image.
        activation: Of the MLPs.
        recurrent: Put an LSTM or a GRU between the encoders and the MLPs. Train it on `[sequences, time]`
            batches under TorchRL's `set_recurrent_mode(True)`.
        recurrent_size: The width of its state.
        previous_action: Also read the episode's previous action.
        normalize_observations: Standardise vectors by statistics that `update_normalization(batch)`
            keeps, and that are saved with the weights.
        masked: Obey the env's action mask, if it has one.
        score_rows: The observation has a row for each discrete action, such as the board that a move
            would leave. The actor scores each row with one shared MLP.
        in_keys: The observation's keys to read, such as `"observation.goal"`. By default all but a TorchRL
            env's counters of steps and rewards.
        share_weights: With several agents, which get a network for each group: whether a group's agents share it.
        central_critic: With several agents: each critic also reads the global `state`, or else every observation.

    Raises:
        ValueError: The action has several parts or is text, or the mask or the encoder does not fit.
    """
    if score_rows and encoder is not None:
        raise ValueError("score_rows scores the observation's own rows, so it cannot be used with an encoder")
    builder = _ActorCriticBuilder(
        encoder=encoder,
        hidden_sizes=hidden_sizes,
        activation=activation,
        recurrent=recurrent,
        recurrent_size=recurrent_size,
        previous_action=previous_action,
        normalize_observations=normalize_observations,
        masked=masked,
        score_rows=score_rows,
        in_keys=in_keys,
    )
    if specs.groups:
        return builder.multi_agent_policy(specs, share_weights, central_critic)
    if central_critic or not share_weights:
        raise ValueError("share_weights and central_critic are for an env with several agents")
    return builder.single_agent_policy(specs)


@_factory
def q_network(
    specs: EnvSpecs,
    *,
    encoder: EncoderOption = None,
    hidden_sizes: Sequence[int] | None = None,
    activation: Literal["tanh", "relu", "elu"] = "relu",
    epsilon: float = 0.05,
    normalize_observations: bool = False,
    masked: bool = True,
    in_keys: Sequence[str | Sequence[str]] | None = None,
) -> QPolicy:
    """Build an epsilon-greedy policy with a `.qvalue` for `DQNLoss`, over the encoders of `actor_critic`.

    Args:
        specs: The env's, with one discrete action.
        hidden_sizes: By default (256, 256), or none after the built-in encoder of a lone image.
        activation: Of the MLP.
        epsilon: The first value of `policy.epsilon`.
        masked: Obey the env's action mask, if it has one.
        encoder, normalize_observations, in_keys: As for `actor_critic`.
    """
    head = EpsilonGreedyHead(only_action(specs), epsilon)
    body = _off_policy_body(observation_leaves(specs, in_keys), encoder, normalize_observations)
    hidden_sizes = _hidden_sizes(hidden_sizes, body, default=_OFF_POLICY_HIDDEN_SIZES)
    mlp = MLP(body.output_size, hidden_sizes, head.input_size, activation)
    network = Network(body, mlp, head, specs, obey_mask=masked)
    return QPolicy(network, action_space="one-hot" if head.is_one_hot else "categorical")


@_factory
def soft_actor_critic(
    specs: EnvSpecs,
    *,
    encoder: EncoderOption = None,
    hidden_sizes: Sequence[int] = (256, 256),
    activation: Literal["tanh", "relu", "elu"] = "relu",
    normalize_observations: bool = False,
    in_keys: Sequence[str | Sequence[str]] | None = None,
) -> OffPolicyActorCritic:
    """Build a policy with an `.actor` and two `.qvalues` for `SACLoss`, over the encoders of `actor_critic`.

    Args:
        specs: The env's, with a bounded vector of continuous actions.
        hidden_sizes: Of each MLP.
        activation: Of the MLPs.
        encoder, normalize_observations, in_keys: As for `actor_critic`. The actor and each critic have an encoder of
            their own, and all share the observation statistics.
    """
    head = SquashedGaussianHead(only_action(specs))
    leaves = observation_leaves(specs, in_keys)
    make_body = functools.partial(_off_policy_body, leaves, encoder, normalize_observations)
    network, qvalues = _network_and_critics(specs, head, make_body, hidden_sizes, activation)
    return OffPolicyActorCritic(network, Actor(network), qvalues)


@_factory
def deterministic_actor_critic(
    specs: EnvSpecs,
    *,
    encoder: EncoderOption = None,
    hidden_sizes: Sequence[int] = (256, 256),
    activation: Literal["tanh", "relu", "elu"] = "relu",
    exploration_noise: float = 0.1,
    normalize_observations: bool = False,
    in_keys: Sequence[str | Sequence[str]] | None = None,
) -> OffPolicyActorCritic:
    """Build a policy with a deterministic `.actor` and two `.qvalues` for `TD3Loss`.

    Args:
        specs: The env's, with a bounded vector of continuous actions.
        exploration_noise: The scale of the normal noise that it explores with, as a share of half the action's range.
        encoder, hidden_sizes, activation, normalize_observations, in_keys: As for `soft_actor_critic`.
    """
    head = DeterministicHead(only_action(specs), exploration_noise)
    leaves = observation_leaves(specs, in_keys)
    make_body = functools.partial(_off_policy_body, leaves, encoder, normalize_observations)
    network, qvalues = _network_and_critics(specs, head, make_body, hidden_sizes, activation)
    return OffPolicyActorCritic(network, DeterministicActor(network), qvalues)


def _network_and_critics(
    specs: EnvSpecs, head: Head, make_body: Callable[[], Body], hidden_sizes: Sequence[int], activation: str
) -> tuple[Network, list[ActionCritic]]:
    body = make_body()
    hidden_sizes = _hidden_sizes(hidden_sizes, body, default=_OFF_POLICY_HIDDEN_SIZES)
    mlp = MLP(body.output_size, hidden_sizes, head.input_size, activation)
    network = Network(body, mlp, head, specs, obey_mask=False)

    qvalues = []
    for _ in range(2):
        critic_body = make_body()
        critic_mlp = MLP(critic_body.output_size + head.encoded_size, hidden_sizes, 1, activation)
        qvalues.append(ActionCritic(critic_body, critic_mlp, only_action(specs)))
    return network, qvalues


def _off_policy_body(leaves: Sequence[Leaf], encoder: EncoderOption, normalize: bool) -> Body:
    check_encoder_keys(encoder, leaves)
    return Body(leaves, user_encoders=choose_encoders(encoder, leaves), normalize=normalize)


@dataclass(frozen=True)
class _ActorCriticBuilder:
    """Builds the parts of `actor_critic`. It holds the options that apply to each agent's network."""

    encoder: EncoderOption
    hidden_sizes: Sequence[int] | None
    activation: str
    recurrent: str | None
    recurrent_size: int
    previous_action: bool
    normalize_observations: bool
    masked: bool
    score_rows: bool
    in_keys: Sequence[str | Sequence[str]] | None

    def single_agent_policy(self, specs: EnvSpecs) -> ActorCritic:
        network = self._network(specs)
        check_encoder_keys(self.encoder, observation_leaves(specs, self.in_keys))
        reward = leaves_of(specs).returned_rewards[0]
        return ActorCritic(network, self._value_mlp(network.body, num_values=reward.size))

    def multi_agent_policy(self, specs: EnvSpecs, share_weights: bool, central_critic: bool) -> MultiAgentActorCritic:
        read_leaves = central_leaves(specs) if central_critic else []
        for name in specs.groups:
            read_leaves += observation_leaves(specs.of_agent(name), self.in_keys)
        check_encoder_keys(self.encoder, read_leaves)

        groups = []
        critics = []
        for name, agents in specs.groups.items():
            num_members = 1 if share_weights else len(agents)
            members = [self._network(specs.of_agent(name)) for _ in range(num_members)]
            group = GroupNetwork(specs, name, members)
            groups.append(group)
            critics.append(self._group_critic(specs, group, central_critic))
        network = MultiAgentNetwork(groups, _multi_agent_signature(specs, groups, critics))
        return MultiAgentActorCritic(network, critics)

    def _network(self, specs: EnvSpecs) -> Network:
        """Build the network of one agent, whose specs these are."""
        head = _head_for(only_action(specs))
        leaves = observation_leaves(specs, self.in_keys)
        body = Body(
            leaves,
            user_encoders=choose_encoders(self.encoder, leaves),
            normalize=self.normalize_observations,
            previous_action_size=head.encoded_size if self.previous_action else 0,
            recurrent=self.recurrent,
            recurrent_size=self.recurrent_size,
        )
        mlp_class = MLP
        if self.score_rows:
            _check_row_for_each_action(leaves, body, head)
            mlp_class = RowScorer
        hidden_sizes = _hidden_sizes(self.hidden_sizes, body, default=_ON_POLICY_HIDDEN_SIZES)
        # With so small a gain, the first actions hardly depend on the observation.
        mlp = mlp_class(body.output_size, hidden_sizes, head.input_size, self.activation, output_gain=0.01)
        return Network(body, mlp, head, specs, obey_mask=self.masked)

    def _group_critic(self, specs: EnvSpecs, group: GroupNetwork, central_critic: bool) -> GroupCritic:
        central = None
        central_size = 0
        if central_critic:
            leaves = central_leaves(specs)
            # An encoder that has no key is written for what one agent observes.
            by_key = self.encoder if isinstance(self.encoder, Mapping) else None
            central = Body(leaves, user_encoders=choose_encoders(by_key, leaves), normalize=self.normalize_observations)
            central_size = central.output_size
        values = [self._value_mlp(member.body, num_values=1, central_size=central_size) for member in group.members]
        return GroupCritic(group, values, central)

    def _value_mlp(self, body: Body, num_values: int, central_size: int = 0) -> MLP:
        """Build a critic's MLP, which reads the body's features and `central_size` more."""
        hidden_sizes = _hidden_sizes(self.hidden_sizes, body, default=_ON_POLICY_HIDDEN_SIZES)
        return MLP(body.output_size + central_size, hidden_sizes, num_values, self.activation, output_gain=1.0)


def _head_for(action: Leaf) -> Head:
    if action.kind == "text":
        raise ValueError(f"{action.name} is text, which the built-in policies cannot write. Use a policy of your own.")
    if action.kind == "box":
        return GaussianHead(action)
    if action.kind == "binary":
        return BernoulliHead(action)
    return CategoricalHead(action)


def _hidden_sizes(given: Sequence[int] | None, body: Body, default: Sequence[int]) -> Sequence[int]:
    if given is None:
        # An image's encoder already ends in a hidden layer.
        return () if body.reads_one_image else default
    if not isinstance(given, Sequence) or isinstance(given, str):
        raise ValueError(f"hidden_sizes must be a list such as [64, 64], not {given!r}")
    return given


def _check_row_for_each_action(leaves: Sequence[Leaf], body: Body, head: Head) -> None:
    """Raise `ValueError` unless the body's features are one observation that has a row for each discrete action."""
    shapes = [leaf.shape for leaf in leaves]
    num_rows = head.input_size
    if not head.can_mask or shapes != [(num_rows, body.output_size / num_rows)]:
        raise ValueError(
            f"score_rows needs discrete actions, neither recurrent nor previous_action, and one observation of "
            f"{num_rows} rows. The observation's shapes are {shapes}."
        )


def _multi_agent_signature(
    specs: EnvSpecs, groups: Sequence[GroupNetwork], critics: Sequence[GroupCritic]
) -> SpecSignature:
    """Return a signature of all the observations that any group's network or critic reads."""
    read_keys: set[Key] = set()
    for group, critic in zip(groups, critics, strict=True):
        read_keys.update(group.keys.inputs)
        read_keys.update(map(as_key, critic.in_keys))
    return SpecSignature(specs, [leaf.key for leaf in leaves_of(specs).observation if leaf.key in read_keys])
