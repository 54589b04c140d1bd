"""Self-play: keeping a two-player env's opponents up to date, and playing a checkpoint as one."""

from __future__ import annotations

import functools
import os
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import ActionWrapper, ObservationWrapper
from gymnasium.vector.utils import concatenate, create_empty_array
from gymnasium.wrappers import FrameStackObservation

from ...collectors import PolicyRunner
from ...common.arguments import whole_number
from ...common.weights import weights_of
from ...specs import EnvSpecs
from ..runs.checkpoints import write_checkpoint
from ..runs.folder import RunFolder, locate
from ..runs.stored_policy import load_policy


class SelfPlay:
    """A callback for a `TwoPlayer` env: its opponents become the policy's recent checkpoints.

    They are written to `opponents/` in the run folder, and hold only the weights.

    Args:
        every: Frames between new opponents. Until the first, the env keeps those of its recipe.
        recent: How many of the latest to draw from, one for each game.
        others: Opponents that stay in the draw, such as `"random"`.
    """

    def __init__(self, every: int = 10_000, recent: int = 5, others: tuple[str, ...] = ()) -> None:
        self._every, self._recent = whole_number("every", every, 1), whole_number("recent", recent, 1)
        self._others = [others] if isinstance(others, str) else list(others)
        self._frames: list[int] = []

    def before_training(self, progress: Any) -> None:
        in_force = progress.collector.get_env_attr("opponents")[0]  # raises for any other kind of env
        _refuse_wrappers(RunFolder(progress.folder).description())
        if self._frames and list(in_force) != self._opponents(progress):  # the run folder has moved
            progress.collector.set_env_attr("opponents", self._opponents(progress))

    def after_update(self, progress: Any, metrics: dict[str, Any]) -> None:
        if progress.frames % self._every < progress.collector.frames_per_batch:
            weights = {name: tensor.detach().cpu() for name, tensor in weights_of(progress.collector.policy).items()}
            write_checkpoint(self._path(progress, progress.frames), {"frames": progress.frames, "policy": weights})
            self._frames = [*self._frames, progress.frames][-self._recent :]
            progress.collector.set_env_attr("opponents", self._opponents(progress))

    def _path(self, progress: Any, frames: int) -> Path:
        return Path(progress.folder).resolve() / "opponents" / f"{frames:012d}.pt"

    def _opponents(self, progress: Any) -> list[str]:
        return [*self._others, *(str(self._path(progress, frames)) for frames in self._frames)]

    def state_dict(self) -> dict[str, Any]:
        return {"frames": self._frames}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._frames = list(state["frames"])


def _refuse_wrappers(description: dict[str, Any]) -> None:
    for name in (wrapper["id"] for recipe in description["envs"] or () for wrapper in recipe["wrappers"]):
        kind = pkgutil.resolve_name(name)
        if isinstance(kind, type) and issubclass(kind, ObservationWrapper | ActionWrapper | FrameStackObservation):
            raise ValueError(
                f"this policy plays through {name}, but an opponent gets the game's own observations and actions. "
                "Wrap the PettingZoo game instead, in the function that `game` names."
            )


@functools.lru_cache(maxsize=32)
def _loaded(path: str, modified: float) -> tuple[Any, EnvSpecs]:
    description = locate(path, "best")[0].description()
    _refuse_wrappers(description)
    specs = EnvSpecs.from_dict(description["specs"])
    return load_policy(path).eval(), specs


def checkpoint_player(path: str) -> Callable[[Any, Any, np.random.Generator], Any]:
    """A scripted opponent, for one game, that samples from a checkpoint's policy. `TwoPlayer` calls this."""
    policy, specs = _loaded(path, os.path.getmtime(path))
    runner, space = PolicyRunner(policy, specs, exploration_type="random"), specs.observation_space
    assert space is not None
    masked = "action_mask" in specs.observation_spec.keys()  # noqa: SIM118

    def play(observation: Any, mask: Any, rng: np.random.Generator) -> Any:
        empty: Any = create_empty_array(space, 1)
        observations = concatenate(space, [observation], empty)
        # From the env's generator, so that a game follows from its seed and can be resumed.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(rng.integers(2**31)))
            return runner.act(observations, action_mask=[mask] if masked else None)[0]

    return play
