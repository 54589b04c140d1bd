"""One TorchRL env as a worker's `VectorEnv` steps it.

The end flags travel as observations, and whether to step as part of the action, so that resets and partial steps stay
the caller's to decide, as they are in TorchRL.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict, is_leaf_nontensor
from torchrl.data import Composite, NonTensor, OneHot
from torchrl.envs import EnvBase, GymEnv, GymWrapper

from ..common.internals import env_inside_torchrl_wrapper
from ..common.keys import Key, as_key
from ..common.transform_statistics import note_loaded_statistics

STEPS, FLAGS, OTHERS = "steps", "flags", "others"  # in the action, the observation, and the info
FLAG_KEYS = (("terminated",), ("truncated",), ("done",))


def tensor_specs(*composites: Composite) -> dict[Key, Any]:
    items = (item for composite in composites for item in composite.items(True, True))
    return {as_key(key): spec for key, spec in items if not isinstance(spec, NonTensor)}


def _box(spec: Any) -> spaces.Box:
    if -1 in spec.shape:
        raise ValueError("a spec has a dynamic shape. Add a transform that pads it.")
    zeros = spec.zero().numpy(force=True)
    if zeros.dtype.kind in "iu":
        return spaces.Box(np.iinfo(zeros.dtype).min, np.iinfo(zeros.dtype).max, zeros.shape, zeros.dtype.type)
    low, high = (0, 1) if zeros.dtype == bool else (-np.inf, np.inf)
    return spaces.Box(low, high, zeros.shape, zeros.dtype.type)


def build_member(make: Any, kwargs: Mapping[str, Any]) -> Member:
    if not isinstance(env := make if isinstance(make, EnvBase) else make(**kwargs), EnvBase):
        raise TypeError(f"create_env_fn must return a TorchRL env, not a {type(env).__name__}. Wrap it in GymWrapper.")
    return GymMember(env) if is_bare(env) else Member(env)


def load_env_state(env: EnvBase, state: Mapping[str, Any], kwargs: Mapping[str, Any]) -> None:
    """What is loaded is then common to all copies of a `VecNormV2`, and not something that this one has seen."""
    env.load_state_dict(state, **kwargs)
    note_loaded_statistics(env)


class Member(gym.Env[Any, Any]):
    """`inputs` and `outputs` give each key's name in the spaces."""

    index = 0  # its place in the batch
    _current: Any

    def __init__(self, env: EnvBase) -> None:
        self.torchrl_env = env
        given, taken = self._specs()
        self.outputs, self.inputs = ({key: ".".join(key) for key in specs} for specs in (given, taken))
        boxes = {self.outputs[key]: _box(spec) for key, spec in given.items()}
        self.observation_space = spaces.Dict(dict(boxes))
        self.action_space = spaces.Dict({self.inputs[key]: _box(spec) for key, spec in taken.items()})
        self.action_space[STEPS] = spaces.Box(0, 1, (), np.bool_)
        self._blank = {name: np.zeros(box.shape, box.dtype) for name, box in boxes.items()}

    def _specs(self) -> tuple[dict[Key, Any], dict[Key, Any]]:
        env = self.torchrl_env
        if len(tensor_specs(env.full_action_spec)) != len(env.action_keys):
            raise ValueError("an action is non-tensor data, which rollspec's ParallelEnv cannot send")
        outputs = tensor_specs(env.full_observation_spec, env.full_done_spec, env.full_reward_spec)
        return outputs, tensor_specs(env.full_action_spec, env.full_state_spec)

    def describe(self) -> dict[str, Any]:
        env = self.torchrl_env
        specs = {"input_spec": env.input_spec.to("cpu"), "output_spec": env.output_spec.to("cpu")}
        layout = {"inputs": self.inputs, "outputs": self.outputs, "is_gym": isinstance(self, GymMember)}
        return specs | layout | {"batch_size": env.batch_size, "device": env.device}

    def on_env(self, index: int | None, function: Callable[..., Any], *args: Any) -> Any:
        return function(self.torchrl_env, *args) if index in (None, self.index) else None

    @torch.no_grad()
    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        env, options = self.torchrl_env, dict(options or {})
        given = options.pop("given", None)
        if given is not None:
            given = given[self.index].to(env.device)
            if env.batch_size and hasattr(self, "_current"):  # some of its own members go on
                given, options = self._current.update(given), {"select_reset_only": not options, **options}
        self._current = env.reset(given, **options)
        return self._observed(self._current)

    @torch.no_grad()
    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        env, data = self.torchrl_env, self._current
        if action[STEPS]:
            data = env.step(
                data.update(
                    {key: torch.as_tensor(action[name], device=env.device) for key, name in self.inputs.items()}
                )
            )
            self._current, data = env.step_mdp(data), data["next"]
        observation, info = self._observed(data)
        return observation, 0.0, False, False, info

    def _observed(self, data: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        observation, others = dict(self._blank), []
        for key, value in data.items(True, True, is_leaf=is_leaf_nontensor):
            if (name := self.outputs.get(as_key(key))) is not None:
                observation[name] = value.numpy(force=True)
            elif not isinstance(value, torch.Tensor):
                others.append(key)
        return observation, {OTHERS: [TensorDict({key: data.get(key) for key in others}, data.shape)]} if others else {}

    def close(self) -> None:
        self.torchrl_env.close(raise_if_closed=False)


def is_bare(env: Any) -> bool:
    """Whether TorchRL's wrapper does nothing but encode arrays, which the caller can do once for all envs."""
    if type(env) not in (GymEnv, GymWrapper) or env.batch_size or env.info_dict_reader or env.wrapper_frame_skip != 1:
        return False
    if not isinstance(inner := env_inside_torchrl_wrapper(env), gym.Env) or env.reward_spec.shape != (1,):
        return False
    seen, action = inner.observation_space, inner.action_space
    boxes = seen.spaces if isinstance(seen, spaces.Dict) else dict.fromkeys(env.observation_keys[:1], seen)
    specs = dict(env.full_observation_spec.items())
    return (
        specs.keys() == boxes.keys()
        and all(
            isinstance(box, spaces.Box) and (box.shape, box.dtype) == ((own := _box(specs[key])).shape, own.dtype)
            for key, box in boxes.items()
        )
        and env.action_keys == ["action"]
        and (
            action.start == 0
            if isinstance(action, spaces.Discrete)
            else isinstance(action, spaces.Box) and action.shape == env.action_spec.shape
        )
    )


def _layers(env: Any) -> list[Any]:
    return [env, *_layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


class GymMember(Member):
    """Steps the gymnasium env inside, with no TensorDict. The flags are one array, in the order of `FLAG_KEYS`."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.observation_space[FLAGS] = spaces.Box(0, 1, (3,), np.bool_)  # type: ignore[index, arg-type]
        self._inner, self._one_hot = env_inside_torchrl_wrapper(env), isinstance(env.action_spec, OneHot)
        self.shares_nothing = all(
            type(layer).__module__.startswith(("gymnasium.", "torchrl.")) for layer in _layers(self._inner)
        )
        self._discrete = isinstance(self._inner.action_space, spaces.Discrete)
        self._name = None if isinstance(self._inner.observation_space, spaces.Dict) else next(iter(self._blank))
        self._flags = [np.array([ended, cut, ended or cut]) for cut in (False, True) for ended in (False, True)]

    def _specs(self) -> tuple[dict[Key, Any], dict[Key, Any]]:
        return tensor_specs(self.torchrl_env.full_observation_spec), tensor_specs(self.torchrl_env.full_action_spec)

    def _with_flags(self, observation: Any, flags: int) -> dict[str, Any]:
        self._last = dict(observation) if self._name is None else {self._name: observation}
        self._last[FLAGS] = self._flags[flags]
        return self._last

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        keywords = {name: value for name, value in (options or {}).items() if name != "given"}
        return self._with_flags(self._inner.reset(**keywords)[0], 0), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not action[STEPS]:
            return self._last, 0.0, False, False, {}
        action = action["action"]
        if self._discrete:
            action = int(action.argmax() if self._one_hot else action)
        observation, reward, terminated, truncated, _ = self._inner.step(action)
        return self._with_flags(observation, bool(terminated) + 2 * bool(truncated)), reward, False, False, {}
