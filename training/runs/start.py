"""The three ways in which a run starts. `train` calls `choose_start`, which sees to it that the collector has a policy.

| the run | the collector has a factory | it has a ready-built policy | it has neither |
|---|---|---|---|
| is new | the factory's policy | that policy | `train` refuses |
| has `init_from` | the factory's, built for the other run's specs | that policy | the other run's |
| is resumed | the factory's, built for the run's stored specs | that policy | the run's own |

With `init_from`, the other run's weights are loaded here. A resumed run's are loaded later, by `Trainer`.
Only rank 0 reads the files.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ...collectors import MultiSyncCollector
from ...common.runs import RunDescription
from ...common.secrets import comparable
from ...specs import EnvSpecs
from ..ranks.ranks import Ranks
from .folder import Folder, RunFolder
from .policy_source import (
    PolicyFactory,
    PolicySource,
    build_policy,
    describe_factory,
    import_factory,
    source_of_collector,
    source_of_run,
)
from .warm_start import pass_on_statistics, read_other_run, warm_start


class Start(NamedTuple):
    """How this process starts its run."""

    policy_source: PolicySource
    init_from: str | None = None  # The run that this one began from, in this process or in an earlier one.
    is_warm_start: bool = False  # Whether this process has just taken that run's policy.
    inherited_state: Any = None  # If so, the `state_dict` of that run's algorithm.


def choose_start(
    collector: MultiSyncCollector, run: RunFolder, resume: bool, init_from: Folder | None, ranks: Ranks
) -> Start:
    """A resumed run that has written no checkpoint yet takes the weights of `init_from` again."""
    has_own_weights = resume and ranks.from_rank_0(lambda: bool(run.checkpoints.numbered()))
    if init_from is not None and not has_own_weights:
        return _start_from_other_run(collector, init_from, ranks)
    if resume:
        return _start_resumed(collector, ranks.from_rank_0(run.description), init_from)
    return _start_afresh(collector)


def _start_afresh(collector: MultiSyncCollector) -> Start:
    source = source_of_collector(collector)
    pass_on_statistics(collector)
    return Start(source)


def _start_from_other_run(collector: MultiSyncCollector, init_from: Folder, ranks: Ranks) -> Start:
    other_run = ranks.from_rank_0(lambda: read_other_run(init_from))
    source, algorithm_state = warm_start(collector, other_run, init_from)
    return Start(source, str(init_from), is_warm_start=True, inherited_state=algorithm_state)


def _start_resumed(collector: MultiSyncCollector, description: RunDescription, init_from: Folder | None) -> Start:
    source = source_of_run(description)
    if collector.policy_factory is not None:
        source = _resume_with_factory(collector, collector.policy_factory, description)
    elif collector.policy is None and source.factory is not None:
        collector.set_policy(build_policy(import_factory(source.factory), source.specs))
    return Start(source, str(init_from) if init_from else description.get("init_from"))


def _resume_with_factory(
    collector: MultiSyncCollector, factory: PolicyFactory, description: RunDescription
) -> PolicySource:
    """Check that the factory is the run's own, and have it build the network that the run began with."""
    stored = source_of_run(description)
    given = describe_factory(factory)
    if stored.factory and given and comparable(stored.factory) != comparable(given):
        # The run's earlier checkpoints would be loaded into another network.
        raise ValueError(f"a resumed run keeps its policy, which is {stored.factory}, not {comparable(given)}")

    # On another env the policy is left as it is, and loading the checkpoint reports the mismatch.
    is_same_env = EnvSpecs.from_dict(description["specs"]) == collector.specs
    if is_same_env and not _give_same_network(stored.specs, collector.specs):
        collector.set_policy(build_policy(factory, stored.specs))
    if given is None:
        return stored
    return PolicySource(given, stored.specs)


def _give_same_network(specs: EnvSpecs, other: EnvSpecs) -> bool:
    """Whether a factory is sure to build the same network from both.

    After fine-tuning, a policy's specs are another env's. And `==` is not enough: it ignores which keys are counters,
    which an earlier release did not store, and a built-in policy reads every key that is not one.
    """
    return specs.to_dict() == other.to_dict()
