"""Evaluation: exactly so many episodes, each on a seed of its own, each played to its end."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torchrl.envs import ExplorationType

from ..specs import SpecRegistry
from ..specs.leaves import Array
from ..specs.registry import EnvLike
from .acting import Values, acting, as_actor, check_fit, in_eval_mode, initial_state, next_state, state_keys, zero_state
from .actions import RandomActions, action_writer
from .engine import Engine
from .groups.planned import CAPPED
from .layout import IS_INIT, Ended, Layout
from .rollout import join
from .seeds import Use, distinct_seeds, sequence
from .settings import Settings, arrange, whole_number
from .workers.pool import check_agreement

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
    settings = plan_episodes(env, episodes, seed, num_envs, num_workers, max_steps, registry)
    played, _ = play_episodes(settings, policy, greedy, env_attrs or {})
    if capped := sum(bool(episode.info.pop(CAPPED, False)) for episode in played):
        warnings.warn(f"{capped} of {len(played)} episodes were cut off at max_steps={max_steps}", stacklevel=2)
    returns, lengths = np.array([e.return_ for e in played]), np.array([e.length for e in played])
    return Evaluation(returns, lengths, list(settings.episode_seeds or ()), [episode.info for episode in played])


def plan_episodes(
    env: Any,
    episodes: int,
    seed: int,
    num_envs: int | None,
    num_workers: int | None,
    max_steps: int | None,
    registry: SpecRegistry | None,
) -> Settings:
    episodes, seed = whole_number("episodes", episodes, 1), whole_number("seed", seed, 0)
    if isinstance(env, str) or not isinstance(env, Sequence):
        num_envs = min(whole_number("num_envs", _ROWS if num_envs is None else num_envs, 1), episodes)
    sources, workers = arrange(env, registry or SpecRegistry(), num_envs, num_workers, workers_by_default=False)
    sources, limit = (
        sources[:episodes],
        None if max_steps is None else whole_number("max_steps", max_steps, 1),
    )
    return Settings(
        sources,
        min(workers, len(sources)),
        seed,
        episode_seeds=distinct_seeds(seed, episodes),
        max_steps=limit,
    )


def play_episodes(
    settings: Settings, policy: Any, greedy: bool, attrs: Mapping[str, Any]
) -> tuple[list[Ended], set[str]]:
    """Return the episodes in order, and the modules that the envs come from."""
    assert settings.episode_seeds is not None
    tensors = [*policy.parameters(), *policy.buffers()] if isinstance(policy, torch.nn.Module) else []
    engine = Engine(
        settings, device := tensors[0].device if tensors else torch.device("cpu"), [attrs] * settings.num_envs
    )
    try:
        descriptions = engine.describe()
        check_agreement(descriptions[0].specs, "env 0", descriptions, 0)
        check_fit(policy, descriptions[0].specs)
        engine.bind(Layout(descriptions[0].specs))
        with engine.context(), in_eval_mode(policy):
            played = _play(engine, policy, greedy, device, len(settings.episode_seeds))
    except BaseException:
        engine.close(hasty=True)
        raise
    engine.close()
    return [played[seed] for seed in settings.episode_seeds], {name for d in descriptions for name in d.modules}


def _play(engine: Engine, policy: Any, greedy: bool, device: torch.device, episodes: int) -> dict[int | None, Ended]:
    pool, feed, size = engine.pool, engine.feed, engine.settings.num_envs
    layout, played = pool.layout, dict[int | None, Ended]()
    writers = {leaf.key: action_writer(leaf, pool.arrays[leaf.key], 0) for leaf in layout.action}
    current = np.arange(size)  # each env's episode
    exploration = ExplorationType.DETERMINISTIC if greedy else ExplorationType.RANDOM
    actor = None if policy is None else as_actor(policy, exploration)
    with contextlib.nullcontext() if actor is None else acting(actor, layout, _ROWS) as act:
        draw = RandomActions(layout, sequence(pool.seed, Use.ACTIONS), slice(0, size), size)
        player = act and _FixedRows(act, initial_state(policy, size, device), current)
        while len(played) < episodes:
            outputs = player({key: feed.read(key) for key in layout.before}) if player else draw(pool.arrays)[0]
            if actor is not None and actor.plain:
                actor.module.check(outputs)
            for key, write in writers.items():
                if key not in outputs:
                    raise ValueError(f"the policy did not write {'.'.join(key)!r}, which the env needs")
                write(feed.fetch(outputs[key]))
            for episode in (ended := pool.step()[0]):
                played[episode.seed] = episode
                current[episode.env] += size
            if ended and player:
                player.seat(current)
    return played


class _FixedRows:
    """Calls the policy on `_ROWS` rows at a time, with episode k always in row `k % _ROWS`.

    A matrix product rounds differently for another number of rows, or in another row, and a chaotic env
    would turn that into another return.
    """

    def __init__(self, act: Callable[[Values], Values], state: Values, episodes: Array) -> None:
        self._act, self._state = act, state
        self.seat(episodes)

    def seat(self, episodes: Array) -> None:
        rows = episodes % _ROWS
        calls = np.array([np.count_nonzero(rows[:env] == row) for env, row in enumerate(rows)])
        self._envs = np.zeros((calls.max() + 1, _ROWS), np.int64)  # spare rows repeat the first env
        self._envs[calls, rows] = np.arange(len(episodes))
        self._seats = calls * _ROWS + rows

    def __call__(self, inputs: Values) -> Values:
        state = zero_state(self._state, inputs[IS_INIT])
        parts = [self._act({key: value[envs] for key, value in (inputs | state).items()}) for envs in self._envs]
        outputs = {key: join([part[key] for part in parts], "concatenate", 0)[self._seats] for key in parts[0]}
        self._state = next_state(state, state_keys(outputs), outputs)
        return outputs
