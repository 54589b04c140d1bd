"""Making a run's `run.json`, which has enough to build its envs and policy again, and to compare it with others."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ...collectors import MultiSyncCollector
from ...common.runs import RunDescription
from ...common.serializable import jsonable
from ...specs import EnvSource
from .policy_source import describe_factory
from .start import Start


class RunInputs(NamedTuple):
    """What a description needs that the collector cannot tell."""

    start: Start
    algorithm: Callable[..., Any]
    evaluation: dict[str, Any]
    config: Mapping[str, Any] | None


def describe_run(collector: MultiSyncCollector, inputs: RunInputs) -> RunDescription:
    policy_factory, policy_specs = inputs.start.policy_source
    description: RunDescription = {
        "envs": env_recipes(collector),
        # If these equal the collector's, they are the ones to store: another release's can build another network.
        "specs": policy_specs.to_dict(),
        "policy": policy_factory,
        "algorithm": describe_factory(inputs.algorithm),
        "init_from": inputs.start.init_from,
        "total_frames": collector.total_frames,
        "batch": [collector.num_envs, collector.frames_per_batch // collector.num_envs],
        "seed": collector.seed,
        "reset_options": jsonable(collector.reset_options, keep_arrays=True),
        "evaluation": inputs.evaluation,
        "config": inputs.config,
    }
    if policy_specs != collector.specs:
        description["specs"] = collector.specs.to_dict()
        description["policy_specs"] = policy_specs.to_dict()
    return description


def distinct_envs(collector: MultiSyncCollector) -> list[EnvSource]:
    """One source if all envs are alike, and otherwise each source that the collector was given."""
    sources = list({id(source): source for source in collector.sources}.values())
    if all(source == sources[0] for source in sources):
        return sources[:1]
    return sources


def env_recipes(collector: MultiSyncCollector) -> list[dict[str, Any]] | None:
    """The distinct envs as plain data, or None if a function builds any of them."""
    sources = distinct_envs(collector)
    if any(source.factory for source in sources):
        return None
    return [source.recipe.to_dict() for source in sources]
