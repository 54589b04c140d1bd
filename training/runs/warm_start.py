"""The policy that a run starts with: its own again, another run's, or the one that the collector holds."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ...collectors import MultiSyncCollector, PolicyRunner
from ...common.internals import is_hooked
from ...common.origins import origin_of
from ...common.secrets import conceal
from ...common.transform_statistics import STATISTICS
from ...common.weights import weights_of
from ...policies.interface import BuiltInPolicy
from ...specs import EnvSpecs, SpecMismatchError
from .checkpoints import read_checkpoint
from .folder import Folder, locate
from .stored_policy import (
    build_policy,
    describe_factory,
    import_factory,
    policy_from,
    policy_specs,
    restore_policy,
)


class Origin(NamedTuple):
    """What `load_policy` builds the run's policy from."""

    factory: dict[str, Any] | None
    specs: EnvSpecs


def own_origin(collector: MultiSyncCollector) -> Origin:
    """A policy that came ready-built is described as it was made, unless it has been altered since."""
    if collector.policy_factory is not None:
        return Origin(describe_factory(collector.policy_factory), collector.specs)
    factory, specs = origin_of(collector.policy)
    origin = Origin(factory, EnvSpecs.from_dict(specs) if specs else collector.specs)
    if factory and _outline(build_policy(import_factory(factory), origin.specs)) == _outline(collector.policy):
        return origin
    warnings.warn(
        "this policy is not as a factory made it, so only load_policy(run, factory=...) can open the run's "
        "checkpoints. For `rollspec eval` and the like, give the collector an importable policy_factory.",
        stacklevel=3,
    )
    return Origin(None, origin.specs)


def _outline(policy: Any) -> Any:
    if not isinstance(policy, torch.nn.Module):
        return object()
    modules = [(name, type(module), is_hooked(module), _settings(module)) for name, module in policy.named_modules()]
    return modules, {name: (tensor.shape, tensor.dtype) for name, tensor in weights_of(policy).items()}


def _settings(module: torch.nn.Module) -> dict[str, Any]:
    public = {name: value for name, value in vars(module).items() if name[0] != "_" and name != "training"}
    return {name: value for name, value in public.items() if isinstance(value, bool | int | float | str)}


def resumed_origin(description: Mapping[str, Any], collector: MultiSyncCollector) -> Origin:
    """The policy is built as it was at first: equal specs from another release may give another network."""
    factory = collector.policy_factory
    stored, given = description["policy"], conceal(describe_factory(factory))
    if stored and given and stored != given:  # the earlier checkpoints would be loaded into another network
        raise ValueError(f"a resumed run keeps its policy, which is {stored}, not {given}")
    specs = policy_specs(description)
    same_env = EnvSpecs.from_dict(description["specs"]) == collector.specs
    if factory is not None and same_env and specs.to_dict() != collector.specs.to_dict():
        collector.set_policy(build_policy(factory, specs))
    elif factory is None and collector.policy is None and stored:
        collector.set_policy(build_policy(import_factory(stored), specs))
    return Origin(given or stored, specs)


def start_from(source: Folder, collector: MultiSyncCollector) -> tuple[Origin, Any]:
    """Give the collector another run's policy and statistics. Also return the state of that run's algorithm."""
    folder, path = locate(source, "best")
    description, state, factory = folder.description(), read_checkpoint(path), collector.policy_factory
    if factory is None and collector.policy is not None:
        origin = own_origin(collector)
        restore_policy(collector.policy, state)
    else:
        origin = Origin(describe_factory(factory) if factory else description["policy"], policy_specs(description))
        collector.set_policy(policy_from(description, state, factory))
    try:
        _check_fit(collector.policy, origin.specs, collector.specs)
    except SpecMismatchError as error:
        reason = str(error).removesuffix(" Build it from this env's specs.")
        raise SpecMismatchError(f"{source} does not fit {collector.sources[0].label}: {reason}") from None
    if (
        description["policy"]
        and origin.factory != description["policy"]
        and isinstance(collector.policy, torch.nn.Module)
    ):
        _check_options(collector.policy, description, source)
    pass_on_statistics(collector)
    return origin, state.get("algorithm")


def _check_options(policy: Any, description: Mapping[str, Any], source: Folder) -> None:
    """Weights that load into another network, as of another activation, would mean something else there."""
    try:
        stored = import_factory(description["policy"])
    except ValueError:  # its code has moved, and the caller has said where to
        return
    if _outline(build_policy(stored, policy_specs(description))) != _outline(policy):
        raise ValueError(
            f"the policy's options come from {source}: {description['policy']}. Give the collector no policy."
        )


def pass_on_statistics(collector: MultiSyncCollector) -> None:
    """Give new envs the `VecNormV2` statistics that the policy was trained with."""
    if (statistics := getattr(collector.policy, "env_statistics", None)) and not collector.stats()["frames"]:
        if len(collector.get_env_attr(STATISTICS, indices=[0])[0]) != len(statistics["normalizers"]):
            raise SpecMismatchError("the policy was trained under VecNormV2, and this env does not have the same")
        collector.set_env_attr(STATISTICS, statistics)
        collector.set_seed(collector.seed)  # so that the first observations are normalised by them too


def _check_fit(policy: Any, built_for: EnvSpecs, specs: EnvSpecs) -> None:
    """A built-in policy knows what it reads. Any other must find every key that it had, in the same shape."""
    PolicyRunner(policy, specs)
    for key, spec in built_for.observation_spec.items(True, True):
        live = specs.observation_spec.get(key, None)
        if live is not None and (live.dtype is torch.uint8) != (spec.dtype is torch.uint8):
            raise SpecMismatchError(f"{key} was {spec.dtype}, but here it is {live.dtype}, which is on another scale.")
    if isinstance(policy, BuiltInPolicy) and built_for.full_action_spec != specs.full_action_spec:
        warnings.warn(
            "the actions' bounds differ from the other run's, and the policy goes on aiming at those", stacklevel=4
        )
    for role in () if isinstance(policy, BuiltInPolicy) else ("observation_spec", "full_action_spec"):
        for key, spec in getattr(built_for, role).items(True, True):
            live = getattr(specs, role).get(key, None)
            if live is None or (live.shape, getattr(live, "n", None)) != (spec.shape, getattr(spec, "n", None)):
                raise SpecMismatchError(
                    f"{key} was {' '.join(str(spec).split())}, but here it is {' '.join(str(live).split())}"
                )
