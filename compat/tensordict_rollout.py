"""The loop that steps one TorchRL env with a policy. Each collector runs one, in its own process or in every worker.

It works on the env's own TensorDicts, unlike rollspec's `Rollout`, so that every transform sees what it expects.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase, is_leaf_nontensor
from torchrl.envs import EnvBase, Transform, set_exploration_type

from ..collectors import EnvError
from ..common.keys import Key, as_key
from ..common.torchrl_conventions import mark_for_reset, outermost_flag_keys
from .env_setup import load_env_state, truncated_keys, with_policy_transforms
from .numpy_step import StepFn, select_step_fn, transforms_of
from .policy_caller import PolicyCaller
from .rollout_options import BatchRequest, RolloutOptions, to_device
from .torchrl_arguments import UserPolicy
from .trajectory_tracking import TRAJ_IDS, TrajectoryIds


class TensorDictRollout:
    """Resets an env, and then makes batches from it. Each batch goes on from where the last one ended.

    Args:
        env: As `build_collector_env` returns it. The attribute `env` may have more transforms, for the policy's state.
        policy: It is called once here.
        options: The collector's.
        worker_index, num_workers: They keep the workers' trajectory ids apart, and name the env in errors.
        tick: In a worker, it is called before each step, and starts the timeout again.
    """

    @torch.no_grad()
    def __init__(
        self,
        env: EnvBase,
        policy: UserPolicy,
        options: RolloutOptions,
        worker_index: int = 0,
        num_workers: int = 1,
        tick: Callable[[], None] | None = None,
    ) -> None:
        if options.auto_register_policy_transforms:
            env = with_policy_transforms(env, policy)
        self.env = env
        self._options = options
        self._worker_index = worker_index
        self._tick = tick

        self._step_fn: StepFn = env.step_and_maybe_reset
        self._step_fn_transforms: list[Transform] | None = None  # Those that `_step_fn` was selected for.

        self._data = env.reset()  # What the policy is given at the next step.
        self._trajectory_ids = TrajectoryIds(env.batch_size, worker_index, num_workers)
        self._trajectory_ids.begin_all()
        self._policy = PolicyCaller(policy, env, self._data, options)

    @torch.no_grad()
    def set_policy(self, policy: UserPolicy) -> None:
        self._policy = PolicyCaller(policy, self.env, self._data, self._options)

    @torch.no_grad()
    def reset(self, index: Any = None, **kwargs: Any) -> None:
        """Reset the whole env, or only the part of a batched env that `index` selects."""
        if index is None:
            self._data = self.env.reset(**kwargs)
            self._trajectory_ids.begin_all()
            return
        mask = torch.zeros(self.env.batch_size, dtype=torch.bool)
        mask[index] = True
        mark_for_reset(self.env, self._data, mask)
        self._data = self.env.reset(self._data, select_reset_only=True, **kwargs)
        self._trajectory_ids.begin(mask)

    @torch.no_grad()
    def collect(self, request: BatchRequest) -> TensorDictBase:
        """Return a batch of at least `num_frames`, which has the env's batch dimensions and then time."""
        if request.reset_first:
            self.reset()
        self._update_step_fn()
        num_steps = math.ceil(request.num_frames / self.env.batch_size.numel())
        act = self._policy.act_randomly if request.random_actions else self._policy.act
        done_keys = [("next", *key) for key in outermost_flag_keys(self.env, "done")]

        steps = []
        trajectory_ids = []
        with set_exploration_type(request.exploration_type):
            for _ in range(num_steps):
                if self._tick is not None:
                    self._tick()
                step = self._step_env(act(self._data))
                steps.append(step)
                trajectory_ids.append(self._trajectory_ids.current)
                self._begin_trajectories_where_done(step, done_keys)
        return self._to_batch(steps, trajectory_ids)

    def zero_batch(self, num_steps: int) -> TensorDictBase:
        """Return zeros with a batch's keys and shapes, and take no step."""
        step = self._policy.with_zero_outputs(self.env.fake_tensordict()).zero_()
        return self._to_batch([step] * num_steps, [torch.zeros_like(self._trajectory_ids.current)] * num_steps)

    def state_dict(self) -> dict[str, Any]:
        return {"env_state_dict": copy.deepcopy(self.env.state_dict()), "trajectories": self._trajectory_ids.num_begun}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_env_state(self.env, copy.deepcopy(state["env_state_dict"]))
        # A state that one of TorchRL's own collectors saved has no such count.
        self._trajectory_ids.restore(state.get("trajectories", self._trajectory_ids.num_begun))

    def _update_step_fn(self) -> None:
        """The user may add a transform to the env at any time, which can rule out the step in NumPy."""
        transforms = transforms_of(self.env)
        if transforms != self._step_fn_transforms:
            self._step_fn = select_step_fn(self.env)
            self._step_fn_transforms = transforms

    def _step_env(self, with_action: TensorDictBase) -> TensorDictBase:
        """Step the env, reset it where it is done, and return the step with its results under "next"."""
        try:
            step, self._data = self._step_fn(with_action)
        except EnvError:
            raise
        except Exception as error:
            index = self._worker_index
            raise EnvError(f"env {index}, step(): {type(error).__name__}: {error}", index) from error
        return step

    def _begin_trajectories_where_done(self, step: TensorDictBase, done_keys: list[Key]) -> None:
        raised_flags = []
        for key in done_keys:
            flag = step.get(key)
            if flag.any():
                raised_flags.append(flag.reshape(*self.env.batch_size, -1))
        if raised_flags:
            done = torch.cat(raised_flags, -1).any(-1)
            self._trajectory_ids.begin(done.cpu())

    def _to_batch(self, steps: list[TensorDictBase], trajectory_ids: list[torch.Tensor]) -> TensorDictBase:
        batch = _stack_steps(steps, self.env.batch_size)
        if self._options.track_traj_ids:
            batch[TRAJ_IDS] = torch.stack(trajectory_ids, -1)
        if self._options.set_truncated:
            _truncate_last_step(batch, self.env)
        _check_finite(batch, self.env, self._worker_index)
        return to_device(batch, self._options.devices.storing).refine_names(..., "time")


def _stack_steps(steps: list[TensorDictBase], env_shape: torch.Size, path: Key = ()) -> TensorDictBase:
    """Stack the steps along a new dimension, which follows the env's. A key that some steps lack is zero there."""
    time_dim = len(env_shape)
    batch = steps[0].empty(batch_size=[*env_shape, len(steps)])
    for key, column in _columns_of(steps).items():
        if key.startswith("_"):  # Such a key is private to the env or the policy.
            continue
        example = next(value for value in column if value is not None)
        values = [torch.zeros_like(example) if value is None else value for value in column]
        if is_leaf_nontensor(type(example)):
            batch.set(key, _stack_values(values, time_dim, (*path, key)))
        else:
            nested = _stack_steps(values, env_shape, (*path, key))
            batch.set(key, nested)
            # It may have more batch dimensions than the env, as a group of agents does.
            nested.batch_size = [*env_shape, len(steps), *example.shape[time_dim:]]
    return batch


def _stack_values(values: list[torch.Tensor], time_dim: int, key: Key) -> torch.Tensor:
    try:
        return torch.stack(values, time_dim)
    except RuntimeError:
        shapes = sorted({tuple(value.shape) for value in values})
        if len(shapes) == 1:
            raise
    raise NotImplementedError(
        f"rollspec.compat does not support a shape that changes, and {'.'.join(key)} has had {shapes[0]} and "
        f"{shapes[1]}. Add a transform that pads it."
    )


def _columns_of(steps: list[TensorDictBase]) -> dict[str, list[Any]]:
    """Return each key's value at every step, with None where a step lacks the key."""
    columns: dict[str, list[Any]] = {}
    for step_index, step in enumerate(steps):
        for key, value in step.items():
            if key not in columns:
                columns[key] = [None] * len(steps)
            columns[key][step_index] = value
    return columns


def _truncate_last_step(batch: TensorDictBase, env: EnvBase) -> None:
    time_dim = batch.ndim - 1
    for key in truncated_keys(env):
        *parents, _ = key
        batch["next", *parents, "truncated"].select(time_dim, -1).fill_(True)
        batch["next", *parents, "done"].select(time_dim, -1).fill_(True)


def _check_finite(batch: TensorDictBase, env: EnvBase, worker_index: int) -> None:
    """Raise `ValueError` for an action that is not finite, and `EnvError` for such an observation or reward."""
    for key in env.action_keys:
        fault = _find_non_finite(batch, key, worker_index)
        if fault is not None:
            name = ".".join(as_key(key))
            raise ValueError(
                f"the policy's {name} holds {fault.value} for env {fault.env_index}, but an action should be finite"
            )
    for key in (*env.observation_keys, *env.reward_keys):
        fault = _find_non_finite(batch, ("next", *as_key(key)), worker_index)
        if fault is not None:
            name = ".".join(as_key(key))
            message = f"env {fault.env_index}, step(): {name} holds {fault.value}, but it should be finite"
            raise EnvError(message, fault.env_index)


class _NonFinite(NamedTuple):
    """A NaN or an infinity, and the env in whose data it is."""

    value: float
    env_index: int


def _find_non_finite(batch: TensorDictBase, key: str | Key, worker_index: int) -> _NonFinite | None:
    """The env's index is its place in a batched env, and otherwise that of its worker."""
    values = batch.get(key, None)
    if not isinstance(values, torch.Tensor) or not values.is_floating_point():
        return None
    finite = values.isfinite()
    if finite.all():
        return None
    first_position = (~finite).nonzero()[0].tolist()
    env_index = first_position[0] if batch.ndim > 1 else worker_index
    return _NonFinite(float(values[*first_position]), env_index)
