"""The envs' part of a `state_dict`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from ...common.serializable import from_serializable, to_serializable
from ...specs import EnvSpecs, SpecMismatchError
from ...specs.differences import describe_differences
from ..env_groups.shard import Seeding
from .env_workers import EnvWorkers, warn_of_lost


def envs_state(envs: EnvWorkers, extra_states: Sequence[Any] = ()) -> dict[str, Any]:
    saved = envs.save()
    saved["extra_states"] = [*saved.get("extra_states", ()), *extra_states]
    state = {name: to_serializable(part) for name, part in saved.items() if name != "envs"}
    return {"specs": envs.specs.to_dict(), "seed": envs.seed, "envs": list(map(_plain_entry, saved["envs"])), **state}


def _plain_entry(entry: dict[str, Any]) -> dict[str, Any]:
    """If part of it is not plain, the rest is kept and the reason given."""
    try:
        return dict(to_serializable(entry))
    except TypeError as error:
        attrs, dropped = {}, []
        for name, value in entry["attrs"].items():
            try:
                attrs[name] = to_serializable(value)
            except TypeError:
                dropped.append(name)
        reason = f"it was given a value that cannot be saved ({error})"
        reason += f"; set {', '.join(dropped)} again" if dropped else ""
        return {"lost": reason, "attrs": attrs, "epoch": entry["epoch"]}


def check_state(envs: EnvWorkers, state: Mapping[str, Any]) -> None:
    envs.wait(reset=True)
    if len(state["envs"]) != len(envs.share):
        raise ValueError(f"the state is of {len(state['envs'])} envs, but num_envs is {len(envs.share)}")
    if (saved := EnvSpecs.from_dict(state["specs"])) != envs.specs:
        raise SpecMismatchError(
            f"the state is of another env. Saved against live:\n{describe_differences(saved, envs.specs)}"
        )


def load_envs(envs: EnvWorkers, state: Mapping[str, Any], frames: int = 0) -> tuple[list[int], list[Any]]:
    """Return the envs that began new episodes, on seeds that differ from all so far, and the rollouts' extra states."""
    saved = {name: from_serializable(state.get(name, [])) for name in ("envs", "streams", "extra_states")}
    epoch = max(entry["epoch"] for entry in saved["envs"]) + frames + 1
    lost, fitted = envs.restore(saved, Seeding(state["seed"], epoch))
    warn_of_lost(lost)
    if not fitted:
        extra = ", as may a rollout's extra state" * bool(saved["extra_states"])
        warnings.warn(
            f"the state is of other workers or inference, so random streams start afresh{extra}", stacklevel=3
        )
    return sorted(lost), saved["extra_states"]
