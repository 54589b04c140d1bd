"""Leaves to and from TorchRL's specs. The only module of this package that imports torch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torchrl import data as specs
from torchrl.envs import EnvBase, InitTracker, RewardSum, StepCounter, TrajCounter

from ..common.keys import as_key
from .errors import BadDataError
from .leaves import Key, Leaf, binary_leaf, text_leaf

# The collector writes these itself.
_FLAGS = {("done",), ("terminated",), ("truncated",), ("is_init",)}
_COUNTERS = (
    "step_count",
    "episode_reward",
    "traj_count",
)  # for transforms inside a batched env, which are out of reach


class _KeepClass(type(specs.Bounded)):  # type: ignore[misc]
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return type.__call__(cls, *args, **kwargs)  # Bounded's metaclass would make it a BoundedContinuous


class HalfBounded(specs.BoundedContinuous, metaclass=_KeepClass):
    """A box with some infinite bounds, where `Bounded.rand` would give infinities and NaN."""

    def rand(self, shape: Iterable[int] | None = None) -> torch.Tensor:
        low, high = self.space.low, self.space.high
        noise = torch.randn((*(shape or ()), *self.shape), dtype=self.dtype, device=low.device)
        sample = torch.where(low.isfinite(), low + noise.abs(), noise)
        sample = torch.where(high.isfinite(), high - noise.abs(), sample)
        between = torch.lerp(low, high, torch.rand_like(noise))
        return torch.where(low.isfinite() & high.isfinite(), between, sample).clamp(low, high)


def to_composite(leaves: Iterable[Leaf], groups: Mapping[str, Sized]) -> specs.Composite:
    composite = specs.Composite()
    for leaf in leaves:
        if (name := leaf.key[0]) in groups and name not in composite.keys():  # noqa: SIM118
            composite[name] = specs.Composite(shape=[len(groups[name])])
        composite[leaf.key] = _to_spec(leaf, name in groups and len(leaf.shape) == 1)
    return composite


def _to_spec(leaf: Leaf, stacked: bool) -> specs.TensorSpec:
    if leaf.kind == "text":
        return specs.NonTensor(shape=(), example_data="")
    low, high = torch.tensor(leaf.low), torch.tensor(leaf.high)
    common = {"shape": torch.Size(leaf.shape), "dtype": low.dtype}
    if leaf.kind == "binary":
        return specs.Binary(leaf.shape[-1], **common) if leaf.shape else specs.Categorical(2, **common)
    if leaf.kind == "onehot":
        if len(leaf.segments) == 1:
            return specs.OneHot(leaf.segments[0], **common)
        return specs.MultiOneHot(list(leaf.segments), **common)
    if leaf.kind == "index":
        if (leaf.size == 1 and (leaf.shape == () or leaf.path == leaf.key)) or (
            stacked and len(set(leaf.choices)) == 1
        ):
            return specs.Categorical(leaf.choices[0], **common)
        return specs.MultiCategorical(high.long() + 1, remove_singleton=False, **common)
    finite = np.isfinite([leaf.low, leaf.high])
    if not finite.any():
        return specs.Unbounded(**common)
    return (specs.Bounded if finite.all() else HalfBounded)(low, high, **common)


def env_leaves(env: EnvBase) -> dict[str, tuple[Leaf, ...]]:
    """Of one member, if the env is batched."""
    roles = {
        "observation": [env.full_observation_spec_unbatched, env.full_done_spec_unbatched],
        "action": [env.full_action_spec_unbatched],
        "reward": [env.full_reward_spec_unbatched],
    }
    return {
        role: tuple(
            Leaf.from_dict(_to_leaf(path, spec).to_dict())
            for composite in composites
            for key, spec in composite.items(True, True)
            if (path := key if isinstance(key, tuple) else (key,)) not in _FLAGS
        )
        for role, composites in roles.items()
    }


def groups_of(env: EnvBase) -> dict[str, tuple[str, ...]]:
    """A group is a part of the action that has a dimension of its own."""
    parts = env.full_action_spec_unbatched.items()
    sizes = {name: part.shape[0] for name, part in parts if isinstance(part, specs.Composite) and part.shape}
    named = getattr(env, "group_map", None) if sizes else None
    named = named if isinstance(named, Mapping) else {}
    return {g: tuple(map(str, named.get(g) or [f"{g}_{n}" for n in range(size)])) for g, size in sizes.items()}


def counters_of(env: EnvBase, leaves: Mapping[str, Iterable[Leaf]]) -> tuple[Key, ...]:
    """The observations that only keep count of steps, rewards or episodes."""
    keys = list(env.done_keys)
    for part in env.modules():
        if isinstance(part, StepCounter):
            keys += part.step_count_keys
        elif isinstance(part, InitTracker):
            keys += part.init_keys
        elif isinstance(part, RewardSum | TrajCounter):
            keys += part.out_keys
    found = set(map(as_key, keys))
    return tuple(leaf.key for leaf in leaves["observation"] if leaf.key in found or leaf.key[-1] in _COUNTERS)


def _to_leaf(key: Key, spec: specs.TensorSpec) -> Leaf:
    if isinstance(spec, specs.NonTensor):
        return text_leaf(key, key)
    shape = tuple(spec.shape)
    if -1 in shape:
        raise BadDataError(f"{'.'.join(key)} has a dynamic shape. Add a transform that pads it.")
    zeros = spec.zero().cpu().numpy()
    dtype = zeros.dtype
    if isinstance(spec, specs.OneHot):
        segments = tuple(map(int, spec.nvec)) if isinstance(spec, specs.MultiOneHot) else (int(spec.n),)
        return Leaf(key, "onehot", shape, dtype, zeros, np.ones_like(zeros), dtype, segments=segments)
    if isinstance(spec, specs.Binary) or dtype.kind == "b":
        return binary_leaf(key, shape, dtype)
    if isinstance(spec, specs.Categorical):
        counts = spec.nvec.cpu().numpy() if isinstance(spec, specs.MultiCategorical) else spec.n
        return Leaf(key, "index", shape, dtype, zeros, np.broadcast_to(counts - 1, shape), dtype)
    if isinstance(spec, specs.Bounded):
        bounds = [spec.space.low.cpu().numpy(), spec.space.high.cpu().numpy()]
    elif isinstance(spec, specs.Unbounded):
        bounds = [-np.inf, np.inf] if dtype.kind == "f" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    else:
        raise BadDataError(f"{'.'.join(key)} is a {type(spec).__name__} spec. Add a transform that drops it.")
    low, high = (np.full(shape, bound, dtype) for bound in bounds)
    return Leaf(key, "box", shape, dtype, low, high, dtype)
