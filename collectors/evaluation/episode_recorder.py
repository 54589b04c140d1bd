"""Records an episode as JSON data, at the point where the env gets its actions."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...common.opponents import OPPONENT_ACTIONS
from ...common.serializable import jsonable
from ..adapters.interfaces import EnvAdapter
from ..env_groups.attributes import owner_of


class Recording(NamedTuple):
    """One episode.

    Attributes:
        digests: One for the reset, and then one for each step.
        opponent_actions: In a two-player game, what the opponent played.
        native_files: The game's own replay, if it has one: the contents of each file, by its suffix.
    """

    seed: int
    actions: list[Any]
    rewards: list[Any]
    digests: list[str]
    opponent_actions: Any = None
    native_files: Mapping[str, bytes] = {}


class EpisodeRecorder:
    """An `EnvAdapter` around another. Every reset must have a seed."""

    def __init__(self, adapter: EnvAdapter, env: Any) -> None:
        self._adapter = adapter
        self._env = env
        self._recording = Recording(0, [], [], [])

    def reset(self, **keywords: Any) -> Any:
        observation, info = self._adapter.reset(**keywords)
        self._recording = Recording(keywords["seed"], [], [], [digest(observation)])
        return observation, info

    def step(self, action: Any) -> Any:
        # This comes first, since the env may change the action.
        self._recording.actions.append(jsonable(action))
        observation, reward, terminated, truncated, info = self._adapter.step(action)
        self._recording.rewards.append(np.asarray(reward, float).tolist())
        self._recording.digests.append(digest(observation, terminated, truncated))
        return observation, reward, terminated, truncated, info

    def finish(self) -> Recording:
        native_replay = self._env_attribute("native_replay")
        return self._recording._replace(
            opponent_actions=jsonable(self._env_attribute(OPPONENT_ACTIONS)),
            native_files={} if native_replay is None else native_replay(),
        )

    def _env_attribute(self, name: str) -> Any:
        return getattr(owner_of(self._env, name), name, None)


def digest(observation: Any, terminated: Any = False, truncated: Any = False) -> str:
    """A short hash of what a step has shown. It is stored in episode replays, so it must never change."""
    data = _as_bytes([observation, bool(terminated), bool(truncated)])
    return hashlib.blake2b(data, digest_size=4).hexdigest()


def _as_bytes(value: Any) -> bytes:
    if isinstance(value, Mapping):
        return b"".join(_as_bytes(value[key]) for key in sorted(value, key=str))
    if isinstance(value, tuple | list):
        return b"".join(map(_as_bytes, value))
    if isinstance(value, str):
        return value.encode()
    return np.asarray(value).tobytes()
