"""An env's goals, in Gymnasium-Robotics' convention, for `HindsightBuffer`.

The observation has an `achieved_goal` and a `desired_goal`. The env has `compute_reward(achieved, desired, info)`, and
perhaps `compute_terminated` with the same arguments.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from ....common.global_rng import RngScope
from ....common.keys import Array, Key, as_key
from ....specs import EnvSpecs

_NUM_PROBES = 7


class GoalKeys(NamedTuple):
    """Where the two goals are in a batch."""

    achieved: Key
    desired: Key


def find_goal_keys(specs: EnvSpecs) -> GoalKeys:
    """Raises `ValueError` unless the observation has both goals, and one can take the other's place."""
    leaves = specs.observation_spec.items(include_nested=True, leaves_only=True)
    shapes = {as_key(key): tuple(spec.shape) for key, spec in leaves}
    found = []
    for name in ("achieved_goal", "desired_goal"):
        keys = [key for key in shapes if key[-1] == name]
        if len(keys) != 1:
            raise ValueError(
                f"hindsight replay needs an observation that has one array named {name}, as in Gymnasium-Robotics. "
                f"This env's has {', '.join('.'.join(key) for key in shapes)}."
            )
        found += keys
    achieved, desired = found
    if shapes[achieved] != shapes[desired]:
        raise ValueError(
            "hindsight replay needs goals of one shape, but "
            f"achieved_goal has {shapes[achieved]} and desired_goal has {shapes[desired]}"
        )
    return GoalKeys(achieved, desired)


class GoalEnv:
    """Asks an env, which is never stepped, what pairs of goals would have led to. They come as a batch holds them.

    Raises:
        ValueError: The env has no `compute_reward`, or that fails.
    """

    def __init__(self, env: Any, specs: EnvSpecs) -> None:
        self._env = env
        self._attrs: dict[str, Any] = {}
        keys = find_goal_keys(specs)
        self._space = _space_at(keys.achieved, specs)

        with RngScope(0):
            achieved = specs.observation_spec[keys.achieved].rand([_NUM_PROBES]).numpy()
        desired = np.concatenate([achieved[:3], achieved[2:-1]])  # The first three are reached.
        probe = (self._in_env_form(achieved), self._in_env_form(desired))
        reward = _goal_function(env, "compute_reward", *probe)
        if reward is None:
            raise ValueError(
                "hindsight replay needs the env's compute_reward(achieved_goal, desired_goal, info), and it has none. "
                "Add that, or give HindsightBuffer an env= that has it."
            )
        self._reward = reward
        self._terminated = _goal_function(env, "compute_terminated", *probe)

    def set_attrs(self, attrs: Mapping[str, Any]) -> None:
        """Follow what has been set on the envs that are stepped, such as the distance that counts as reaching."""
        for name, value in attrs.items():
            if name in self._attrs and self._attrs[name] is value:
                continue
            if hasattr(self._env, "set_wrapper_attr"):
                self._env.set_wrapper_attr(name, value)
            else:
                setattr(self._env, name, value)
            self._attrs[name] = value

    def reward(self, achieved: Array, desired: Array) -> Array:
        return self._reward(self._in_env_form(achieved), self._in_env_form(desired))

    def terminated(self, achieved: Array, desired: Array) -> Array:
        """Whether the goals alone end an episode. They never do for an env that has no `compute_terminated`."""
        if self._terminated is None or len(achieved) == 0:
            return np.zeros(len(achieved), bool)
        return self._terminated(self._in_env_form(achieved), self._in_env_form(desired)).astype(bool)

    def _in_env_form(self, goals: Array) -> Array:
        """A batch counts discrete values from 0, and has float32 for float64."""
        if self._space is None:
            return goals
        from_start: Array = goals + getattr(self._space, "start", 0)
        return from_start.astype(self._space.dtype)


def _space_at(key: Key, specs: EnvSpecs) -> Space[Any] | None:
    """Return None for an env that has no spaces."""
    space = specs.observation_space
    for name in key[1:]:
        space = space[name] if isinstance(space, spaces.Dict) else None
    return space


class _GoalFunction(NamedTuple):
    """An env's `compute_reward` or `compute_terminated`. The buffer keeps no infos, so that gets empty ones."""

    method: Callable[..., Any]
    takes_batches: bool

    def __call__(self, achieved: Array, desired: Array) -> Array:
        if self.takes_batches:
            infos = np.full(len(achieved), {})
            return np.reshape(self.method(achieved, desired, infos), len(achieved))
        results = [self.method(one, other, {}) for one, other in zip(achieved, desired, strict=True)]
        return np.reshape(results, len(achieved))


def _goal_function(env: Any, name: str, achieved: Array, desired: Array) -> _GoalFunction | None:
    """Return the env's method, or None if it has none. It is given batches only if it answers those as it does rows."""
    try:
        method = env.get_wrapper_attr(name) if hasattr(env, "get_wrapper_attr") else getattr(env, name)
    except AttributeError:
        return None
    by_row = _GoalFunction(method, takes_batches=False)
    by_batch = _GoalFunction(method, takes_batches=True)

    batch_results = None
    with contextlib.suppress(Exception):
        batch_results = by_batch(achieved, desired)
    try:
        row_results = by_row(achieved, desired)
    except NotImplementedError:
        return None
    except Exception as error:
        if batch_results is not None:
            return by_batch
        raise ValueError(
            f"the env's {name}(achieved_goal, desired_goal, info) raised {error!r}. "
            "For hindsight replay it must work from the two goals alone, with an empty info."
        ) from error
    if batch_results is not None and np.allclose(batch_results, row_results):
        return by_batch
    return by_row
