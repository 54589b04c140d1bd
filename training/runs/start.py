"""The three ways in which a run starts: afresh, from another run's policy, or from where it stopped."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...collectors import MultiSyncCollector
from ...common.secrets import conceal
from ...specs import EnvSpecs
from .folder import Folder, RunFolder
from .policy_source import (
    PolicySource,
    build_policy,
    describe_factory,
    import_factory,
    source_of_collector,
    source_of_run,
)
from .warm_start import pass_on_statistics, warm_start


class Start(NamedTuple):
    """How this process starts its run."""

    policy_source: PolicySource
    init_from: str | None = None  # The run that this one began from, in this process or in an earlier one.
    is_warm_start: bool = False  # Whether this process has just taken that run's policy.
    inherited_state: Any = None  # If so, the `state_dict` of that run's algorithm.


def prepare_policy(collector: MultiSyncCollector, run: RunFolder, resume: bool, init_from: Folder | None) -> Start:
    """Make sure that the collector has the policy to train. A resumed run's weights are loaded later, by `Trainer`."""
    has_own_weights = resume and bool(run.checkpoints.numbered())
    if init_from is not None and not has_own_weights:
        source, algorithm_state = warm_start(collector, init_from)
        return Start(source, str(init_from), is_warm_start=True, inherited_state=algorithm_state)

    if resume:
        description = run.description()
        source = _rebuild_policy(collector, description)
        return Start(source, str(init_from) if init_from else description.get("init_from"))

    source = source_of_collector(collector)
    pass_on_statistics(collector)
    return Start(source)


def _rebuild_policy(collector: MultiSyncCollector, description: Mapping[str, Any]) -> PolicySource:
    """Give the collector the policy that its run began with, where it would otherwise have another or none."""
    stored = source_of_run(description)
    factory = collector.policy_factory
    if factory is None:
        if collector.policy is None and stored.factory is not None:
            collector.set_policy(build_policy(import_factory(stored.factory), stored.specs))
        return stored

    given = conceal(describe_factory(factory))
    if stored.factory and given and stored.factory != given:
        # The run's earlier checkpoints would be loaded into another network.
        raise ValueError(f"a resumed run keeps its policy, which is {stored.factory}, not {given}")
    # The policy must be built from the specs that it was first built from. After fine-tuning, those are another
    # env's. If another release stored them, they may give another network even though they compare as equal.
    is_same_env = EnvSpecs.from_dict(description["specs"]) == collector.specs
    if is_same_env and stored.specs.to_dict() != collector.specs.to_dict():
        collector.set_policy(build_policy(factory, stored.specs))
    if given is None:
        return stored
    return PolicySource(given, stored.specs)
