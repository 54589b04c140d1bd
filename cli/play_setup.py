"""`PlaySetup`: the policy and the envs that `rollspec eval`, `collect` or `watch` is about to play episodes with."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypedDict

from ..collectors import BatchedSimulator
from ..specs import EnvRecipe, EnvSource

Env = EnvSource | EnvRecipe | str


class EpisodeOptions(TypedDict):
    """The arguments that `evaluate`, `record_replays` and `collect_dataset` share. They fix the episodes played."""

    seed: int
    greedy: bool
    max_steps: int | None
    env_attrs: dict[str, Any]
    reset_options: dict[str, Any] | None


class EnvOptions(TypedDict):
    """The arguments of `evaluate` that say what plays the episodes."""

    env: Env | list[Env] | BatchedSimulator
    num_envs: int | None
    num_workers: int | None


@dataclass(frozen=True)
class PlaySetup:
    """A policy, and the conditions under which it plays.

    Attributes:
        envs: One env, or the several distinct ones that a run trained on.
        frames: For how many frames the policy has been trained.
        env_attrs: What to set on each env.
        max_steps: Where an episode is cut off, unless `--max-steps` is given.
        is_batched: Whether the run's own evaluations played on one batched env.
    """

    envs: list[Env]
    policy: Any
    frames: int
    env_attrs: dict[str, Any]
    max_steps: int | None
    reset_options: dict[str, Any] | None
    is_batched: bool = False

    @property
    def env_or_envs(self) -> Env | list[Env]:
        """`evaluate` runs as many copies of a single env as it is asked to, but of a list only one of each."""
        return self.envs if len(self.envs) > 1 else self.envs[0]

    @contextlib.contextmanager
    def open_envs(self, num_envs: int | None, num_workers: int | None) -> Iterator[EnvOptions]:
        """Yield the arguments that tell `evaluate` what to play on. A batched env is built once, unless in workers."""
        if not self.is_batched or num_workers:
            yield EnvOptions(env=self.env_or_envs, num_envs=num_envs, num_workers=num_workers)
            return
        env = self.envs[0]
        with BatchedSimulator(env) if num_envs is None else BatchedSimulator(env, num_envs) as simulator:
            yield EnvOptions(env=simulator, num_envs=None, num_workers=None)

    def episode_options(self, args: argparse.Namespace) -> EpisodeOptions:
        """Join this setup with `--seed`, `--sample` and `--max-steps`."""
        return EpisodeOptions(
            seed=args.seed,
            greedy=not args.sample,
            max_steps=self.max_steps if args.max_steps is None else args.max_steps,
            env_attrs=self.env_attrs,
            reset_options=self.reset_options,
        )
