"""A TorchRL env behind gymnasium's `reset` and `step`, keeping its own keys."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from ...specs.leaves import Key
from ...specs.torch_specs import env_leaves


class TorchRLEnv:
    def __init__(self, env: EnvBase) -> None:
        self._env = env

    def reset(self, seed: int | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
        if seed is not None:
            self._env.set_seed(seed)
        with torch.no_grad():
            self._current = self._env.reset()
        if not hasattr(self, "_leaves"):
            self._leaves = env_leaves(self._env)  # some transforms settle their specs at the first reset
        return self._observe(self._current), {}

    def step(self, action: dict[Key, Any]) -> tuple[dict[str, Any], Any, bool, bool, dict[str, Any]]:
        for key, value in action.items():
            self._current[key] = value if isinstance(value, str) else torch.as_tensor(value, device=self._env.device)
        with torch.no_grad():
            stepped = self._env.step(self._current)
        self._current = self._env.step_mdp(stepped)
        after = stepped["next"]
        reward = np.concatenate([after[leaf.key].numpy(force=True).ravel() for leaf in self._leaves["reward"]])
        done = bool(self._env.any_done(after))
        flags = {name: after.get(name, None) for name in ("terminated", "truncated")}
        terminated = done if flags["terminated"] is None else bool(flags["terminated"].any())
        truncated = (done and not terminated) or (flags["truncated"] is not None and bool(flags["truncated"].any()))
        observation = self._observe(after)
        # A TorchRL env has no info: what gymnasium would put there is among its observations.
        info = {key: value.item() for key, value in observation.items() if getattr(value, "size", 0) == 1}
        return observation, reward, terminated, truncated, info

    def _observe(self, data: TensorDictBase) -> dict[str, Any]:
        observation: dict[str, Any] = {}
        for leaf in self._leaves["observation"]:
            parent = observation
            for part in leaf.key[:-1]:
                parent = parent.setdefault(part, {})
            value = data[leaf.key]
            parent[leaf.key[-1]] = value if leaf.kind == "text" else value.numpy(force=True)
        return observation
