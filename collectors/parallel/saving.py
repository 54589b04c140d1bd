"""The envs' part of a `state_dict`, for a collector and for a `VectorEnv`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...common.secrets import conceal
from ...common.serializable import from_serializable, to_serializable
from ...specs import EnvSpecs, SpecMismatchError
from ...specs.differences import describe_differences
from ..env_groups.saved_envs import ExtraState, SavedEnv, SavedEnvs
from ..env_groups.shard import Seeding
from .env_workers import warn_of_lost_envs
from .interfaces import ParallelEnvs


def save_envs(envs: ParallelEnvs, own_extra_states: Sequence[ExtraState] = ()) -> dict[str, Any]:
    """`own_extra_states` are those of a rollout in this process. Workers add theirs."""
    saved = envs.save()
    extra_states = [tuple(extra) for extra in (*saved.extra_states, *own_extra_states)]
    state = {
        "specs": envs.workers.specs.to_dict(),
        "seed": envs.workers.seed,
        "envs": [_serializable_env(env) for env in saved.envs],
        "streams": to_serializable(saved.rngs),
        "extra_states": to_serializable(extra_states),
    }
    return dict(conceal(state))  # The user will write it to a file.


def _serializable_env(saved: SavedEnv) -> object:
    """An env that was given an object which only pickle could store is saved as lost, with its other attributes."""
    try:
        return to_serializable(saved)
    except TypeError as error:
        reason = f"it was given a value that cannot be saved ({error})"

    attrs = {}
    dropped_names = []
    for name, value in saved["attrs"].items():
        try:
            attrs[name] = to_serializable(value)
        except TypeError:
            dropped_names.append(name)
    if dropped_names:
        reason += f"; set {', '.join(dropped_names)} again"
    return SavedEnv(lost=reason, attrs=attrs, epoch=saved["epoch"])


def check_state_fits(envs: ParallelEnvs, state: Mapping[str, Any]) -> None:
    workers = envs.workers
    workers.wait_until_bound()
    if len(state["envs"]) != len(workers.all_envs):
        raise ValueError(f"the state is of {len(state['envs'])} envs, but num_envs is {len(workers.all_envs)}")
    saved_specs = EnvSpecs.from_dict(state["specs"])
    if saved_specs != workers.specs:
        differences = describe_differences(saved_specs, workers.specs)
        raise SpecMismatchError(f"the state is of another env. Saved against live:\n{differences}")


class LoadedEnvs(NamedTuple):
    """What `load_envs` has found."""

    lost_envs: list[int]  # Those that have begun new episodes.
    extra_states: list[ExtraState]


def load_envs(envs: ParallelEnvs, state: Mapping[str, Any], frames: int = 0) -> LoadedEnvs:
    """Restore the envs, and warn of whatever could not be restored."""
    extra_states = [ExtraState(*fields) for fields in from_serializable(state.get("extra_states", []))]
    saved = SavedEnvs(from_serializable(state["envs"]), from_serializable(state.get("streams", [])), extra_states)
    # With the frames in it, a lost env's new seed differs from that of any earlier resume of the same run.
    seed_epoch = max(env["epoch"] for env in saved.envs) + frames + 1
    restored = envs.restore(saved, Seeding(state["seed"], seed_epoch))

    warn_of_lost_envs(restored.lost)
    if not restored.rngs_fit:
        message = "the state is of other workers or inference, so random streams start afresh"
        if extra_states:
            message += ", as may a rollout's extra state"
        warnings.warn(message, stacklevel=4)
    return LoadedEnvs(sorted(restored.lost), extra_states)
