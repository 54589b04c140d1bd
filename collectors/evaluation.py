"""Evaluation: exactly so many episodes, each on a seed of its own, each played to its end."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..specs import SpecRegistry
from ..specs.leaves import Array
from ..specs.registry import EnvLike
from .acting import Values, acting, as_actor, in_eval_mode, initial_state
from .actions import RandomActions, action_writer
from .engine import Engine
from .groups.planned import CAPPED
from .layout import IS_INIT, Ended, Layout
from .rollout import zero_state
from .seeds import Use, distinct_seeds, sequence
from .settings import Settings, arrange, whole_number
from .workers.pool import check_agreement

# The policy always sees this many rows at once. A matrix product rounds differently for another
# number of rows, and a chaotic env would turn that into another return.
_ROWS = 16


@dataclass(frozen=True)
class Evaluation:
    """Each episode's return, length, seed and final info, in episode order."""

    returns: Array
    lengths: Array
    seeds: list[int]
    infos: list[dict[str, Any]]

    def summary(
        self,
        key: str | None = None,
        *,
        percentiles: Sequence[float] = (5, 25, 50, 75, 95),
        thresholds: Sequence[float] = (),
    ) -> dict[str, float]:
        """Statistics of the return (summed, if a vector), or of a final-info key such as `"game.score"`.

        Raises:
            ValueError: Some episode's final info has no number under the key.
        """
        if key is None:
            values = self.returns.reshape(len(self.returns), -1).sum(1)
        else:
            values = np.array([_number(info, key) for info in self.infos])
        error = values.std(ddof=1) / np.sqrt(len(values)) if len(values) > 1 else np.nan
        statistics = {
            "mean": values.mean(),
            "standard_error": error,
            "min": values.min(),
            "max": values.max(),
        }
        statistics |= {f"p{percent:g}": np.percentile(values, percent) for percent in percentiles}
        statistics |= {f"share_above_{threshold:g}": (values > threshold).mean() for threshold in thresholds}
        return {"episodes": len(values)} | {name: float(value) for name, value in statistics.items()}


def info_value(info: dict[str, Any], key: str) -> Any:
    """The value under a key such as `"game.score"`, as a Python scalar if it is one; None if it is absent."""
    value: Any = info
    for part in [key] if key in info else key.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return value.item() if getattr(value, "size", None) == 1 else value


def _number(info: dict[str, Any], key: str) -> float:
    if not isinstance(value := info_value(info, key), int | float):
        raise ValueError(f"a final info has no number under {key!r}; its keys are {list(info)}")
    return float(value)


def evaluate(
    env: EnvLike | Sequence[EnvLike],
    policy: Any,
    *,
    episodes: int = 100,
    seed: int = 0,
    num_envs: int | None = None,
    num_workers: int | None = None,
    greedy: bool = True,
    max_steps: int | None = None,
    env_attrs: dict[str, Any] | None = None,
    registry: SpecRegistry | None = None,
) -> Evaluation:
    """Play episodes on distinct seeds. The caller's random streams and the policy stay as they were.

    Neither the seeds nor, with a greedy policy, the results depend on `num_envs` or `num_workers`.

    Args:
        env: As for a collector. With a list, episode `i` is played on env `i % len(env)`.
        policy: Runs in this process, on its own device. None plays random legal actions.
        episodes: How many. A longer evaluation starts with a shorter one's seeds.
        seed: Fixes the episodes' seeds, which are not those that a collector derives from it.
        num_envs: How many play at once. By default 16, or a list's length.
        num_workers: Processes for the envs. By default none, unless the recipe is isolated.
        greedy: Take the likeliest action, not a sample.
        max_steps: Cut episodes off here, with a warning. For envs that have no time limit.
        env_attrs: Set on each env before its first episode.
        registry: Where names are looked up.

    Raises:
        EnvError: An env raised, died, hung or returned bad data.
    """
    episodes, seed = whole_number("episodes", episodes, 1), whole_number("seed", seed, 0)
    registry = registry or SpecRegistry()
    listed = isinstance(env, Sequence) and not isinstance(env, str)
    if not listed:
        num_envs = min(whole_number("num_envs", _ROWS if num_envs is None else num_envs, 1), episodes)
    sources, workers = arrange(env, registry, num_envs, num_workers, workers_by_default=False)
    sources, seeds = sources[:episodes], distinct_seeds(seed, episodes)
    limit = None if max_steps is None else whole_number("max_steps", max_steps, 1)
    settings = Settings(sources, min(workers, len(sources)), seed, episode_seeds=seeds, max_steps=limit)
    tensors = [*policy.parameters(), *policy.buffers()] if isinstance(policy, torch.nn.Module) else []
    engine = Engine(settings, device := tensors[0].device if tensors else torch.device("cpu"), env_attrs)
    try:
        descriptions = engine.describe()
        check_agreement(descriptions[0].specs, "env 0", descriptions, 0)
        engine.bind(Layout(descriptions[0].specs))
        with engine.context(), in_eval_mode(policy):
            played = _play(engine, policy, greedy, device, episodes)
    except BaseException:
        engine.close(hasty=True)
        raise
    engine.close()
    ordered = [played[seed] for seed in seeds]
    if capped := sum(bool(episode.info.pop(CAPPED, False)) for episode in ordered):
        warnings.warn(f"{capped} of {episodes} episodes were cut off at max_steps={limit}", stacklevel=2)
    returns, lengths = np.array([e.return_ for e in ordered]), np.array([e.length for e in ordered])
    return Evaluation(returns, lengths, list(seeds), [episode.info for episode in ordered])


def _play(
    engine: Engine, policy: Any, greedy: bool, device: torch.device, episodes: int
) -> dict[int | None, Ended]:
    pool, feed, size = engine.pool, engine.feed, engine.settings.num_envs
    layout, played = pool.layout, dict[int | None, Ended]()
    writers = {leaf.key: action_writer(leaf, pool.arrays[leaf.key], 0) for leaf in layout.action}

    def run(decide: Callable[[], Values]) -> dict[int | None, Ended]:
        while len(played) < episodes:
            actions = decide()
            for key, write in writers.items():
                if key not in actions:
                    raise ValueError(f"the policy did not write {'.'.join(key)!r}, which the env needs")
                write(feed.fetch(actions[key]))
            played.update((episode.seed, episode) for episode in pool.step()[0])
        return played

    if policy is None:
        draw = RandomActions(layout, sequence(pool.seed, Use.ACTIONS), slice(0, size), size)
        return run(lambda: draw(pool.arrays)[0])
    from torchrl.envs import ExplorationType

    actor = as_actor(policy, ExplorationType.DETERMINISTIC if greedy else ExplorationType.RANDOM)
    chunks = [np.arange(start, start + _ROWS).clip(max=size - 1) for start in range(0, size, _ROWS)]
    states = [initial_state(policy, _ROWS, device) for _ in chunks]
    with acting(actor, layout, _ROWS) as act:

        def decide() -> Values:
            arrays, parts = {key: feed.read(key) for key in layout.before}, []
            for number, rows in enumerate(chunks):
                inputs = {key: value[rows] for key, value in arrays.items()}
                parts.append(outputs := act(inputs | zero_state(states[number], inputs[IS_INIT])))
                if actor.plain:
                    actor.module.finish(outputs)
                states[number] = {key: outputs.get(key, value) for key, value in states[number].items()}
                states[number] |= {key[1:]: value for key, value in outputs.items() if key[0] == "next"}
            return {
                k: np.concatenate([feed.fetch(p[k]) for p in parts])[:size] for k in writers if k in parts[0]
            }

        return run(decide)
