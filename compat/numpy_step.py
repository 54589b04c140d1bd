"""A quicker step for a `TensorDictRollout` whose env is a bare gymnasium env under the usual counting transforms.

The env and the transforms then step in NumPy, and only resets go through TorchRL. The results are TorchRL's, bit for
bit. Only these exact classes are taken, since a subclass may do anything.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.envs import (
    Compose,
    DoubleToFloat,
    EnvBase,
    InitTracker,
    RewardSum,
    StepCounter,
    Transform,
    TransformedEnv,
)

from ..common.internals.tensordicts import unchecked_tensordict
from .gym_worker_env import GymWorkerEnv, is_bare_gym_env
from .parallel_env import ParallelEnv
from .worker_env import Array, Arrays

# As `EnvBase.step_and_maybe_reset`: it returns the step with its results under "next", and the next step's inputs.
StepFn: TypeAlias = Callable[[TensorDictBase], tuple[TensorDictBase, TensorDictBase]]
Tensors: TypeAlias = dict[str, torch.Tensor]
# What a transform does in a step. It is given the tensors from before the step, and changes the step's results.
TransformFn: TypeAlias = Callable[[Tensors, Arrays], None]


def select_step_fn(env: EnvBase) -> StepFn:
    """Return a step in NumPy if this env and all its transforms have one, and otherwise the env's own step."""
    own_step: StepFn = env.step_and_maybe_reset
    if env.device not in (None, torch.device("cpu")) or env.action_keys != ["action"]:
        return own_step

    transform_fns = []
    for transform in transforms_of(env):
        transform_fn = _numpy_form(transform)
        if transform_fn is None:
            return own_step
        transform_fns.append(transform_fn)

    base_env = env.base_env if type(env) is TransformedEnv else env
    if type(base_env) is ParallelEnv and base_env.is_gym:
        return _NumpyStep(env, base_env.step_arrays, transform_fns).step_and_maybe_reset
    if is_bare_gym_env(base_env):
        return _NumpyStep(env, GymWorkerEnv(base_env).step_arrays, transform_fns).step_and_maybe_reset
    return own_step


def transforms_of(env: EnvBase) -> list[Transform]:
    if type(env) is not TransformedEnv:
        return []
    if type(env.transform) is Compose:
        return list(env.transform)
    return [env.transform]


class _NumpyStep:
    """Steps `env` by calling `step_base_env` with the action, and then each transform's function."""

    def __init__(
        self, env: EnvBase, step_base_env: Callable[[Array], Arrays], transform_fns: Sequence[TransformFn]
    ) -> None:
        self._env = env
        self._step_base_env = step_base_env
        self._transform_fns = transform_fns
        self._batch_size = env.batch_size
        self._device = env.device
        self._dtypes = {name: spec.zero().numpy().dtype for name, spec in env.full_observation_spec.items()}

    def step_and_maybe_reset(self, data: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        before = dict(data.items())
        # A policy that has written its next state, or asks for a partial step, needs TorchRL's own step.
        if "next" in before or "_step" in before:
            step, next_inputs = self._env.step_and_maybe_reset(data)
            return step, next_inputs

        results = self._step_base_env(before["action"].numpy())
        for transform_fn in self._transform_fns:
            transform_fn(before, results)
        after = {}
        for name, array in results.items():
            dtype = self._dtypes.get(name, array.dtype)
            after[name] = torch.from_numpy(array.astype(dtype, copy=False))

        carried = before | after
        del carried["action"]
        del carried["reward"]
        step = unchecked_tensordict(before | {"next": after}, self._batch_size, device=self._device)
        next_inputs = unchecked_tensordict(carried, self._batch_size, device=self._device)
        if results["done"].any():
            next_inputs = self._env.maybe_reset(next_inputs)
        return step, next_inputs


def _numpy_form(transform: Transform) -> TransformFn | None:
    """Return the function that does this transform's step, or None if its class or its settings have none."""
    kind = type(transform)
    if kind is InitTracker:
        return functools.partial(_track_init, transform)
    if kind is StepCounter and transform.update_done and transform.truncated_key == "truncated":
        return functools.partial(_count_steps, transform)
    if kind is RewardSum and transform.in_keys == ["reward"] and transform.out_keys == ["episode_reward"]:
        return _sum_rewards
    if kind is DoubleToFloat and transform.in_keys == transform.out_keys and not transform.in_keys_inv:
        return _double_to_float
    return None


def _track_init(transform: InitTracker, before: Tensors, results: Arrays) -> None:
    results[transform.init_key] = np.zeros_like(results["done"])


def _count_steps(transform: StepCounter, before: Tensors, results: Arrays) -> None:
    count = before[transform.step_count_key].numpy() + 1
    results[transform.step_count_key] = count
    if transform.max_steps is not None:
        results["truncated"] = results["truncated"] | (count >= transform.max_steps)
        results["done"] = results["done"] | results["truncated"]


def _sum_rewards(before: Tensors, results: Arrays) -> None:
    results["episode_reward"] = before["episode_reward"].numpy() + results["reward"]


def _double_to_float(before: Tensors, results: Arrays) -> None:
    """There is nothing to do, since `_NumpyStep` gives each observation the dtype of its spec."""
