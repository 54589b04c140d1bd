"""Leaves to and from TorchRL's specs, for `EnvSpecs`. It is the only module of this package that imports torch."""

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
from .spec_leaves import SpecLeaves

# The collector writes these itself.
_COLLECTOR_FLAGS = {("done",), ("terminated",), ("truncated",), ("is_init",)}
# A transform inside a batched env cannot be asked for its keys, so its default key marks a counter too.
_COUNTER_NAMES = ("step_count", "episode_reward", "traj_count")

_BoundedMeta: Any = type(specs.Bounded)


class _KeepClass(_BoundedMeta):
    """Builds the class that was asked for. `Bounded`'s own metaclass would build a `BoundedContinuous` in its place."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return type.__call__(cls, *args, **kwargs)


class HalfBounded(specs.BoundedContinuous, metaclass=_KeepClass):
    """A box with some infinite bounds, where `Bounded.rand` would give infinities and NaN."""

    def rand(self, shape: Iterable[int] | None = None) -> torch.Tensor:
        """Sample uniformly between two finite bounds, from a half-normal beside one, and from a normal with none."""
        if shape is None:
            shape = ()
        low = self.space.low
        high = self.space.high
        noise = torch.randn((*shape, *self.shape), dtype=self.dtype, device=low.device)
        uniform = torch.lerp(low, high, torch.rand_like(noise))
        sample = torch.where(low.isfinite(), low + noise.abs(), noise)
        sample = torch.where(high.isfinite(), high - noise.abs(), sample)
        sample = torch.where(low.isfinite() & high.isfinite(), uniform, sample)
        return sample.clamp(low, high)


def to_composite(leaves: Iterable[Leaf], groups: Mapping[str, Sized]) -> specs.Composite:
    """Return TorchRL's spec of these leaves. Each group of agents is a composite with a dimension for its agents."""
    composite = specs.Composite()
    for leaf in leaves:
        outer_name = leaf.key[0]
        in_group = outer_name in groups
        if in_group and outer_name not in composite.keys():  # noqa: SIM118
            composite[outer_name] = specs.Composite(shape=[len(groups[outer_name])])
        composite[leaf.key] = _to_spec(leaf, in_group)
    return composite


def _to_spec(leaf: Leaf, in_group: bool) -> specs.TensorSpec:
    if leaf.kind == "text":
        return specs.NonTensor(shape=(), example_data="")
    low = torch.tensor(leaf.low)
    high = torch.tensor(leaf.high)
    shape = torch.Size(leaf.shape)
    dtype = low.dtype

    if leaf.kind == "binary":
        if not leaf.shape:  # TorchRL's `Binary` needs a dimension.
            return specs.Categorical(2, shape=shape, dtype=dtype)
        return specs.Binary(leaf.shape[-1], shape=shape, dtype=dtype)
    if leaf.kind == "onehot":
        if len(leaf.segments) == 1:
            return specs.OneHot(leaf.segments[0], shape=shape, dtype=dtype)
        return specs.MultiOneHot(list(leaf.segments), shape=shape, dtype=dtype)
    if leaf.kind == "index":
        if _is_one_choice(leaf, in_group):
            return specs.Categorical(leaf.choices[0], shape=shape, dtype=dtype)
        return specs.MultiCategorical(high.long() + 1, remove_singleton=False, shape=shape, dtype=dtype)

    is_finite = np.isfinite([leaf.low, leaf.high])
    if not is_finite.any():
        return specs.Unbounded(shape=shape, dtype=dtype)
    if is_finite.all():
        return specs.Bounded(low, high, shape=shape, dtype=dtype)
    return HalfBounded(low, high, shape=shape, dtype=dtype)


def _is_one_choice(leaf: Leaf, in_group: bool) -> bool:
    """Whether an index leaf is a `Categorical` to TorchRL, and not a `MultiCategorical`."""
    if leaf.shape == ():
        return True
    # TorchRL's own `Categorical` may have the shape (1,), while gymnasium's `MultiDiscrete([n])` is a list of one.
    is_keyed_as_env = leaf.path == leaf.key
    if leaf.size == 1 and is_keyed_as_env:
        return True
    one_for_each_agent = in_group and len(leaf.shape) == 1
    return one_for_each_agent and len(set(leaf.choices)) == 1


def read_leaves(env: EnvBase) -> SpecLeaves:
    """Describe a live TorchRL env. If it is batched, this describes one member."""
    leaves = env_leaves(env)
    return SpecLeaves(
        observation=leaves["observation"],
        action=leaves["action"],
        reward=leaves["reward"],
        counters=counters_of(env, leaves["observation"]),
        groups=_groups_of(env),
    )


def env_leaves(env: EnvBase) -> dict[str, tuple[Leaf, ...]]:
    """Return the leaves of the env's `observation`, `action` and `reward`. A group's own done flags are observed."""
    observed = _composite_leaves(env.full_observation_spec_unbatched)
    done_flags = _composite_leaves(env.full_done_spec_unbatched)
    return {
        "observation": observed + done_flags,
        "action": _composite_leaves(env.full_action_spec_unbatched),
        "reward": _composite_leaves(env.full_reward_spec_unbatched),
    }


def _composite_leaves(composite: specs.Composite) -> tuple[Leaf, ...]:
    leaves = []
    for torchrl_key, spec in composite.items(include_nested=True, leaves_only=True):
        key = as_key(torchrl_key)
        if key not in _COLLECTOR_FLAGS:
            leaf = _to_leaf(key, spec)
            # The round trip makes it the very leaf that the cache would give.
            leaves.append(Leaf.from_dict(leaf.to_dict()))
    return tuple(leaves)


def _to_leaf(key: Key, spec: specs.TensorSpec) -> Leaf:
    if isinstance(spec, specs.NonTensor):
        return text_leaf(key, path=key)
    name = ".".join(key)
    shape = tuple(spec.shape)
    if -1 in shape:
        raise BadDataError(f"{name} has a dynamic shape. Add a transform that pads it.")
    zeros = spec.zero().cpu().numpy()
    dtype = zeros.dtype

    if isinstance(spec, specs.OneHot):
        lengths = spec.nvec if isinstance(spec, specs.MultiOneHot) else [spec.n]
        segments = tuple(int(length) for length in lengths)
        return Leaf(key, "onehot", shape, dtype, zeros, np.ones_like(zeros), env_dtype=dtype, segments=segments)
    if isinstance(spec, specs.Binary) or dtype.kind == "b":
        return binary_leaf(key, shape, dtype)
    if isinstance(spec, specs.Categorical):
        counts = spec.nvec.cpu().numpy() if isinstance(spec, specs.MultiCategorical) else spec.n
        return Leaf(key, "index", shape, dtype, zeros, np.broadcast_to(counts - 1, shape), env_dtype=dtype)

    if isinstance(spec, specs.Bounded):
        low = spec.space.low.cpu().numpy()
        high = spec.space.high.cpu().numpy()
    elif not isinstance(spec, specs.Unbounded):
        raise BadDataError(f"{name} is a {type(spec).__name__} spec. Add a transform that drops it.")
    elif dtype.kind == "f":
        low = -np.inf
        high = np.inf
    else:
        low = np.iinfo(dtype).min
        high = np.iinfo(dtype).max
    return Leaf(key, "box", shape, dtype, np.full(shape, low, dtype), np.full(shape, high, dtype), env_dtype=dtype)


def _groups_of(env: EnvBase) -> dict[str, tuple[str, ...]]:
    """Name each group's agents. A group is a part of the action that has a dimension of its own."""
    groups = {}
    for name, part in env.full_action_spec_unbatched.items():
        if isinstance(part, specs.Composite) and part.shape:
            groups[name] = _agent_names(env, name, num_agents=part.shape[0])
    return groups


def _agent_names(env: EnvBase, group: str, num_agents: int) -> tuple[str, ...]:
    """Take the names from the env's `group_map`, or else number the agents."""
    group_map = getattr(env, "group_map", None)
    if isinstance(group_map, Mapping) and group_map.get(group):
        return tuple(str(agent) for agent in group_map[group])
    return tuple(f"{group}_{index}" for index in range(num_agents))


def counters_of(env: EnvBase, observation: Iterable[Leaf]) -> tuple[Key, ...]:
    """Return the observed keys that only keep count of steps, rewards or episodes."""
    torchrl_keys = list(env.done_keys)
    for module in env.modules():
        if isinstance(module, StepCounter):
            torchrl_keys += module.step_count_keys
        elif isinstance(module, InitTracker):
            torchrl_keys += module.init_keys
        elif isinstance(module, RewardSum | TrajCounter):
            torchrl_keys += module.out_keys
    keys = {as_key(key) for key in torchrl_keys}
    return tuple(leaf.key for leaf in observation if leaf.key in keys or leaf.key[-1] in _COUNTER_NAMES)
