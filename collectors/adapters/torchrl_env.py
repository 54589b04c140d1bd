"""Adapters for TorchRL envs, batched or not. Their own keys stay the keys of the observation and the action.

This is the only file of `adapters/` that imports torch.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from ...common.keys import Values, nest
from ...common.nested_tensors import to_host
from ...common.torchrl_conventions import mark_for_reset, outermost_flag_keys
from ...specs.leaves import Array, Leaf
from ...specs.torch_specs import env_leaves
from ..batches.nesting import pick_leaf
from .interfaces import Info, Seeds, VectorAdapter
from .vmas_rng import VmasRng


class _Step(NamedTuple):
    """Each has a row for each member of the env. The observation stays on the env's device."""

    observation: Values
    reward: Array
    terminated: Array
    truncated: Array


class _EnvStepper:
    """Resets and steps one TorchRL env, and holds the TensorDict that goes from one step to the next."""

    def __init__(self, env: EnvBase) -> None:
        self.env = env
        self.num_members: int = env.batch_size.numel()
        self._batch_dims = len(env.batch_size)
        self._current: TensorDictBase = None
        self._vmas_rng = VmasRng(env)

    @cached_property
    def leaves(self) -> Mapping[str, Sequence[Leaf]]:
        """By role. Read this only after a reset, since some transforms settle their specs at the first."""
        return env_leaves(self.env)

    @torch.no_grad()
    def reset(self, seed: int | None, options: Mapping[str, Any] | None, mask: Array | None = None) -> Values:
        """Reset the members in the mask, by default all. Return the observations of all."""
        keywords = options or {}
        with self._vmas_rng:
            if seed is not None:
                self.env.set_seed(seed)
            if mask is None or mask.all():
                self._current = self.env.reset(**keywords)
            elif mask.any():
                members = torch.as_tensor(mask, device=self.env.device).reshape(self.env.batch_size)
                mark_for_reset(self.env, self._current, members)
                self._current = self.env.reset(self._current, **keywords)
        return self._observation(self._current)

    @torch.no_grad()
    def step(self, actions: Any, rows: slice | None = None) -> _Step:
        """`rows` picks this env's actions out of those of several envs."""
        env = self.env
        for leaf in self.leaves["action"]:
            value = pick_leaf(actions, leaf)
            if rows is not None and len(value) != self.num_members:
                value = value[rows]
            if leaf.kind != "text":
                value = _as_tensor(value, env.device).reshape((*env.batch_size, *leaf.shape))
            self._current[leaf.key] = value

        with self._vmas_rng:
            stepped = env.step(self._current)
        self._current = env.step_mdp(stepped)
        after = stepped["next"]

        reward = np.concatenate([self._as_rows(after[leaf.key]) for leaf in self.leaves["reward"]], 1)
        done = self._outermost_flag(after, "done")
        terminated = done & self._outermost_flag(after, "terminated")
        # An episode that is done for no stated reason counts as truncated.
        truncated = done & (self._outermost_flag(after, "truncated") | ~terminated)
        return _Step(self._observation(after), reward, terminated, truncated)

    def _outermost_flag(self, after: TensorDictBase, name: str) -> Any:
        flags = [self._as_rows(after[key]).any(1) for key in outermost_flag_keys(self.env, name)]
        return np.any(flags, 0)

    def _as_rows(self, value: torch.Tensor) -> Array:
        return value.numpy(force=True).reshape(self.num_members, -1)

    def _observation(self, data: TensorDictBase) -> Values:
        observation: Values = {}
        for leaf in self.leaves["observation"]:
            value = data[leaf.key]
            if leaf.kind != "text":
                observation[leaf.key] = value.reshape(self.num_members, *value.shape[self._batch_dims :])
            elif self._batch_dims:
                observation[leaf.key] = np.array(value, object).ravel()
            else:
                observation[leaf.key] = np.fromiter([value], object, 1)
        return observation


def _as_tensor(value: Any, device: torch.device | None) -> torch.Tensor:
    tensor = value if isinstance(value, torch.Tensor) else torch.as_tensor(value)
    return tensor if device is None else tensor.to(device)


def _join(observations: Sequence[Values]) -> Values:
    """One env's tensors stay where they are. Those of several are joined on the host."""
    if len(observations) == 1:
        return observations[0]
    parts = [to_host(observation) for observation in observations]
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def _infos_in(observation: Values) -> dict[str, Any]:
    """A TorchRL env has no info. The numbers that gymnasium would put there are among its observations."""
    infos = {}
    for key, value in observation.items():
        if len(key) == 1 and value.dtype != object and math.prod(value.shape[1:]) == 1:
            infos[key[0]] = to_host(value).reshape(-1)
    return infos


def _only_row(observation: Values) -> dict[str, Any]:
    return nest({key: value[0] for key, value in observation.items()})


class TorchRLAdapter:
    """The `EnvAdapter` of an unbatched env."""

    def __init__(self, env: EnvBase) -> None:
        self._stepper = _EnvStepper(env)

    def reset(self, **keywords: Any) -> tuple[dict[str, Any], Info]:
        observation = self._stepper.reset(keywords.get("seed"), keywords.get("options"))
        return _only_row(to_host(observation)), {}

    def step(self, action: Any) -> tuple[dict[str, Any], Array, bool, bool, Info]:
        step = self._stepper.step(action)
        observation = to_host(step.observation)
        info = {name: value.item() for name, value in _infos_in(observation).items()}
        return _only_row(observation), step.reward[0], bool(step.terminated[0]), bool(step.truncated[0]), info


class TorchRLVectorAdapter(VectorAdapter):
    """One or more envs of the same batch size, side by side."""

    def __init__(self, envs: Sequence[EnvBase]) -> None:
        self._steppers = [_EnvStepper(env) for env in envs]
        self._members_each = self._steppers[0].num_members
        super().__init__(envs[0], self._members_each * len(envs), AutoresetMode.DISABLED)
        starts = range(0, self.num_envs, self._members_each)
        self._rows = [slice(start, start + self._members_each) for start in starts]

    def reset(self, seeds: Seeds, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        keywords = dict(options or {})
        mask = keywords.pop("reset_mask", np.ones(self.num_envs, bool))
        observations = [
            stepper.reset(seeds[rows.start], keywords, mask[rows])
            for stepper, rows in zip(self._steppers, self._rows, strict=True)
        ]
        return nest(_join(observations)), {}

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, Info]:
        steps = [stepper.step(actions, rows) for stepper, rows in zip(self._steppers, self._rows, strict=True)]
        observation = _join([step.observation for step in steps])
        reward = np.concatenate([step.reward for step in steps])
        terminated = np.concatenate([step.terminated for step in steps])
        truncated = np.concatenate([step.truncated for step in steps])
        return nest(observation), reward, terminated, truncated, _infos_in(observation)

    def attribute_holder(self, index: int) -> Any:
        return self._steppers[index // self._members_each].env

    def close(self) -> None:
        for stepper in self._steppers:
            stepper.env.close()
