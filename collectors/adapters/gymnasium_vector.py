"""Vector envs of other libraries, each behind one small adapter."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Wrapper
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers

from ...specs import EnvSource
from ...specs.errors import BadDataError
from ...specs.live_envs import check_kind, check_reset, is_torchrl, layers, unbatch
from ..batches.copying import snapshot

# Wrappers that remember nothing between steps, and so do not mind a reset of some envs.
_STATELESS = (
    wrappers.TransformAction,
    wrappers.TransformObservation,
    wrappers.TransformReward,
    wrappers.VectorizeTransformAction,
    wrappers.VectorizeTransformObservation,
    wrappers.VectorizeTransformReward,
)
Seeds = Sequence[int | None]


class VectorAdapter:
    """Any gymnasium vector env. One that is not known to take `reset_mask` may ignore it, and reset every env."""

    knows_reset_mask = False
    seeded_when_built = False
    resident: dict[Any, Any] | None = None  # observations that stay on a device, keyed as the batch is
    warning: str | None = None

    def __init__(self, env: Any, kwargs: Mapping[str, Any]) -> None:
        """`kwargs` are those that it was built with, as far as they are known."""
        *self.wrappers, self.core = layers(env)
        self.kwargs = {**(getattr(getattr(self.core, "spec", None), "kwargs", None) or {}), **kwargs}
        self.env, self.size = env, env.num_envs
        # The attribute comes first: some vector envs write theirs into metadata that the whole class shares.
        if (mode := getattr(self.core, "autoreset_mode", None) or env.metadata.get("autoreset_mode")) is None:
            raise BadDataError('this vector env does not say how it resets. Set its metadata["autoreset_mode"].')
        self.mode = AutoresetMode(mode)

    @property
    def resets_singly(self) -> bool:
        known = self.knows_reset_mask and all(isinstance(wrapper, _STATELESS) for wrapper in self.wrappers)
        return known or self.mode is AutoresetMode.DISABLED

    def reset(self, seeds: Seeds, options: dict[str, Any] | None = None) -> tuple[Any, Mapping[str, Any]]:
        keywords = {} if all(seed is None for seed in seeds) else {"seed": self.seed_argument(seeds)}
        return check_reset(self.env.reset(**keywords, **({} if options is None else {"options": options})))

    def seed_argument(self, seeds: Seeds) -> Any:
        return next(seed for seed in seeds if seed is not None)

    def reset_some(self, seeds: Mapping[int, int | None], options: dict[str, Any] | None) -> tuple[Any, Any, Any]:
        """Return the observations, the infos, and the row in those of each env that was reset."""
        mask = np.zeros(self.size, bool)
        mask[list(seeds)] = True
        result = self.reset([seeds.get(index) for index in range(self.size)], {**(options or {}), "reset_mask": mask})
        return *result, {index: index for index in seeds}

    def step(self, actions: Any) -> Any:
        return self.env.step(actions)

    def keep_on_device(self) -> None:
        """Leave the observations in `resident`, if they are on a device."""

    def holder(self, index: int) -> Any:
        """What holds a member's attributes: itself where it can be reached, or else the whole vector env."""
        return self.env

    def close(self) -> None:
        self.env.close()


class _Async(VectorAdapter):
    """Also rollspec's own vector env."""

    @property
    def knows_reset_mask(self) -> bool:  # type: ignore[override]
        # Without shared memory, gymnasium's workers forget that they were reset, and reset again at the next step.
        return bool(getattr(self.core, "shared_memory", True))

    def seed_argument(self, seeds: Seeds) -> Any:
        return list(seeds)


class _Sync(_Async):
    def step(self, actions: Any) -> Any:
        if self.mode is not AutoresetMode.SAME_STEP:
            return self.env.step(actions)
        members = self.core.envs
        self._keepers = getattr(self, "_keepers", None) or [_KeepsItsEnd(member) for member in members]
        self.core.envs = self._keepers
        try:
            return self.env.step(actions)
        finally:
            self.core.envs = members

    def holder(self, index: int) -> Any:
        return self.core.envs[index]


class _KeepsItsEnd(Wrapper[Any, Any, Any, Any]):
    """`SyncVectorEnv` resets before it copies, and some envs rewrite the final observation then."""

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        return (copy.deepcopy(result[0]), *result[1:4], snapshot(result[4])) if result[2] or result[3] else result


class _Atari(VectorAdapter):
    knows_reset_mask = True

    @property
    def warning(self) -> str | None:  # type: ignore[override]
        if "reward_clipping" in self.kwargs or not self.kwargs:
            return None
        return (
            "ale-py's vector env clips rewards by default, so returns are not the game's score. Set reward_clipping "
            "in its kwargs: false for the score, or true to keep this."
        )

    def seed_argument(self, seeds: Seeds) -> Any:
        return np.array([seed for seed in seeds if seed is not None])


class _EnvPool(VectorAdapter):
    seeded_when_built = True

    @property
    def resets_singly(self) -> bool:
        # A reset that is asked for begins a new game, not the next life.
        return not self.wrappers and not self.core.config.get("episodic_life")

    def reset(self, seeds: Seeds, options: dict[str, Any] | None = None) -> tuple[Any, Mapping[str, Any]]:
        return super().reset([], options)

    def reset_some(self, seeds: Mapping[int, int | None], options: dict[str, Any] | None) -> tuple[Any, Any, Any]:
        observation, info, _ = super().reset_some(seeds, options)
        return observation, info, {index: row for row, index in enumerate(info["env_id"].tolist())}


def adapt(env: Any, kwargs: Mapping[str, Any]) -> VectorAdapter:
    if is_torchrl(env):
        from .torchrl_env import TorchRLVectorAdapter

        return TorchRLVectorAdapter([env])
    check_kind(env, batched=True)
    core = [*layers(env)][-1]
    for module, name, kind in [
        ("envpool.python.envpool", "EnvPoolMixin", _EnvPool),
        ("ale_py.vector_env", "AtariVectorEnv", _Atari),
        ("rollspec.collectors.vector_env", "VectorEnv", _Async),
    ]:
        if module in sys.modules and isinstance(core, getattr(sys.modules[module], name)):
            return kind(env, kwargs)
    kind = _Sync if isinstance(core, SyncVectorEnv) else _Async if isinstance(core, AsyncVectorEnv) else VectorAdapter
    return kind(env, kwargs)


def build_vector(source: EnvSource, seeds: Sequence[int]) -> VectorAdapter:
    """Build a batched recipe's env, with a member for each seed."""
    adapter = adapt(source.build(len(seeds), seeds[0]), kwargs := source.recipe.kwargs)
    if adapter.seeded_when_built and source.factory is None and list(seeds) != list(range(seeds[0], seeds[-1] + 1)):
        with contextlib.suppress(TypeError):  # the user's function may take only a number
            first, adapter = adapter, adapt(source.build(len(seeds), list(seeds)), kwargs)
            first.close()
    return adapter


def final_of(info: Mapping[str, Any], index: int) -> tuple[Any, dict[str, Any]]:
    """Return the last observation and info of an episode that was reset in the same step."""
    if "final_obs" not in info or (observation := unbatch(info["final_obs"], index)) is None:
        raise BadDataError(
            'this vector env resets in the same step but gives no info["final_obs"], so the final '
            "observation is lost (build it with next-step or disabled autoreset)"
        )
    return observation, unbatch(info.get("final_info", {}), index)
