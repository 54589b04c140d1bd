"""Picks the adapter for an env. `specs/live_envs.py` tells which library an env is of, and refuses unknown kinds."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from ...specs import EnvSource
from ...specs.live_envs import check_kind, is_pettingzoo, is_torchrl, layers
from .gymnasium_vector import AsyncAdapter, AtariAdapter, EnvPoolAdapter, GymnasiumVectorAdapter, SyncAdapter
from .interfaces import EnvAdapter, VectorAdapter
from .pettingzoo_env import PettingZooAdapter

# These classes are named and not imported: an env can only be of one whose module is loaded already.
_OPTIONAL_VECTOR_ENVS = [
    ("envpool.python.envpool", "EnvPoolMixin", EnvPoolAdapter),
    ("ale_py.vector_env", "AtariVectorEnv", AtariAdapter),
    ("rollspec.collectors.vector_env", "VectorEnv", AsyncAdapter),
]


def adapt_env(env: Any) -> EnvAdapter:
    if is_torchrl(env):
        from .torchrl_env import TorchRLAdapter  # This imports torch.

        return TorchRLAdapter(env)
    if is_pettingzoo(env):
        return PettingZooAdapter(env)
    gymnasium_env: EnvAdapter = env
    return gymnasium_env


def is_batched_torchrl(env: Any) -> bool:
    return is_torchrl(env) and len(env.batch_size) > 0


def adapt_torchrl_envs(envs: Sequence[Any]) -> VectorAdapter:
    """Show several TorchRL envs of one batch size as one vector env."""
    from .torchrl_env import TorchRLVectorAdapter  # This imports torch.

    return TorchRLVectorAdapter(envs)


def adapt_vector_env(env: Any, kwargs: Mapping[str, Any]) -> VectorAdapter:
    """`kwargs` are those that the env was built with, as far as they are known. An adapter is its own."""
    if isinstance(env, VectorAdapter):
        return env
    if is_torchrl(env):
        return adapt_torchrl_envs([env])
    check_kind(env, batched=True)
    *_, core = layers(env)
    for module, name, adapter_class in _OPTIONAL_VECTOR_ENVS:
        if module in sys.modules and isinstance(core, getattr(sys.modules[module], name)):
            return adapter_class(env, kwargs)
    if isinstance(core, SyncVectorEnv):
        return SyncAdapter(env, kwargs)
    if isinstance(core, AsyncVectorEnv):
        return AsyncAdapter(env, kwargs)
    return GymnasiumVectorAdapter(env, kwargs)


def build_vector_env(source: EnvSource, seeds: Sequence[int]) -> VectorAdapter:
    """Build a batched recipe's env, with a member for each seed."""
    kwargs = source.recipe.kwargs
    adapter = adapt_vector_env(source.build(len(seeds), seeds[0]), kwargs)

    # An env that is seeded when it is built counts on from the first seed. If that is not what was asked for, it is
    # built again with the whole list, unless the user's function takes only a number.
    consecutive = list(seeds) == list(range(seeds[0], seeds[0] + len(seeds)))
    if adapter.seeded_when_built and source.factory is None and not consecutive:
        with contextlib.suppress(TypeError):
            rebuilt = adapt_vector_env(source.build(len(seeds), list(seeds)), kwargs)
            adapter.close()
            return rebuilt
    return adapter
