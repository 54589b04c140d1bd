"""Making a run's `run.json`, which has enough to build its envs and policy again, and to compare it with others."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torchrl.envs import ExplorationType

from ...collectors import MultiSyncCollector, Rollout
from ...common.callables import unimportable_callables
from ...common.runs import RunDescription
from ...common.serializable import to_typed_json
from ...specs import EnvSource
from .policy_source import describe_factory
from .sketches import is_users_function, sketch
from .start import Start


class RunInputs(NamedTuple):
    """What a description needs that the collector cannot tell."""

    start: Start
    algorithm: Callable[..., Any]
    evaluation: dict[str, Any]
    config: Mapping[str, Any] | None
    sketches: dict[str, Any]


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
        "reset_options": to_typed_json(collector.reset_options, "reset_options"),
        "evaluation": to_typed_json(inputs.evaluation, "evaluation"),
        "config": inputs.config,
        "sketches": inputs.sketches,
    }
    if policy_specs != collector.specs:
        description["specs"] = collector.specs.to_dict()
        description["policy_specs"] = policy_specs.to_dict()
    return description


def sketch_collector(collector: MultiSyncCollector, start: Start) -> dict[str, Any]:
    """What the collector's recipes and factory do not say, under a config's names."""
    sections: dict[str, Any] = {
        "collector": {"init_random_frames": collector.init_random_frames, "overlap": collector.overlap}
    }
    if collector.exploration_type != ExplorationType.RANDOM:
        sections["collector"]["exploration_type"] = collector.exploration_type
    if collector.rollout_factory is not Rollout:
        sections["collector"]["rollout"] = collector.rollout_factory

    if collector.policy_factory is not None and _needs_sketch(collector.policy_factory):
        sections["policy"] = collector.policy_factory
    elif start.policy_source.factory is None:
        sections["policy"] = collector.policy
    if env_recipes(collector) is None:
        builders = [source.factory if source.factory else source.recipe.to_dict() for source in collector.sources]
        sections["env"] = _one_if_alike(builders)
    if any(collector.env_attrs):
        sections["env_attrs"] = _one_if_alike(collector.env_attrs)
    return {name: sketch(section) for name, section in sections.items()}


def _one_if_alike(values: Sequence[Any]) -> Any:
    sketches = [sketch(value) for value in values]
    return sketches[0] if all(other == sketches[0] for other in sketches) else sketches


def sketch_algorithm(factory: Callable[..., Any], learner: object, settings: Mapping[str, float]) -> dict[str, Any]:
    """Empty if the factory's description says it all. A lambda goes by the class that it has built."""
    if not _needs_sketch(factory):
        return {}
    return {**sketch(settings), **sketch(factory), **sketch(type(learner))}


def _needs_sketch(factory: Callable[..., Any]) -> bool:
    if describe_factory(factory) is None or unimportable_callables(factory):
        return True
    return is_users_function(getattr(factory, "func", factory))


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
