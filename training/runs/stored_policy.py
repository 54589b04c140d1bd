"""Loading the policy of a run, for users, for the commands, and for self-play's opponents."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...common.serializable import from_serializable
from ...common.transform_statistics import STATISTICS, attach_statistics
from ...common.weights import load_weights
from .checkpoints import read_checkpoint
from .folder import Folder, locate
from .policy_source import PolicyFactory, PolicySource, build_policy, import_factory, source_of_run


def load_policy(run: Folder, checkpoint: str | int = "best", *, factory: PolicyFactory | None = None) -> Any:
    """Build a run's policy from its stored specs, with no env, and load a checkpoint's weights.

    This imports and calls the factory that the run names, so load only runs that you trust, or pass `factory`.

    Args:
        run: A run folder, or the path of one of its checkpoints.
        checkpoint: `"best"`, `"latest"`, or a frame count.
        factory: In place of the stored one. Needed if that was a closure, or if there was none.

    Raises:
        ValueError: There is no such run or checkpoint, or it does not fit the factory's policy.
    """
    folder, path = locate(run, checkpoint)
    return policy_from(folder.description(), read_checkpoint(path), factory)


def policy_from(
    description: Mapping[str, Any], checkpoint: Mapping[str, Any], factory: PolicyFactory | None = None
) -> Any:
    """As `load_policy`, for a caller that has already read `run.json` and the checkpoint."""
    source = source_of_run(description)
    if factory is None:
        factory = factory_of(source)
    policy = build_policy(factory, source.specs)
    restore_policy(policy, checkpoint)
    return policy


def factory_of(source: PolicySource) -> PolicyFactory:
    """Import a run's policy factory. Raises `ValueError` if it has none that can be imported."""
    if source.factory is None:
        raise ValueError("this run's policy did not come from an importable factory. Pass factory= to build it.")
    return import_factory(source.factory)


def restore_policy(policy: Any, checkpoint: Mapping[str, Any]) -> None:
    """Give a policy the checkpoint's weights, and the transform statistics that it was trained under."""
    load_weights(policy, checkpoint["policy"])
    # The env's other attributes may hold secrets, which a policy does not need.
    statistics = {name: value for name, value in checkpoint.get("env_attrs", {}).items() if name == STATISTICS}
    attach_statistics(policy, from_serializable(statistics))
