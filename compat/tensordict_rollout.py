"""One TorchRL env and a policy, stepped on the env's own TensorDicts so that every transform sees what it expects."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase, is_leaf_nontensor
from torchrl.envs import EnvBase, ExplorationType, InitTracker, StepCounter, TransformedEnv, set_exploration_type
from torchrl.envs.transforms import PolicyVersion
from torchrl.modules import get_primers_from_module

from ..collectors import EnvError
from ..common.keys import as_key
from ..common.transform_statistics import note_initial_statistics
from .numpy_step import shortcut, transforms_of
from .policy_caller import accelerated, adapted
from .worker_env import load_env_state

TRAJ_IDS = ("collector", "traj_ids")


class Loop:
    """`options` are a collector's arguments. Trajectory ids are `first`, and every `stride`th after it."""

    _ids: torch.Tensor

    def __init__(
        self, make: Any, options: Any, tick: Callable[[], object] = bool, first: int = 0, stride: int = 1
    ) -> None:
        self._options, self._tick, self._first, self._stride = options, tick, first, stride
        if isinstance(make, EnvBase) and options.create_env_kwargs:
            raise ValueError("create_env_kwargs is for a function that builds the env, and this env is already built")
        env = make if isinstance(make, EnvBase) else make(**options.create_env_kwargs or {})
        if not isinstance(env, EnvBase):
            raise TypeError(
                f"create_env_fn must give a TorchRL env, not a {type(env).__name__}. Wrap it in GymWrapper."
            )
        note_initial_statistics(env)
        self.version = PolicyVersion() if options.track_policy_version is True else options.track_policy_version or None
        if self.version is not None:
            env = env.append_transform(self.version)
        if options.env_device is not None:
            env = env.to(options.env_device)
        if (options.max_frames_per_traj or 0) > 0:
            if any("step_count" in as_key(key) for key in env.observation_keys):
                raise ValueError(
                    "the env already has a StepCounter. Give that the limit, in place of max_frames_per_traj."
                )
            env = TransformedEnv(env, StepCounter(max_steps=int(options.max_frames_per_traj)))
        self.env, self.trajectories = env, 0
        self._truncated = [
            key for key in map(as_key, env.done_keys) if options.set_truncated and key[-1] == "truncated"
        ]
        if options.set_truncated and not self._truncated:
            raise ValueError("set_truncated needs an env that has a 'truncated' key. Call env.add_truncated_keys().")
        self._data: Any = None
        self._transforms: list[Any] | None = None

    @torch.no_grad()
    def use(self, policy: Any) -> None:
        """Attach the policy. A first call gives lazy layers their weights, and shows which keys it writes."""
        options, env = self._options, self.env
        if self._data is None:
            if options.auto_register_policy_transforms and isinstance(policy, torch.nn.Module):
                env = self.env = _with_state_of(policy, env)
            self.reset()
        self._policy = adapted(policy, env, options.trust_policy)
        self._act = accelerated(self._policy, options.compile_policy, options.cudagraph_policy, options.policy_device)
        self._copies = self._act is not self._policy  # such a one may write its outputs again
        self._blank = self._data.empty()
        if policy is not None:
            written = self._policy(given := self._on(self._data.clone(), options.policy_device))
            written = (given if written is None else written).exclude(*self._data.keys(True, True), *env.action_keys)
            self._blank = self._on(torch.zeros_like(written), env.device)

    @staticmethod
    def _on(data: Any, device: torch.device | None) -> Any:
        return data if device is None or data.device == device else data.to(device)

    def _new_ids(self, begun: torch.Tensor) -> None:
        numbers = torch.arange(self.trajectories, self.trajectories + int(begun.sum()), device=begun.device)
        self._ids = self._ids.masked_scatter(begun, numbers * self._stride + self._first)
        self.trajectories += len(numbers)

    @torch.no_grad()
    def reset(self, index: Any = None, **kwargs: Any) -> None:
        env = self.env
        begun = torch.zeros(env.batch_size, dtype=torch.bool)
        begun[... if index is None else index] = True
        if index is None:
            self._data, self._ids = env.reset(**kwargs), torch.zeros(env.batch_size, dtype=torch.int64)
        else:
            for key, done_keys in zip(env.reset_keys, env.done_keys_groups, strict=True):
                self._data[key] = mask = torch.zeros_like(self._data[done_keys[0]])
                mask[index] = True
            self._data = env.reset(self._data, select_reset_only=True, **kwargs)
        self._new_ids(begun)

    @torch.no_grad()
    def collect(self, frames: int, random: bool, exploration: ExplorationType) -> TensorDictBase:
        env, options, rows, ids = self.env, self._options, [], []
        if options.reset_at_each_iter:
            self.reset()
        if (transforms := transforms_of(env)) != self._transforms:  # the caller may add one at any time
            self._transforms, self._env_step = transforms, shortcut(env) or env.step_and_maybe_reset
        ends = [key for key in map(as_key, env.done_keys) if key[-1] == "done"]
        ends = [("next", *key) for key in ends if len(key) == min(map(len, ends))]  # the outermost decide
        with set_exploration_type(exploration):
            for _ in range(-(-frames // env.batch_size.numel())):
                self._tick()
                row, self._data = self._step(self._random(self._data) if random else self._choose(self._data))
                rows.append(row)
                ids.append(self._ids)
                if flags := [flag for key in ends if (flag := row.get(key)).any()]:
                    self._new_ids(torch.cat([flag.reshape(*env.batch_size, -1) for flag in flags], -1).any(-1).cpu())
        batch = _stacked(rows, env.batch_size)
        if getattr(options, "track_traj_ids", True):
            batch[TRAJ_IDS] = torch.stack(ids, -1)
        for key in self._truncated:
            for flag in (batch["next", *key], batch["next", *key[:-1], "done"]):
                flag.select(batch.ndim - 1, -1).fill_(True)
        self._check(batch)
        return self._on(batch, options.storing_device).refine_names(..., "time")

    def _random(self, data: Any) -> Any:
        return self.env.rand_action(data).update(self._blank.exclude(*data.keys(True, True)).clone())

    def _choose(self, data: Any) -> Any:
        result = self._act(given := self._on(data, self._options.policy_device))
        result = given if result is None else result.clone() if self._copies else result
        return data if result is data else data.update(self._on(result, self.env.device or torch.device("cpu")))

    def _step(self, data: Any) -> Any:
        try:
            return self._env_step(data)
        except EnvError:
            raise
        except Exception as error:
            raise EnvError(f"env {self._first}, step(): {type(error).__name__}: {error}", self._first) from error

    def _check(self, batch: TensorDictBase) -> None:
        for key in (
            *self.env.action_keys,
            *(("next", key) for key in (*self.env.observation_keys, *self.env.reward_keys)),
        ):
            value = batch.get(key, None)
            if isinstance(value, torch.Tensor) and value.is_floating_point() and not (finite := value.isfinite()).all():
                index = int((~finite).nonzero()[0, 0]) if batch.ndim > 1 else self._first
                what = f"{'.'.join(as_key(key if key in self.env.action_keys else key[1]))} holds {value[~finite][0]}"
                if key in self.env.action_keys:
                    raise ValueError(f"the policy's {what} for env {index}, but an action should be finite")
                raise EnvError(f"env {index}, step(): {what}, but it should be finite", index)

    def state_dict(self) -> dict[str, Any]:
        return {"env_state_dict": copy.deepcopy(self.env.state_dict()), "trajectories": self.trajectories}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_env_state(self.env, copy.deepcopy(state["env_state_dict"]), {})
        self.trajectories = state.get("trajectories", self.trajectories)
        self._new_ids(torch.ones(self.env.batch_size, dtype=torch.bool))


def _with_state_of(policy: torch.nn.Module, env: EnvBase) -> EnvBase:
    primers = get_primers_from_module(policy, warn=False)
    for primer in [] if primers is None else list(getattr(primers, "transforms", [primers])):
        if "is_init" not in env.observation_keys:
            env = env.append_transform(InitTracker())
        if not set(primer.primers.keys(True, True)) <= set(env.observation_keys):
            env = env.append_transform(primer.clone())
    return env


def _stacked(rows: list[Any], shape: torch.Size) -> TensorDictBase:
    """Along a new last dimension. A key that some steps lack is zero there, and private keys are left out."""
    columns: dict[str, list[Any]] = {}
    batch = rows[0].empty(batch_size=[*shape, len(rows)])
    for number, row in enumerate(rows):
        for key, value in row.items():
            if key not in columns:
                columns[key] = [None] * len(rows)
            columns[key][number] = value
    for key, values in columns.items():
        if not key.startswith("_"):
            like = next(value for value in values if value is not None)
            values = [torch.zeros_like(like) if value is None else value for value in values]
            if is_leaf_nontensor(type(like)):
                batch.set(key, torch.stack(values, len(shape)))
            else:
                batch.set(key, inner := _stacked(values, shape))
                inner.batch_size = [*shape, len(rows), *like.shape[len(shape) :]]
    return batch
