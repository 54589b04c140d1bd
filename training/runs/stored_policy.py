"""Loading a run's policy."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...collectors import PolicyRunner
from ...common.origins import note_origin
from ...common.serializable import from_serializable
from ...common.transform_statistics import STATISTICS
from ...common.weights import load_weights
from ...specs import EnvRecipe, EnvSpecs
from .checkpoints import read_checkpoint
from .folder import Folder, locate


def describe_factory(factory: Callable[..., Any] | None) -> dict[str, Any] | None:
    """A factory as plain data, if it is an importable function, or a partial of one with plain keywords."""
    if factory is None or getattr(factory, "args", None):
        return None
    try:
        recipe = EnvRecipe(getattr(factory, "func", factory), kwargs=getattr(factory, "keywords", {}))
    except TypeError:
        return None
    return {key: recipe.to_dict()[key] for key in ("id", "kwargs")}


def load_policy(
    run: Folder, checkpoint: str | int = "best", *, factory: Callable[[EnvSpecs], Any] | None = None
) -> Any:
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
    description: Mapping[str, Any], state: Mapping[str, Any], factory: Callable[[EnvSpecs], Any] | None = None
) -> Any:
    if factory is None and description["policy"] is None:
        raise ValueError("this run's policy did not come from an importable factory. Pass factory= to build it.")
    policy = build_policy(factory or import_factory(description["policy"]), policy_specs(description))
    restore_policy(policy, state)
    return policy


def policy_specs(description: Mapping[str, Any]) -> EnvSpecs:
    """Those that the run's policy was built from, which after fine-tuning are another env's."""
    return EnvSpecs.from_dict(description.get("policy_specs") or description["specs"])


def import_factory(stored: Mapping[str, Any]) -> Callable[[EnvSpecs], Any]:
    try:
        return functools.partial(pkgutil.resolve_name(stored["id"]), **from_serializable(stored["kwargs"]))
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot import this run's policy factory {stored['id']}: {error}") from None


def build_policy(factory: Callable[[EnvSpecs], Any], specs: EnvSpecs) -> Any:
    """One whose weights are about to be replaced, so it leaves the random streams alone."""
    with torch.random.fork_rng(devices=[]):
        PolicyRunner(policy := factory(specs), specs)  # which gives lazy layers their shapes
    note_origin(policy, describe_factory(factory), specs.to_dict())
    return policy


def restore_policy(policy: Any, state: Mapping[str, Any]) -> None:
    load_weights(policy, state["policy"])
    if STATISTICS in state.get("env_attrs", {}):
        policy.env_statistics = from_serializable(state["env_attrs"][STATISTICS])
