"""Recording an episode as JSON data, at the point where the env gets its actions."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...common.serializable import jsonable
from ...specs.live_envs import layers

RECORD = "rollspec.record"  # in the final info of a recorded episode


def _bytes(value: Any) -> bytes:
    if isinstance(value, Mapping):
        return b"".join(_bytes(value[key]) for key in sorted(value, key=str))
    if isinstance(value, tuple | list):
        return b"".join(map(_bytes, value))
    return value.encode() if isinstance(value, str) else np.asarray(value).tobytes()


def digest(observation: Any, terminated: Any = False, truncated: Any = False) -> str:
    return hashlib.blake2b(_bytes([observation, bool(terminated), bool(truncated)]), digest_size=4).hexdigest()


def member(env: Any, name: str) -> Any:
    return next((getattr(layer, name) for layer in layers(env) if name in dir(layer)), None)


class Recorder:
    """Stands in for a player. `digests` has one for the reset, and then one for each step."""

    def __init__(self, player: Any, env: Any) -> None:
        self._player, self._env = player, env

    def reset(self, seed: int, **options: Any) -> Any:
        result = self._player.reset(seed=seed, **options)
        self._record: dict[str, Any] = {
            "seed": seed,
            "actions": [],
            "rewards": [],
            "digests": [digest(result[0])],
        }
        return result

    def step(self, action: Any) -> Any:
        self._record["actions"].append(jsonable(action))  # first: the env may change it
        result = self._player.step(action)
        self._record["rewards"].append(np.asarray(result[1], float).tolist())
        self._record["digests"].append(digest(result[0], result[2], result[3]))
        return result

    def finish(self) -> dict[str, Any]:
        native = member(self._env, "native_replay")
        opponent = jsonable(member(self._env, "opponent_actions"))
        return self._record | {"opponent_actions": opponent, "native": native() if native else {}}
