"""What a checkpoint holds of each rank of a run, and what each rank resumes from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...common.global_rng import RngScope
from ...common.seeds import SeedPurpose, derive_seed
from ...common.serializable import to_serializable
from ..algorithms.off_policy import state_for_other_ranks
from .checkpoints import Checkpoint, RankState

_EQUAL_ON_ALL_RANKS = ("loss", "optimizer")  # Of an algorithm's state. Only rank 0's are stored.


class RankResume(NamedTuple):
    """What one rank goes on from.

    Attributes:
        checkpoint: With this rank's `RankState` in place of rank 0's.
        collector: For the collector's `load_state_dict`.
    """

    checkpoint: Checkpoint
    collector: Any


def learner_seed(seed: int, frames: int, rank: int) -> int:
    """For the global generators of a rank other than 0, which begins to learn at these frames."""
    return derive_seed(seed, SeedPurpose.LEARNER, frames, rank)


def without_shared_parts(algorithm_state: Any) -> Any:
    if not isinstance(algorithm_state, Mapping):
        return algorithm_state
    return {key: value for key, value in algorithm_state.items() if key not in _EQUAL_ON_ALL_RANKS}


def resumes_by_rank(checkpoint: Checkpoint, world_size: int) -> list[RankResume]:
    saved = [_checkpoint_of(checkpoint, state) for state in [checkpoint, *checkpoint.get("other_ranks", [])]]
    collector_states = [{**each["collector"], "policy": checkpoint["policy"]} for each in saved]
    if len(saved) == world_size:
        return [RankResume(*parts) for parts in zip(saved, collector_states, strict=True)]

    resumes = []
    for rank in range(world_size):
        own = saved[0].copy()
        own["algorithm"] = state_for_other_ranks([each["algorithm"] for each in saved], rank, world_size)
        if rank > 0:
            seed = learner_seed(checkpoint["collector"]["seed"], checkpoint["frames"], rank)
            own["streams"] = to_serializable(RngScope(seed).state())
        resumes.append(RankResume(own, collector_states))
    return resumes


def _checkpoint_of(checkpoint: Checkpoint, state: RankState) -> Checkpoint:
    own = checkpoint.copy()
    own.pop("other_ranks", None)
    own["collector"] = state["collector"]
    own["callbacks"] = state["callbacks"]
    own["streams"] = state["streams"]
    own["algorithm"] = state["algorithm"]
    if state is not checkpoint and isinstance(state["algorithm"], Mapping):
        shared = {key: value for key, value in checkpoint["algorithm"].items() if key in _EQUAL_ON_ALL_RANKS}
        own["algorithm"] = {**shared, **state["algorithm"]}
    return own
