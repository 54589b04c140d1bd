"""The built-in policies, each a function of an env's specs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, cast

from ..common.keys import as_key
from ..common.origins import note_origin
from ..specs import EnvSpecs
from ..specs.env_specs import leaves_of
from ..specs.leaves import PRESENT, Key
from .networks.heads import EpsilonGreedy, SquashedGaussian, head_for
from .networks.multi_agent import GroupNetwork, TeamNetwork
from .networks.network import MLP, Body, Network, RowScorer, only_action
from .networks.spec_signature import Fit
from .policy import ActionCritic, ActorCritic, GroupCritic, QPolicy, SoftActorCritic, TeamActorCritic

Factory = TypeVar("Factory", bound=Callable[..., Any])


def _noting_origin(factory: Factory) -> Factory:
    @functools.wraps(factory)
    def build(specs: EnvSpecs, **options: Any) -> Any:
        policy = factory(specs, **options)
        note_origin(policy, {"id": f"{__package__}.{factory.__name__}", "kwargs": options}, specs.to_dict())
        return policy

    return cast(Factory, build)


@_noting_origin
def actor_critic(
    specs: EnvSpecs,
    *,
    hidden_sizes: Sequence[int] | None = None,
    activation: Literal["tanh", "relu", "elu"] = "tanh",
    recurrent: Literal["lstm", "gru"] | None = None,
    recurrent_size: int = 64,
    previous_action: bool = False,
    normalize_observations: bool = False,
    masked: bool = True,
    score_rows: bool = False,
    in_keys: Sequence[str | Sequence[str]] | None = None,
    share_weights: bool = True,
    central_critic: bool = False,
) -> ActorCritic | TeamActorCritic:
    """Build a policy with an `.actor` and a `.critic` for TorchRL's on-policy losses.

    Images go through a CNN, indices become one-hot, other numbers are flattened, and text is ignored.
    The actor and the critic share those encoders and the memory, and have an MLP each. The head is
    categorical, Bernoulli or Gaussian, as the action spec says.

    Args:
        specs: The env's.
        hidden_sizes: Of each MLP. By default (64, 64), or none if the observation is one image.
        activation: Of the MLPs.
        recurrent: Put a memory between the encoders and the MLPs. Train it on `[sequences, time]`
            batches under TorchRL's `set_recurrent_mode(True)`.
        recurrent_size: The memory's width.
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
        ValueError: The action has several parts or is text, or the mask does not fit it.
    """

    def network(specs: EnvSpecs) -> Network:
        head = head_for(only_action(specs))
        body = Body(
            specs,
            in_keys,
            normalize=normalize_observations,
            previous_action_size=head.encoded_size if previous_action else 0,
            recurrent=recurrent,
            recurrent_size=recurrent_size,
        )
        shapes = [leaf.shape for leaf in leaves_of(specs).observation if leaf.key in body.keys]
        if score_rows and not (head.maskable and shapes == [(head.size, body.size / head.size)]):
            raise ValueError(
                f"score_rows needs discrete actions, neither recurrent nor previous_action, and one observation of "
                f"{head.size} rows. The observation's shapes are {shapes}."
            )
        sizes = [body.size, *_hidden(hidden_sizes, body, (64, 64)), head.size]
        return Network(body, (RowScorer if score_rows else MLP)(sizes, activation, 0.01), head, specs, masked)

    def value(body: Body, outputs: int, more_inputs: int = 0) -> MLP:
        return MLP([body.size + more_inputs, *_hidden(hidden_sizes, body, (64, 64)), outputs], activation, 1.0)

    if not getattr(specs, "groups", None):
        if central_critic or not share_weights:
            raise ValueError("share_weights and central_critic are for an env with several agents")
        return ActorCritic(own := network(specs), value(own.body, leaves_of(specs).returned_rewards[0].size))
    groups, critics = [], []
    for name, agents in specs.groups.items():
        members = [network(specs.of_agent(name)) for _ in agents[: 1 if share_weights else None]]
        central = Body(specs, _global_keys(specs), normalize=normalize_observations) if central_critic else None
        groups.append(group := GroupNetwork(specs, name, members))
        critics.append(GroupCritic(group, [value(m.body, 1, central.size if central else 0) for m in members], central))
    reads = {key for critic in critics for key in map(as_key, critic.in_keys)} | {
        k for g in groups for k in g.keys.masks
    }
    fit = Fit(specs, [leaf.key for leaf in leaves_of(specs).observation if leaf.key in reads], masked=False)
    return TeamActorCritic(TeamNetwork(groups, fit), critics)


def _global_keys(specs: EnvSpecs) -> list[Key]:
    leaves = [
        leaf
        for leaf in leaves_of(specs).observation
        if leaf.kind != "text" and leaf.key not in leaves_of(specs).counters
    ]
    keys = [leaf.key for leaf in leaves if not {"action_mask", "info"} & {*leaf.key} and leaf.key[1:] != PRESENT]
    return [key for key in keys if key[0] == "state"] or keys


@_noting_origin
def q_network(
    specs: EnvSpecs,
    *,
    hidden_sizes: Sequence[int] | None = None,
    activation: Literal["tanh", "relu", "elu"] = "relu",
    epsilon: float = 0.05,
    masked: bool = True,
    in_keys: Sequence[str | Sequence[str]] | None = None,
) -> QPolicy:
    """Build an epsilon-greedy policy with a `.qvalue` for `DQNLoss`, over the encoders of `actor_critic`.

    Args:
        specs: The env's, with one discrete action.
        hidden_sizes: By default (256, 256), or none if the observation is one image.
        activation: Of the MLP.
        epsilon: The first value of `policy.epsilon`.
        masked: Obey the env's action mask, if it has one.
        in_keys: As for `actor_critic`.
    """
    head, body = EpsilonGreedy(only_action(specs), epsilon), Body(specs, in_keys)
    mlp = MLP([body.size, *_hidden(hidden_sizes, body, (256, 256)), head.size], activation, None)
    network = Network(body, mlp, head, specs, masked)
    return QPolicy(network, "one-hot" if head.one_hot else "categorical")


@_noting_origin
def soft_actor_critic(
    specs: EnvSpecs,
    *,
    hidden_sizes: Sequence[int] = (256, 256),
    activation: Literal["tanh", "relu", "elu"] = "relu",
    in_keys: Sequence[str | Sequence[str]] | None = None,
) -> SoftActorCritic:
    """Build a policy with an `.actor` and two `.qvalues` for `SACLoss`, over the encoders of `actor_critic`.

    Args:
        specs: The env's, with a bounded vector of continuous actions.
        hidden_sizes: Of each MLP.
        activation: Of the MLPs.
        in_keys: As for `actor_critic`.
    """
    head, body = SquashedGaussian(action := only_action(specs)), Body(specs, in_keys)
    hidden = _hidden(hidden_sizes, body, (256, 256))
    network = Network(body, MLP([body.size, *hidden, head.size], activation, None), head, specs, masked=False)
    sizes = [body.size + head.encoded_size, *hidden, 1]
    qvalues = [ActionCritic(Body(specs, in_keys), MLP(sizes, activation, None), action) for _ in range(2)]
    return SoftActorCritic(network, qvalues)


def _hidden(given: Sequence[int] | None, body: Body, default: Sequence[int]) -> Sequence[int]:
    if given is None:
        return () if body.has_image and len(body.keys) == 1 else default
    if not isinstance(given, Sequence) or isinstance(given, str):
        raise ValueError(f"hidden_sizes must be a list such as [64, 64], not {given!r}")
    return given
