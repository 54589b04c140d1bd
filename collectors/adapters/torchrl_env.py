"""TorchRL envs behind gymnasium's `reset` and `step`, keeping their own keys. Only this file here needs torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from ...common.keys import Values, nest
from ...specs.leaves import MASK, Leaf
from ...specs.torch_specs import env_leaves
from ..batches.nesting import pick_leaf
from ..batches.observations import not_finite_error
from .gymnasium_vector import Seeds, VectorAdapter


class _Driver:
    """Steps one env, batched or not. What it gives has a row for each member, and is on the env's device."""

    def __init__(self, env: EnvBase) -> None:
        self.env, self.size, self._dims = env, env.batch_size.numel(), len(env.batch_size)

    @torch.no_grad()
    def reset(self, seed: int | None, options: Mapping[str, Any] | None, mask: Any = None) -> Values:
        env = self.env
        if seed is not None:
            env.set_seed(seed)
        if mask is None or mask.all():
            self._current = env.reset(**(options or {}))
        elif mask.any():
            which = torch.as_tensor(mask, device=env.device).reshape(env.batch_size)
            for key, done_keys in zip(env.reset_keys, env.done_keys_groups, strict=True):
                shape = self._current[done_keys[0]].shape
                self._current[key] = which.reshape(*env.batch_size, *[1] * (len(shape) - self._dims)).expand(shape)
            self._current = env.reset(self._current, **(options or {}))
        if not hasattr(self, "leaves"):
            self.leaves = env_leaves(env)  # some transforms settle their specs at the first reset
        return self._observe(self._current)

    @torch.no_grad()
    def step(self, actions: Any, rows: Any = ...) -> tuple[Values, Any, Any, Any]:
        env = self.env
        for leaf in self.leaves["action"]:
            value = pick_leaf(actions, leaf) if rows is ... else pick_leaf(actions, leaf)[rows]
            if leaf.kind != "text":
                value = torch.as_tensor(value, device=env.device).reshape((*env.batch_size, *leaf.shape))
            self._current[leaf.key] = value
        stepped = env.step(self._current)
        self._current, after = env.step_mdp(stepped), stepped["next"]
        reward = np.concatenate([self._host(after[leaf.key]) for leaf in self.leaves["reward"]], 1)
        # The outermost flags decide, as they do for TorchRL's own resets.
        keys = [key if isinstance(key, tuple) else (key,) for key in env.done_keys]
        depth = min(map(len, keys))
        done, terminated, truncated = (
            np.any([self._host(after[key]).any(1) for key in keys if key[depth - 1 :] == (name,)], 0)
            for name in ("done", "terminated", "truncated")
        )
        return self._observe(after), reward, terminated & done, (truncated | ~terminated) & done

    def _host(self, value: torch.Tensor) -> Any:
        return value.numpy(force=True).reshape(self.size, -1)

    def _observe(self, data: TensorDictBase) -> Values:
        return {leaf.key: self._rows(leaf, data[leaf.key]) for leaf in self.leaves["observation"]}

    def _rows(self, leaf: Leaf, value: Any) -> Any:
        if leaf.kind == "text":
            return np.array(value, object).ravel() if self._dims else np.fromiter([value], object, 1)
        return value.reshape(self.size, *value.shape[self._dims :])


def _as_arrays(observation: Values) -> Values:
    return {key: value.numpy(force=True) if torch.is_tensor(value) else value for key, value in observation.items()}


def _info(observation: Values) -> dict[str, Any]:
    """A TorchRL env has no info: what gymnasium would put there is among its observations."""
    numbers = {key[0]: value for key, value in observation.items() if len(key) == 1 and value.dtype != object}
    return {name: value.reshape(-1) for name, value in numbers.items() if np.prod(value.shape[1:]) == 1}


class TorchRLAdapter:
    """An unbatched env."""

    def __init__(self, env: EnvBase) -> None:
        self._driver = _Driver(env)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        return nest({key: value[0] for key, value in _as_arrays(self._driver.reset(seed, options)).items()}), {}

    def step(self, action: Any) -> tuple[dict[str, Any], Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated = self._driver.step(action)
        observation = _as_arrays(observation)
        info = {name: value.item() for name, value in _info(observation).items()}
        own = nest({key: value[0] for key, value in observation.items()})
        return own, reward[0], bool(terminated[0]), bool(truncated[0]), info


class TorchRLVectorAdapter(VectorAdapter):
    """Some envs of one batch size, side by side."""

    mode = AutoresetMode.DISABLED

    def __init__(self, envs: Sequence[EnvBase]) -> None:
        self.env = self.core = envs[0]
        self.wrappers, self._drivers = [], [_Driver(env) for env in envs]
        self._each = self._drivers[0].size
        self.size = self._each * len(envs)

    def keep_on_device(self) -> None:
        self.resident = None if self.env.device is None or self.env.device.type == "cpu" else {}

    def _parts(self) -> list[tuple[_Driver, slice]]:
        return [(driver, slice(n * self._each, (n + 1) * self._each)) for n, driver in enumerate(self._drivers)]

    def reset(self, seeds: Seeds, options: dict[str, Any] | None = None) -> tuple[Any, Mapping[str, Any]]:
        mask = (options := dict(options or {})).pop("reset_mask", np.ones(self.size, bool))
        return nest(self._joined([d.reset(seeds[rows][0], options, mask[rows]) for d, rows in self._parts()], ())), {}

    def step(self, actions: Any) -> Any:
        observations, *others = zip(*(driver.step(actions, rows) for driver, rows in self._parts()), strict=True)
        observation = self._joined(observations, ("next",))
        return nest(observation), *map(np.concatenate, others), _info(observation)

    def _joined(self, observations: Sequence[Values], prefix: tuple[str, ...]) -> Values:
        if self.resident is None:
            parts = list(map(_as_arrays, observations))
            return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
        (observation,) = observations
        for leaf in self._drivers[0].leaves["observation"]:
            value = observation[leaf.key]
            if leaf.dtype.kind == "f" and not (finite := value.isfinite()).all():
                raise not_finite_error(leaf, value[~finite][0].item())
            # Copied, since an env may write to its tensors again.
            value = value.copy() if leaf.kind == "text" else value.clone()
            self.resident[leaf.key] = self.resident[prefix + leaf.key] = value
        return _as_arrays({key: value for key, value in observation.items() if key == MASK or value.shape[1:] == (1,)})

    def holder(self, index: int) -> Any:
        return self._drivers[index // self._each].env

    def close(self) -> None:
        for driver in self._drivers:
            driver.env.close()
