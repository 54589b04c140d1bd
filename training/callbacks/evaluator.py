"""How a run's policy is evaluated: on which envs and seeds, and with which options.

The evaluation callback decides when. Episode replays are played under the same conditions.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ...collectors import BatchedSimulator, Evaluation, MultiSyncCollector, evaluate
from ...common.arguments import whole_number
from ...common.machine import can_fork
from ...common.opponents import OPPONENTS
from ...common.secrets import comparable
from ...common.seeds import SeedPurpose, derive_seed
from ...common.serializable import jsonable
from ...common.transform_statistics import without_statistics
from ...specs import EnvSource, SpecMismatchError, SpecRegistry
from ..runs.description import distinct_envs
from ..runs.sketches import sketch
from ..runs.warm_start import check_fits_env
from .training_episodes import TrainingEpisodes

# These number two sets of seeds. The final evaluation has its own, so that choosing the best cannot flatter it.
_CHECKPOINT_SEEDS = 0
_FINAL_SEEDS = 1

_LENGTH = "length"
TRAINING = "training"  # As the `env`, this judges by the latest episodes of training.


@dataclass
class EvalOptions:
    """`train`'s `evaluation`."""

    episodes: int = 10  # At each checkpoint. With 0, the last checkpoint is the best.
    final_episodes: int = 100  # Of the best checkpoint, for the summary.
    key: str | None = None  # "length" or a final-info key, to choose the best by in place of the return.
    greedy: bool = True
    num_envs: int = 16
    max_steps: int | None = 30_000
    env_attrs: Mapping[str, Any] | None = None  # These go over the attributes that are in force in training.
    env: Any = None  # Another env, or a list of them, or "training". By default, new copies of the collector's.

    def __post_init__(self) -> None:
        self.episodes = whole_number("episodes", self.episodes, 0)
        self.final_episodes = whole_number("final_episodes", self.final_episodes, 0)
        self.num_envs = whole_number("num_envs", self.num_envs, 1)
        if self.max_steps is not None:
            self.max_steps = whole_number("max_steps", self.max_steps, 1)
        if self.key == "return":
            self.key = None
        if self.uses_training_episodes and self.env_attrs:
            raise ValueError("env_attrs are for the envs of an evaluation, and with env=training there are none")

    @property
    def uses_training_episodes(self) -> bool:
        return isinstance(self.env, str) and self.env == TRAINING


class EnvEpisodes(NamedTuple):
    """A number of episodes to play on some envs, and the attributes to set on those first."""

    envs: EnvSource | list[EnvSource] | BatchedSimulator
    env_attrs: dict[str, Any]
    num_episodes: int


class Evaluator:
    """Plays episodes on new envs. Unless the options name others, those are built and set as the collector's are.

    A batched env is built once, and kept until `close`. Any other is built anew each time, in another process.
    """

    def __init__(self, collector: MultiSyncCollector, options: EvalOptions) -> None:
        self.options = options
        self._collector = collector
        self._own_env_attrs = dict(options.env_attrs) if options.env_attrs else {}
        self._other_envs = [] if options.uses_training_episodes else _resolve(options.env)

    @property
    def _sources(self) -> list[EnvSource]:
        return self._other_envs if self._other_envs else distinct_envs(self._collector)

    @property
    def reset_options(self) -> Mapping[str, Any] | None:
        """The collector's were meant for its own env."""
        return None if self._other_envs else self._collector.reset_options

    @functools.cached_property
    def _simulator(self) -> BatchedSimulator | None:
        """None unless the env is batched. It is built only when it first plays."""
        source, *others = self._sources
        if self.options.uses_training_episodes or others or source.recipe.isolated or not self._is_batched(source):
            return None
        seed = derive_seed(self._collector.seed, SeedPurpose.EVALUATION)
        return BatchedSimulator(source, self._simulator_size, seed=seed)

    @property
    def _simulator_size(self) -> int:
        return min(self.options.num_envs, max(self.options.episodes, self.options.final_episodes, 1))

    def _is_batched(self, source: EnvSource) -> bool:
        """Only an env that has been built shows whether it is a batched TorchRL env, unless its recipe says so."""
        if source.recipe.batched:
            return True
        if self._collector.specs.observation_space is not None:
            return False  # The policy was built for a gymnasium env.
        try:
            batch_size = self._collector.getattr_env("batch_size")
        except AttributeError:
            return False
        # Another env that suits a policy of TorchRL's keys is TorchRL's too, and a simulator takes one of any size.
        return isinstance(batch_size, torch.Size) and batch_size.numel() > 1

    def close(self) -> None:
        simulator = vars(self).get("_simulator")
        if simulator is not None:
            simulator.close()

    def new_training_episodes(self) -> TrainingEpisodes | None:
        options = self.options
        max_episodes = max(options.episodes, options.final_episodes)
        if not options.uses_training_episodes or not max_episodes:
            return None
        return TrainingEpisodes(self._collector.num_envs, max_episodes, options.key, list(self._collector.specs.groups))

    def stored_options(self) -> dict[str, Any]:
        """The options for `run.json`. It has `env` only if that was given, and `batched` only if that is true."""
        stored = {name: value for name, value in vars(self.options).items() if name != "env"}
        if self.options.uses_training_episodes:
            stored["env"] = TRAINING
        elif self._other_envs:
            stored["env"] = [_stored_env(source) for source in self._other_envs]
        if self._simulator is not None:
            stored["batched"] = True
        return stored

    def env_name(self) -> str | None:
        """What the summary calls the env, unless it is the usual one."""
        if self.options.uses_training_episodes:
            return TRAINING
        return ", ".join(source.label for source in self._other_envs) if self._other_envs else None

    def check(self, policy: Any) -> None:
        """Raise now what the evaluations would fail on, and not after all of the training."""
        if self.options.uses_training_episodes:
            return
        if not self._other_envs:
            self._check_env_attrs()
        # An evaluation at a checkpoint may fail with a warning. The final one may not, nor may any on a named env.
        if self.options.final_episodes or (self._other_envs and self.options.episodes):
            self._check_can_play(policy)
            self._check_fits_other_envs(policy)
            self.check_key(policy)

    def _check_env_attrs(self) -> None:
        for name in self._own_env_attrs:
            try:
                self._collector.get_env_attr(name)
            except AttributeError as error:
                raise ValueError(f"in the evaluation's env_attrs: {error}") from None

    def _check_can_play(self, policy: Any) -> None:
        """Take one step on each distinct env."""
        try:
            with warnings.catch_warnings(action="ignore"):
                if self.options.final_episodes:
                    policy = copy.deepcopy(policy)  # The final evaluation loads the best weights into a copy.
                self._play(policy, len(self._sources), _CHECKPOINT_SEEDS, self.options.greedy, max_steps=1)
        except Exception as error:
            kind = SpecMismatchError if isinstance(error, SpecMismatchError) else ValueError
            raise kind(
                f"the policy cannot be evaluated on {self._sources[0].label}. Name another env as eval.env, or judge "
                f"by the training's own episodes, with eval.env=training. The cause: {error}"
            ) from None

    def _check_fits_other_envs(self, policy: Any) -> None:
        """A policy may run on an env whose numbers mean something else."""
        for source in self._other_envs:
            specs = SpecRegistry().get(source) if self._simulator is None else self._simulator.specs
            try:
                check_fits_env(policy, self._collector.specs, specs)
            except SpecMismatchError as error:
                raise SpecMismatchError(f"the policy cannot be evaluated on {source.label}: {error}") from None

    def check_key(self, policy: Any) -> None:
        """Raise `ValueError` now for a key that the final evaluation would fail on, after all of the training.

        Only a finished episode shows what its final info holds, so this plays one on each distinct env.
        """
        key = self.options.key
        if key in (None, _LENGTH) or not self.options.final_episodes:
            return
        try:
            with warnings.catch_warnings(action="ignore"):
                # An untrained policy samples here, since its likeliest action may never end an episode.
                result = self._play(policy, len(self._sources), _CHECKPOINT_SEEDS, False, self.options.max_steps)
        except Exception:
            return  # This says nothing of the key. The first checkpoint's evaluation reports it.
        if self.options.max_steps in result.lengths.tolist():
            return  # An episode was cut off, and its true end might have had the key.
        try:
            result.summary(key)
        except ValueError as error:
            raise ValueError(f"the evaluation's key must be in the final info of every episode, but {error}") from None

    def plan(self, num_episodes: int) -> list[EnvEpisodes]:
        """Share the episodes among the distinct envs. There is one part, unless the envs' attributes differ."""
        sources = self._sources
        attrs_by_source = self._attrs_by_source()
        if self._simulator is not None:
            return [EnvEpisodes(self._simulator, attrs_by_source[0], num_episodes)]
        if len(sources) == 1:
            return [EnvEpisodes(sources[0], attrs_by_source[0], num_episodes)]
        if _are_all_alike(attrs_by_source):
            return [EnvEpisodes(sources, attrs_by_source[0], num_episodes)]

        parts = []
        for index, source in enumerate(sources[:num_episodes]):
            own_episodes = range(index, num_episodes, len(sources))
            parts.append(EnvEpisodes(source, attrs_by_source[index], len(own_episodes)))
        return parts

    def _attrs_by_source(self) -> list[dict[str, Any]]:
        """For each distinct env, return the attributes of its first copy in training, and over them our own."""
        if self._other_envs:
            return [self._own_env_attrs for _ in self._other_envs]
        source_ids = [id(source) for source in self._collector.sources]
        attrs_by_env = self._collector.env_attrs
        attrs_by_source = []
        for source in distinct_envs(self._collector):
            first_copy = source_ids.index(id(source))
            if first_copy >= len(attrs_by_env):  # Only other ranks have this env, so our first stands in for it.
                first_copy = 0
            attrs_by_source.append({**attrs_by_env[first_copy], **self._own_env_attrs})
        return attrs_by_source

    def checkpoint_metrics(self, policy: Any) -> dict[str, float]:
        """Evaluate on seeds that are the same at every checkpoint."""
        options = self.options
        return self.metrics_of(
            self._play(policy, options.episodes, _CHECKPOINT_SEEDS, options.greedy, options.max_steps)
        )

    def final_metrics(self, policy: Any) -> dict[str, float]:
        options = self.options
        result = self._play(policy, options.final_episodes, _FINAL_SEEDS, options.greedy, options.max_steps)
        return self.final_metrics_of(result)

    def final_metrics_of(self, result: Evaluation) -> dict[str, float]:
        return {"eval_episodes": len(result.returns), **self.metrics_of(result)}

    def score(self, metrics: Mapping[str, float]) -> float:
        """The one metric by which checkpoints are ranked."""
        return metrics[_metric_name(self.options.key, "mean")]

    def _play(self, policy: Any, num_episodes: int, seed_set: int, greedy: bool, max_steps: int | None) -> Evaluation:
        results = []
        for index, part in enumerate(self.plan(num_episodes)):
            result = evaluate(
                part.envs,
                policy,
                episodes=part.num_episodes,
                seed=derive_seed(self._collector.seed, SeedPurpose.EVALUATION, index, seed_set),
                num_envs=self.options.num_envs if isinstance(part.envs, EnvSource) else None,
                # In another process, these envs cannot disturb the ones that are training.
                num_workers=1 if can_fork() and self._simulator is None else 0,
                greedy=greedy,
                max_steps=max_steps,
                # The policy brings the statistics that it was trained under, which may be older than the collector's.
                env_attrs=without_statistics(part.env_attrs),
                reset_options=self.reset_options,
            )
            results.append(result)
        return _join(results)

    def metrics_of(self, result: Evaluation) -> dict[str, float]:
        group_keys = [f"return_{group}" for group in result.group_returns]
        metrics = {_metric_name(_LENGTH, "mean"): float(result.lengths.mean())}
        for key in [*_reported_keys(self.options), *group_keys]:
            summary = _summarize(result, key)
            for statistic in _reported_statistics(len(result.returns)):
                metrics[_metric_name(key, statistic)] = summary[statistic]
        return metrics

    def settings_text(self) -> str:
        """All that must be the same for two scores to be compared.

        Checkpoints store this text. Any change to its form would make every resumed run forget its best score.
        """
        compared_attrs = []
        for attrs in self._attrs_by_source():
            # Self-play changes the training envs' opponents all the time, so only the evaluation's own count.
            compared_attrs.append(without_statistics(attrs) | {OPPONENTS: self._own_env_attrs.get(OPPONENTS)})
        are_alike = len({_as_text(attrs) for attrs in compared_attrs}) == 1
        env_attrs = compared_attrs[0] if are_alike else compared_attrs

        recipes = None
        if not any(source.factory for source in self._sources):
            recipes = [source.recipe.to_dict() for source in self._sources]
            for recipe in recipes:
                recipe.pop("tuples", None)

        options = self.options
        settings: list[Any] = [options.episodes, options.key, options.greedy, options.max_steps, env_attrs, recipes]
        if self.reset_options:
            settings.append(self.reset_options)
        if options.env is not None:
            settings.append({"env": self.env_name()})
        if self._simulator is not None:
            settings.append({"members": self._simulator_size})
        return _as_text(settings)


def _resolve(env: Any) -> list[EnvSource]:
    if env is None:
        return []
    envs = env if isinstance(env, list | tuple) else [env]
    if not envs:
        raise ValueError("the evaluation's list of envs is empty")
    return [SpecRegistry().resolve(item) for item in envs]


def _stored_env(source: EnvSource) -> dict[str, Any]:
    """A recipe, or else what tells one function from another."""
    return source.recipe.to_dict() if source.factory is None else {"function": sketch(source.factory)}


def _as_text(value: Any) -> str:
    """Return JSON text that is the same in every process. It has no secrets, and of other objects only the type."""
    text = json.dumps(jsonable(value), default=lambda other: type(other).__name__)
    return json.dumps(comparable(json.loads(text)), sort_keys=True)


def _are_all_alike(attrs_by_source: Sequence[Mapping[str, Any]]) -> bool:
    """Compare the attributes as text, since `==` cannot compare arrays."""
    texts = {json.dumps(jsonable(without_statistics(attrs)), sort_keys=True, default=repr) for attrs in attrs_by_source}
    return len(texts) == 1


def _join(results: Sequence[Evaluation]) -> Evaluation:
    group_returns = {}
    for group in results[0].group_returns:
        group_returns[group] = np.concatenate([result.group_returns[group] for result in results])
    return Evaluation(
        returns=np.concatenate([result.returns for result in results]),
        lengths=np.concatenate([result.lengths for result in results]),
        seeds=[seed for result in results for seed in result.seeds],
        infos=[info for result in results for info in result.infos],
        group_returns=group_returns,
    )


def final_metric_names(options: EvalOptions) -> list[str]:
    """Name what `Evaluator.final_metrics` will add to a run's summary, apart from the metrics of groups of agents."""
    if options.final_episodes == 0:
        return []
    names = ["eval_episodes", _metric_name(_LENGTH, "mean")]
    for key in _reported_keys(options):
        names += [_metric_name(key, statistic) for statistic in _reported_statistics(options.final_episodes)]
    return list(dict.fromkeys(names))


def _reported_keys(options: EvalOptions) -> list[str | None]:
    """None stands for the return."""
    return [None] if options.key is None else [None, options.key]


def _reported_statistics(num_episodes: int) -> list[str]:
    return ["mean", "standard_error"] if num_episodes > 1 else ["mean"]


def _summarize(result: Evaluation, key: str | None) -> dict[str, float]:
    """Return the statistics of one key. "length" is the number of steps, unless the final infos have such an entry."""
    if key == _LENGTH and not any(_LENGTH in info for info in result.infos):
        return dataclasses.replace(result, returns=result.lengths).summary()
    return result.summary(key)


def _metric_name(key: str | None, statistic: str) -> str:
    if not key:
        key = "return"
    return f"eval_{key}_{statistic}"
