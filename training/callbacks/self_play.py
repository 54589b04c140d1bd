"""Self-play: keeping a two-player env's opponents up to date, and playing a checkpoint as one.

`envs/players.py` names `checkpoint_player` by its import path, as text.
"""

from __future__ import annotations

import functools
import os
import pkgutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import ActionWrapper, ObservationWrapper
from gymnasium.vector.utils import concatenate, create_empty_array
from gymnasium.wrappers import FrameStackObservation

from ...collectors import PolicyRunner
from ...common.arguments import whole_number
from ...common.opponents import OPPONENTS
from ...common.weights import weights_of
from ...specs import EnvSpecs
from ..runs.checkpoint_folder import padded_frames
from ..runs.checkpoints import write_checkpoint
from ..runs.folder import RunFolder, locate
from ..runs.stored_policy import load_policy
from .base import Progress, has_passed_multiple


class SelfPlay:
    """A callback for a `TwoPlayer` env: its opponents become the policy's recent checkpoints.

    They are written to `opponents/` in the run folder, and hold only the weights.

    Args:
        every: Frames between new opponents. Until the first, the env keeps those of its recipe.
        recent: How many of the latest to draw from, one for each game.
        others: Opponents that stay in the draw, such as `"random"`.
    """

    def __init__(self, every: int = 10_000, recent: int = 5, others: tuple[str, ...] = ()) -> None:
        self._every = whole_number("every", every, 1)
        self._num_recent = whole_number("recent", recent, 1)
        self._others = [others] if isinstance(others, str) else list(others)
        self._opponent_frames: list[int] = []  # The frame count of each checkpoint in the draw.

    def before_training(self, progress: Progress) -> None:
        """Check that the env takes opponents, and find the saved ones again if the run folder has moved."""
        current_opponents = progress.collector.get_env_attr(OPPONENTS)[0]  # This raises for any other kind of env.
        run = RunFolder(progress.folder)
        if not run.has_description():
            raise ValueError(
                f"self-play reads its opponents from {run.path}, which rank {progress.ranks.rank} cannot see"
            )
        _refuse_wrappers(run.description())
        opponents = self._opponents(progress)
        if self._opponent_frames and list(current_opponents) != opponents:  # The run folder has moved.
            progress.collector.set_env_attr(OPPONENTS, opponents)

    def after_update(self, progress: Progress, metrics: dict[str, Any]) -> None:
        """Each `every` frames, save the policy and add it to the opponents."""
        if not has_passed_multiple(progress, self._every):
            return
        progress.ranks.on_rank_0(lambda: _write_opponent(progress))
        self._opponent_frames = [*self._opponent_frames, progress.frames][-self._num_recent :]
        progress.collector.set_env_attr(OPPONENTS, self._opponents(progress))

    def _opponents(self, progress: Progress) -> list[str]:
        checkpoints = [str(_opponent_path(progress, frames)) for frames in self._opponent_frames]
        return self._others + checkpoints

    def state_dict(self) -> dict[str, Any]:
        """Return the frame counts of the current opponents."""
        return {"frames": self._opponent_frames}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from `state_dict()`."""
        self._opponent_frames = list(state["frames"])


def _write_opponent(progress: Progress) -> None:
    weights = {name: tensor.detach().cpu() for name, tensor in weights_of(progress.collector.policy).items()}
    write_checkpoint(_opponent_path(progress, progress.frames), {"frames": progress.frames, "policy": weights})


def _opponent_path(progress: Progress, frames: int) -> Path:
    """It is absolute, since an env's worker may have another working folder."""
    run = RunFolder(Path(progress.folder).resolve())
    return run.opponents_path / f"{padded_frames(frames)}.pt"


def _refuse_wrappers(description: Mapping[str, Any]) -> None:
    """Raise `ValueError` if the run's policy would see or do something else as an opponent than it did in training."""
    if description["envs"] is None:
        return
    for recipe in description["envs"]:
        for wrapper in recipe["wrappers"]:
            if _changes_observations_or_actions(wrapper["id"]):
                raise ValueError(
                    f"this policy plays through {wrapper['id']}, but an opponent gets the game's own observations and "
                    "actions. Wrap the PettingZoo game instead, in the function that `game` names."
                )


def _changes_observations_or_actions(wrapper_path: str) -> bool:
    wrapper = pkgutil.resolve_name(wrapper_path)
    changing_classes = (ObservationWrapper, ActionWrapper, FrameStackObservation)
    return isinstance(wrapper, type) and issubclass(wrapper, changing_classes)


class _Opponent(NamedTuple):
    policy: torch.nn.Module
    specs: EnvSpecs


@functools.lru_cache(maxsize=32)
def _load_opponent(path: str, modified_time: float) -> _Opponent:
    """The time is there for the cache, so that a file which has been written again is read again."""
    description = locate(path, "best").run.description()
    _refuse_wrappers(description)
    specs = EnvSpecs.from_dict(description["specs"])
    return _Opponent(load_policy(path).eval(), specs)


def checkpoint_player(path: str) -> Callable[[Any, Any, np.random.Generator], Any]:
    """Return an opponent for one game, which samples its moves from this checkpoint's policy."""
    policy, specs = _load_opponent(path, os.path.getmtime(path))
    runner = PolicyRunner(policy, specs, exploration_type="random")
    has_mask = specs.observation_spec.get("action_mask", None) is not None
    space = specs.observation_space
    assert space is not None  # A two-player game is a gymnasium env.

    def play(observation: Any, mask: Any, rng: np.random.Generator) -> Any:
        batch_of_one: Any = create_empty_array(space, 1)
        observations = concatenate(space, [observation], batch_of_one)
        with torch.random.fork_rng(devices=[]):
            # The seed comes from the env's generator, so that a game follows from its own seed and can be resumed.
            torch.default_generator.manual_seed(int(rng.integers(2**31)))
            actions = runner.act(observations, action_mask=[mask] if has_mask else None)
        return actions[0]

    return play
