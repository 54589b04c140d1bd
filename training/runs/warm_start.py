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
    warn_unless_loadable,
)
from .stored_policy import factory_of, policy_from, restore_policy


class _NormalizingWrapper(NamedTuple):
    name: str
    attribute: str  # An env has this if it has the wrapper.
    alternative: str


# Gymnasium's wrappers that keep statistics inside each env, where no run stores them.
_NORMALIZING_WRAPPERS = (
    _NormalizingWrapper("NormalizeObservation", attribute="obs_rms", alternative="the policy's normalize_observations"),
    _NormalizingWrapper("NormalizeReward", attribute="return_rms", alternative="PPO's normalize_rewards"),
)


class WarmStart(NamedTuple):
    """What a run takes from another, besides the weights."""

    policy_source: PolicySource
    algorithm_state: Any  # The `state_dict` of the other run's algorithm, or None.


class OtherRun(NamedTuple):
    """What is read of the run that `init_from` names."""

    description: RunDescription
    checkpoint: Checkpoint


def read_other_run(init_from: Folder) -> OtherRun:
    run, path = locate(init_from, "best")
    description = run.description()
    checkpoint = read_checkpoint(path)
    checkpoint.pop("other_ranks", None)
    return OtherRun(description, checkpoint)


def warm_start(collector: MultiSyncCollector, other_run: OtherRun, init_from: Folder) -> WarmStart:
    """Give the collector the policy of another run, or of one of its checkpoints."""
    description, checkpoint = other_run
    other_source = source_of_run(description)

    try:
        if _has_other_team_sizes(other_source.specs, collector.specs):
            source = _take_over_shared_weights(collector, other_source, checkpoint)
            for group in collector.specs.groups:
                _check_fits_agent(other_source.specs.of_agent(group), collector.specs.of_agent(group))
        else:
            source = _take_over_policy(collector, description, checkpoint)
            check_fits_env(collector.policy, source.specs, collector.specs)
    except SpecMismatchError as error:
        raise SpecMismatchError(f"{init_from} does not fit {collector.sources[0].label}: {error}") from None
    if source.factory != other_source.factory:
        _check_same_options(collector.policy, other_source, init_from)
    _warn_of_lost_statistics(collector, description, init_from)
    pass_on_statistics(collector)
    return WarmStart(source, checkpoint.get("algorithm"))


def _take_over_policy(
    collector: MultiSyncCollector, description: RunDescription, checkpoint: Checkpoint
) -> PolicySource:
    """Give the collector a policy with the checkpoint's weights, and return what that policy was built from."""
    other_source = source_of_run(description)
    factory = collector.policy_factory
    if factory is not None:
        warn_unless_loadable(factory)
        collector.set_policy(policy_from(description, checkpoint, factory))
        return PolicySource(describe_factory(factory), other_source.specs)
    if collector.policy is None:
        collector.set_policy(policy_from(description, checkpoint))
        return other_source
    source = source_of_collector(collector)
    restore_policy(collector.policy, checkpoint)
    return source


def _has_other_team_sizes(old: EnvSpecs, new: EnvSpecs) -> bool:
    """Whether the envs have the same groups of agents, and some group has another number of them."""
    if list(old.groups) != list(new.groups):
        return False
    return any(len(agents) != len(new.groups[group]) for group, agents in old.groups.items())


def _take_over_shared_weights(
    collector: MultiSyncCollector, other_source: PolicySource, checkpoint: Checkpoint
) -> PolicySource:
    """As `_take_over_policy`, but the policy is built for this env, since it knows how many agents it acts for."""
    if collector.policy is None:
        policy = build_policy(factory_of(other_source), collector.specs)
        source = PolicySource(other_source.factory, collector.specs)
    else:
        policy = collector.policy
        source = source_of_collector(collector)
    try:
        restore_policy(policy, checkpoint)
    except ValueError as error:
        raise SpecMismatchError(
            f"it had another number of agents, and {error}. Weights suit any number only if each agent observes the "
            "same, with share_weights=True, and with no central_critic whose input grows with the team."
        ) from None
    if collector.policy is None:
        collector.set_policy(policy)
    return source


def _warn_of_lost_statistics(collector: MultiSyncCollector, description: RunDescription, init_from: Folder) -> None:
    """Say so if either env normalises by statistics that do not come with the policy."""
    other_wrappers: set[str] = set()
    for recipe in description["envs"] or ():
        other_wrappers.update(wrapper["id"].rpartition(".")[-1] for wrapper in recipe["wrappers"])
    problems = []
    for wrapper in _NORMALIZING_WRAPPERS:
        advice = f"A run stores no statistics of that wrapper. In its place, use {wrapper.alternative}."
        if _has_attribute(collector, wrapper.attribute):
            problems.append(f"this env's {wrapper.name} starts from blank statistics. {advice}")
        elif wrapper.name in other_wrappers:
            problems.append(f"its env had {wrapper.name}, and this one has none. {advice}")
    vec_norms = collector.getattr_env(STATISTICS)
    if vec_norms and not statistics_of(collector.policy):
        problems.append("this env has a VecNormV2, and its env had none.")
    for problem in problems:
        warnings.warn(f"the policy of {init_from} learned on another scale: {problem}", stacklevel=6)


def _has_attribute(collector: MultiSyncCollector, name: str) -> bool:
    try:
        collector.getattr_env(name)
    except AttributeError:
        return False
    return True


def pass_on_statistics(collector: MultiSyncCollector) -> None:
    """Give envs that have not yet stepped the `VecNormV2` statistics that the policy was trained with, if any."""
    statistics = statistics_of(collector.policy)
    if not statistics or collector.stats()["frames"]:
        return
    reading = collector.getattr_env(STATISTICS)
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


def check_fits_env(policy: Any, built_for: EnvSpecs, specs: EnvSpecs) -> None:
    """Raise `SpecMismatchError` if a policy that was built for other specs cannot act under these."""
    initialize_and_check(policy, specs)
    _check_same_scale(built_for.observation_spec, specs.observation_spec)
    if not isinstance(policy, BuiltInPolicy):
        _check_has_every_key(built_for.observation_spec, specs.observation_spec)
        _check_has_every_key(built_for.full_action_spec, specs.full_action_spec)
    else:
        _warn_of_other_bounds(built_for, specs)


def _check_fits_agent(old: EnvSpecs, new: EnvSpecs) -> None:
    """Raise `SpecMismatchError` if weights that fit both agents in shape would mean something else to the new one."""
    _check_same_scale(old.observation_spec, new.observation_spec)
    _check_has_every_key(old.observation_spec, new.observation_spec)
    _check_has_every_key(old.full_action_spec, new.full_action_spec)
    _warn_of_other_bounds(old, new)


def _warn_of_other_bounds(old: EnvSpecs, new: EnvSpecs) -> None:
    if old.full_action_spec != new.full_action_spec:
        warnings.warn(
            "the actions' bounds differ from those that the policy was built for, and it goes on aiming at those",
            stacklevel=7,  # The caller of `train`.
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
