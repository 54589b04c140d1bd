"""Steps an env object that the user holds, as if it were a worker's in this process. `Rollout` does that."""

from __future__ import annotations

import weakref
from typing import Any

import gymnasium as gym

from ...specs import EnvRecipe, EnvSource
from ...specs.live_envs import is_torchrl, layers
from ..env_groups.shard import EnvShard, Seeding
from .ownership import Ownership
from .shared_envs import SharedEnvs
from .worker_options import WorkerOptions

# By the `id` of the env. An entry lasts only as long as some borrower does, and that keeps the env alive.
_ownerships: weakref.WeakValueDictionary[int, Ownership] = weakref.WeakValueDictionary()


def borrow_envs(envs: Any, seed: int) -> SharedEnvs:
    if isinstance(envs, gym.vector.VectorEnv):
        num_envs = envs.num_envs
        batched = True
    elif is_torchrl(envs):
        num_envs = envs.batch_size.numel()
        # Only the adapter for batched envs can leave observations on a device.
        on_device = envs.device is not None and envs.device.type != "cpu"
        batched = len(envs.batch_size) > 0 or on_device
    else:
        raise TypeError(
            f"a Rollout takes a vector env or a TorchRL env, not {envs!r}. For an id, a recipe or a function that "
            "builds an env, give it VectorEnv(env, num_envs)."
        )
    source = EnvSource(EnvRecipe(type(envs).__name__, batched=batched), lambda: envs)
    all_envs = EnvShard((source,) * num_envs, num_envs, borrowed=True, stays_on_device=True)
    return SharedEnvs(all_envs, WorkerOptions(num_workers=0), Seeding(seed), ownership=_ownership_of(envs))


def _ownership_of(envs: object) -> Ownership:
    """All who borrow the same env share one, even through other wrappers."""
    *_, core = layers(envs)
    return _ownerships.setdefault(id(core), Ownership())
