"""Steps an env object that the user holds, as if it were a worker's in this process. `Rollout` does that."""

from __future__ import annotations

from typing import Any

import gymnasium as gym

from ...specs import EnvRecipe, EnvSource
from ...specs.live_envs import is_torchrl
from ..env_groups.shard import EnvShard, Seeding
from .shared_envs import SharedEnvs
from .worker_options import WorkerOptions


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
    all_envs = EnvShard((source,) * num_envs, num_envs, borrowed=True)
    return SharedEnvs(all_envs, WorkerOptions(num_workers=0), Seeding(seed))
