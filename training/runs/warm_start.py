"""`init_from`: starting a run from another run's policy, and refusing one that does not fit the new env."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import torch
from torchrl.data import Composite, TensorSpec

from ...collectors import MultiSyncCollector
from ...common.runs import RunDescription
from ...common.transform_statistics import STATISTICS, fits_reading, statistics_of
from ...policies.interface import BuiltInPolicy
from ...specs import EnvSpecs, SpecMismatchError
from .checkpoints import Checkpoint, read_checkpoint
from .folder import Folder, locate
from .policy_source import (
    PolicySource,
    build_policy,
    describe_factory,
    import_factory,
    initialize_and_check,
    same_architecture,
    source_of_collector,
    source_of_run,
)
from .stored_policy import policy_from, restore_policy


class WarmStart(NamedTuple):
    """What a run takes from another, besides the weights."""

    policy_source: PolicySource
    algorithm_state: Any  # The `state_dict` of the other run's algorithm, or None.


def warm_start(collector: MultiSyncCollector, init_from: Folder) -> WarmStart:
    """Give the collector the policy of another run, or of one of its checkpoints."""
    other_run, path = locate(init_from, "best")
    description = other_run.description()
    checkpoint = read_checkpoint(path)
    other_source = source_of_run(description)

    source = _take_over_policy(collector, description, checkpoint)
    try:
        _check_fits_env(collector.policy, source.specs, collector.specs)
    except SpecMismatchError as error:
        raise SpecMismatchError(f"{init_from} does not fit {collector.sources[0].label}: {error}") from None
    if source.factory != other_source.factory:
        _check_same_options(collector.policy, other_source, init_from)
    pass_on_statistics(collector)
    return WarmStart(source, checkpoint.get("algorithm"))


def _take_over_policy(
    collector: MultiSyncCollector, description: RunDescription, checkpoint: Checkpoint
) -> PolicySource:
    """Give the collector a policy with the checkpoint's weights, and return what that policy was built from."""
    other_source = source_of_run(description)
    factory = collector.policy_factory
    if factory is not None:
        collector.set_policy(policy_from(description, checkpoint, factory))
        return PolicySource(describe_factory(factory), other_source.specs)
    if collector.policy is None:
        collector.set_policy(policy_from(description, checkpoint))
        return other_source
    source = source_of_collector(collector)
    restore_policy(collector.policy, checkpoint)
    return source


def pass_on_statistics(collector: MultiSyncCollector) -> None:
    """Give envs that have not yet stepped the `VecNormV2` statistics that the policy was trained with, if any."""
    statistics = statistics_of(collector.policy)
    if not statistics or collector.stats()["frames"]:
        return
    [reading] = collector.get_env_attr(STATISTICS, indices=[0])
    if not fits_reading(statistics, reading):
        raise SpecMismatchError("the policy was trained under VecNormV2, and this env does not have the same")
    collector.set_env_attr(STATISTICS, statistics)
    _reset_envs(collector)  # Their first observations must be normalised too.


def _reset_envs(collector: MultiSyncCollector) -> None:
    """A collector has no `reset`, but setting its seed has that effect."""
    collector.set_seed(collector.seed)


def _check_same_options(policy: Any, other_source: PolicySource, init_from: Folder) -> None:
    """Weights can load into a network with other options, such as another activation, and mean something else there."""
    if other_source.factory is None or not isinstance(policy, torch.nn.Module):
        return
    try:
        other_factory = import_factory(other_source.factory)
    except ValueError:
        return  # Its code has moved, and the caller's own factory says where to.
    if not same_architecture(build_policy(other_factory, other_source.specs), policy):
        raise ValueError(
            f"the policy's options come from {init_from}: {other_source.factory}. Give the collector no policy."
        )


def _check_fits_env(policy: Any, built_for: EnvSpecs, specs: EnvSpecs) -> None:
    """Raise `SpecMismatchError` if a policy that was built for other specs cannot act under these."""
    initialize_and_check(policy, specs)
    _check_same_scale(built_for.observation_spec, specs.observation_spec)
    if not isinstance(policy, BuiltInPolicy):
        _check_has_every_key(built_for.observation_spec, specs.observation_spec)
        _check_has_every_key(built_for.full_action_spec, specs.full_action_spec)
    elif built_for.full_action_spec != specs.full_action_spec:
        warnings.warn(
            "the actions' bounds differ from the other run's, and the policy goes on aiming at those",
            stacklevel=6,  # The caller of `train`.
        )


def _check_same_scale(old_specs: Composite, new_specs: Composite) -> None:
    """Bytes run up to 255, and a policy divides them by that."""
    for key, old in old_specs.items(include_nested=True, leaves_only=True):
        new = new_specs.get(key, None)
        if new is not None and (new.dtype is torch.uint8) != (old.dtype is torch.uint8):
            raise SpecMismatchError(f"{key} was {old.dtype}, but here it is {new.dtype}, which is on another scale.")


def _check_has_every_key(old_specs: Composite, new_specs: Composite) -> None:
    for key, old in old_specs.items(include_nested=True, leaves_only=True):
        new = new_specs.get(key, None)
        if new is None or not _same_size(old, new):
            raise SpecMismatchError(f"{key} was {_on_one_line(old)}, but here it is {_on_one_line(new)}")


def _same_size(spec: TensorSpec, other: TensorSpec) -> bool:
    """A discrete spec's `n` is its number of choices."""
    return bool(spec.shape == other.shape and getattr(spec, "n", None) == getattr(other, "n", None))


def _on_one_line(spec: TensorSpec | None) -> str:
    return " ".join(str(spec).split())
