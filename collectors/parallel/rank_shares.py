"""The envs of a collector that is one of several ranks: which are its own, and what they go on from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ...common.launch import share_of
from ..env_groups.saved_envs import SavedEnv
from ..env_groups.shard import EnvShard


def envs_of_rank(all_envs: EnvShard, rank: int, world_size: int) -> EnvShard:
    """They keep their indices, from which their seeds and trajectory ids follow."""
    if rank >= world_size:
        raise ValueError(f"rank={rank} must be below world_size={world_size}")
    if world_size == 1:
        return all_envs
    if all_envs.size_is_default:
        raise ValueError("with several ranks, give num_envs: the total for all of them")
    num_envs = share_of("num_envs", len(all_envs), world_size)
    return all_envs.part(rank * num_envs, (rank + 1) * num_envs)


def state_with_new_episodes(states: Sequence[Mapping[str, Any]], own_envs: EnvShard) -> dict[str, Any]:
    """Make one rank's state from those of another number of ranks. Each env keeps its attributes and its counts."""
    saved_envs = [env for state in states for env in state["envs"]]
    if len(saved_envs) != own_envs.total_envs:
        raise ValueError(f"the state is of {len(saved_envs)} envs, but num_envs is {own_envs.total_envs}")
    trajectory_counts = [count for state in states for count in state["trajectories"]]
    reason = f"the number of ranks was {len(states)}, and is now {own_envs.total_envs // len(own_envs)}"
    envs = [saved_envs[index] for index in own_envs.indices]
    return {
        **{key: value for key, value in states[0].items() if key != "ahead"},
        "envs": [SavedEnv(lost=reason, attrs=env["attrs"], epoch=env["epoch"]) for env in envs],
        "trajectories": [trajectory_counts[index] for index in own_envs.indices],
        "recurrent_state": None,
        "streams": [],
        "extra_states": [],
    }
