"""A TorchRL env as a gymnasium env, which is the form in which a worker of `ParallelEnv`'s `VectorEnv` steps it.

In TorchRL the caller decides when to reset, and which envs take a step. So a `WorkerEnv` never tells the `VectorEnv`
that an episode has ended: its done flags travel among its observations, and whether to step is a part of its action.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from tensordict import TensorDict, TensorDictBase, is_leaf_nontensor
from torchrl.data import Composite, NonTensor, TensorSpec
from torchrl.envs import EnvBase

from ..common.keys import Key, as_key

Array: TypeAlias = NDArray[Any]
Arrays: TypeAlias = dict[str, Array]

SHOULD_STEP = "steps"  # In the action: whether this env takes the step.
NON_TENSORS = "others"  # In the info: the results that are no tensors, such as text.
RESET_INPUTS = "given"  # In a reset's options: the TensorDict that `ParallelEnv.reset` was given, for all envs.


@dataclass(frozen=True)
class EnvDescription:
    """What `ParallelEnv` learns of an env from its worker."""

    input_spec: Composite
    output_spec: Composite
    batch_size: torch.Size
    device: torch.device | None
    input_names: dict[Key, str]  # Each input's name in the action space.
    output_names: dict[Key, str]  # Each output's name in the observation space.
    is_gym: bool


def tensor_specs(*composites: Composite) -> dict[Key, TensorSpec]:
    """Return the specs of all tensors in these composites, however deeply they are nested."""
    specs = {}
    for composite in composites:
        for key, spec in composite.items(include_nested=True, leaves_only=True):
            if not isinstance(spec, NonTensor):
                specs[as_key(key)] = spec
    return specs


def box_for(spec: TensorSpec) -> spaces.Box:
    """Return a space that has the spec's shape and dtype, and allows every value of that dtype."""
    dtype = spec.zero().numpy(force=True).dtype
    shape = tuple(spec.shape)
    if dtype.kind in "iu":
        return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype.type)
    if dtype.kind == "b":
        return spaces.Box(0, 1, shape, dtype.type)
    return spaces.Box(-np.inf, np.inf, shape, dtype.type)


def flags_space(shape: tuple[int, ...]) -> spaces.Space[Any]:
    dtype: Any = np.bool_  # Gymnasium takes this dtype, though its annotations leave it out.
    return spaces.Box(0, 1, shape, dtype)


class WorkerEnv(gym.Env[Any, Any]):
    """Has the spaces, and the methods that `WorkerEnvBatch` calls by name. A subclass resets and steps."""

    is_gym = False
    observation_space: spaces.Dict
    action_space: spaces.Dict

    def __init__(self, env: EnvBase, inputs: Mapping[Key, TensorSpec], outputs: Mapping[Key, TensorSpec]) -> None:
        """`inputs` make up the action space, and `outputs` the observation space."""
        for key, spec in (*inputs.items(), *outputs.items()):
            if -1 in spec.shape:
                name = ".".join(key)
                raise ValueError(f"{name} has a shape that changes, {tuple(spec.shape)}. Add a transform that pads it.")
        # The `VectorEnv` looks for transform statistics under this name.
        self.torchrl_env = env
        self.index = 0  # The env's place in the batch, which the caller sets.
        self._input_names = {key: ".".join(key) for key in inputs}
        self._output_names = {key: ".".join(key) for key in outputs}
        self.observation_space = spaces.Dict({name: box_for(outputs[key]) for key, name in self._output_names.items()})
        self.action_space = spaces.Dict({name: box_for(inputs[key]) for key, name in self._input_names.items()})
        self.action_space[SHOULD_STEP] = flags_space(())

    def describe(self) -> EnvDescription:
        env = self.torchrl_env
        return EnvDescription(
            input_spec=env.input_spec.to("cpu"),
            output_spec=env.output_spec.to("cpu"),
            batch_size=env.batch_size,
            device=env.device,
            input_names=self._input_names,
            output_names=self._output_names,
            is_gym=self.is_gym,
        )

    def apply(self, function: Callable[[EnvBase], Any], only_index: int | None) -> Any:
        """Call the function on the TorchRL env, unless it is meant only for the env of another index."""
        if only_index is None or only_index == self.index:
            return function(self.torchrl_env)
        return None

    def close(self) -> None:
        self.torchrl_env.close(raise_if_closed=False)


class TensorDictWorkerEnv(WorkerEnv):
    """Steps any TorchRL env on its own TensorDicts."""

    def __init__(self, env: EnvBase) -> None:
        if len(tensor_specs(env.full_action_spec)) != len(env.action_keys):
            raise ValueError("an action is non-tensor data, which rollspec's ParallelEnv cannot send")
        inputs = tensor_specs(env.full_action_spec, env.full_state_spec)
        outputs = tensor_specs(env.full_observation_spec, env.full_done_spec, env.full_reward_spec)
        super().__init__(env, inputs, outputs)
        # These stand in for outputs that the env has not written, such as the reward after a reset.
        self._zeros = {self._output_names[key]: spec.zero().numpy(force=True) for key, spec in outputs.items()}
        self._data: TensorDictBase | None = None  # What the next step starts from.

    @torch.no_grad()
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Arrays, dict[str, Any]]:
        env = self.torchrl_env
        keywords = {} if options is None else dict(options)
        inputs = keywords.pop(RESET_INPUTS, None)
        if inputs is not None:
            inputs = inputs[self.index].to(env.device)
            if env.batch_size and self._data is not None:
                # The env is itself a batch. Those of its envs that are not reset go on from their current data.
                inputs = self._data.update(inputs)
                # Other keywords may tell the env to read more of its inputs than the reset flags.
                keywords.setdefault("select_reset_only", not keywords)
        self._data = env.reset(inputs, **keywords)
        return self._observation_and_info(self._data)

    @torch.no_grad()
    def step(self, action: Arrays) -> tuple[Arrays, float, bool, bool, dict[str, Any]]:
        assert self._data is not None
        env = self.torchrl_env
        results = self._data
        if action[SHOULD_STEP]:
            inputs = {key: torch.as_tensor(action[name], device=env.device) for key, name in self._input_names.items()}
            step = env.step(self._data.update(inputs))
            self._data = env.step_mdp(step)
            results = step["next"]
        observation, info = self._observation_and_info(results)
        return observation, 0.0, False, False, info

    def _observation_and_info(self, results: TensorDictBase) -> tuple[Arrays, dict[str, Any]]:
        observation = dict(self._zeros)
        non_tensors = {}
        for key, value in results.items(include_nested=True, leaves_only=True, is_leaf=is_leaf_nontensor):
            name = self._output_names.get(as_key(key))
            if name is not None:
                observation[name] = value.numpy(force=True)
            elif not isinstance(value, torch.Tensor):
                non_tensors[key] = results.get(key)
        if not non_tensors:
            return observation, {}
        # Inside a list, the TensorDict reaches the caller whole. The `VectorEnv` would take a bare mapping apart.
        # All get one device, since those of a reset and of a step are stacked when only some envs have been reset.
        return observation, {NON_TENSORS: [TensorDict(non_tensors, results.shape, device="cpu")]}
