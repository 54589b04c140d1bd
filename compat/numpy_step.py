"""A bare gymnasium env under the usual counting transforms, stepped in NumPy. Resets still go through TorchRL.

Only those exact classes are taken. The results are theirs, bit for bit, in a fraction of their time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torchrl.envs import Compose, DoubleToFloat, EnvBase, InitTracker, RewardSum, StepCounter, TransformedEnv

from ..common.internals import unchecked_tensordict
from .parallel_env import ParallelEnv
from .worker_env import FLAG_KEYS, FLAGS, STEPS, GymMember, is_bare

Arrays = dict[str, Any]


def transforms_of(env: EnvBase) -> list[Any]:
    if type(env) is not TransformedEnv:
        return []
    return list(env.transform) if type(env.transform) is Compose else [env.transform]


def shortcut(env: EnvBase) -> Callable[[Any], tuple[Any, Any]] | None:
    """A function that does what `env.step_and_maybe_reset` does, or None if the env is not of this form."""
    base = env.base_env if type(env) is TransformedEnv else env
    counters = [_counter(transform) for transform in transforms_of(env)]
    if not (base.is_gym if type(base) is ParallelEnv else is_bare(base)) or None in counters:
        return None
    if env.device not in (None, torch.device("cpu")) or env.action_keys != ["action"]:
        return None
    step_base = base.step_arrays if type(base) is ParallelEnv else _local(GymMember(base))
    dtypes = {name: spec.zero().numpy().dtype for name, spec in env.full_observation_spec.items()}
    shape, device = env.batch_size, env.device

    def step(data: Any) -> tuple[Any, Any]:
        given = dict(data.items())
        if "next" in given or "_step" in given:
            return env.step_and_maybe_reset(data)  # type: ignore[no-any-return]
        arrays = step_base(given["action"].numpy())
        for counter in counters:
            counter(given, arrays)  # type: ignore[misc]
        after = {
            name: torch.from_numpy(array.astype(dtypes.get(name, array.dtype), copy=False))
            for name, array in arrays.items()
        }
        following = given | after
        del following["action"], following["reward"]
        row, following = (
            unchecked_tensordict(values, shape, device=device) for values in (given | {"next": after}, following)
        )
        return row, env.maybe_reset(following) if arrays["done"].any() else following

    return step


def _local(member: GymMember) -> Callable[[Any], Arrays]:
    def step(action: Any) -> Arrays:
        observation, reward, *_ = member.step({"action": action.copy(), STEPS: True})
        arrays = {name: np.array(value) for name, value in observation.items()}
        flags = zip((name for (name,) in FLAG_KEYS), arrays.pop(FLAGS)[:, None], strict=True)
        return arrays | dict(flags) | {"reward": np.array(reward, np.float32).reshape(1)}

    return step


def _counter(transform: Any) -> Callable[[Any, Arrays], None] | None:
    """What the transform adds to a step's arrays, from the tensors before the step."""

    def track_init(given: Any, arrays: Arrays) -> None:
        arrays[transform.init_key] = np.zeros_like(arrays["done"])

    def count_steps(given: Any, arrays: Arrays) -> None:
        count = arrays[transform.step_count_key] = given[transform.step_count_key].numpy() + 1
        if transform.max_steps is not None:
            arrays["truncated"] = arrays["truncated"] | (count >= transform.max_steps)
            arrays["done"] = arrays["done"] | arrays["truncated"]

    def sum_rewards(given: Any, arrays: Arrays) -> None:
        arrays["episode_reward"] = given["episode_reward"].numpy() + arrays["reward"]

    kind = type(transform)
    if kind is StepCounter and transform.update_done and transform.truncated_key == "truncated":
        return count_steps
    if kind is RewardSum and (transform.in_keys, transform.out_keys) == (["reward"], ["episode_reward"]):
        return sum_rewards
    if kind is DoubleToFloat and transform.in_keys == transform.out_keys and not transform.in_keys_inv:
        return lambda given, arrays: None  # the arrays are given the specs' dtypes
    return track_init if kind is InitTracker else None
