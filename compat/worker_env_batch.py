"""The caller's side of `ParallelEnv`'s workers. It turns tensors into a `VectorEnv`'s arrays, and back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from tensordict import TensorDictBase, lazy_stack
from torchrl.envs import EnvBase

from ..collectors import VectorEnv
from ..common.keys import Values
from ..specs import SpecMismatchError
from .gym_worker_env import DONE_FLAGS, split_done_flags
from .worker_env import NON_TENSORS, RESET_INPUTS, SHOULD_STEP, Array, Arrays, EnvDescription, WorkerEnv

ResultT = TypeVar("ResultT")


class EnvOutputs(NamedTuple):
    """What a reset or a step gives, with a row for each env."""

    tensors: Values
    non_tensors: TensorDictBase | None


class WorkerEnvBatch:
    """Starts a `WorkerEnv` from each builder, and steps them as one. A method's `mask` has a flag for each env."""

    def __init__(self, builders: Sequence[Callable[[], WorkerEnv]], in_this_process: bool) -> None:
        self._envs = VectorEnv(list(builders), num_workers=0 if in_this_process else "each")
        self._envs.set_attr("index", list(range(len(builders))))
        self.descriptions: Sequence[EnvDescription] = self._envs.call("describe")
        first = self.descriptions[0]
        for other in self.descriptions:
            if other.input_names != first.input_names or other.output_names != first.output_names:
                self._envs.close()
                raise SpecMismatchError(
                    "the envs have different keys, and rollspec's ParallelEnv needs the same in all"
                )

        self.is_gym = first.is_gym
        self.input_names = first.input_names
        self.output_names = first.output_names
        action_space: Any = self._envs.action_space
        self._input_spaces = {name: action_space[name] for name in first.input_names.values()}
        self._all_envs = np.ones(len(builders), bool)

        self.last_tensors: Values = {}  # What the last `reset` or `step` gave. It is empty until the first reset.
        self._last_non_tensors: dict[int, TensorDictBase] = {}

    def reset(self, mask: Array | None, inputs: TensorDictBase | None, keywords: Mapping[str, Any]) -> EnvOutputs:
        """Reset the envs in the mask, or all. Each gets its row of `inputs`, and the keywords."""
        options = dict(keywords)
        if mask is not None:
            options["reset_mask"] = mask
        if inputs is not None and not self.is_gym and not inputs.is_empty():
            options[RESET_INPUTS] = inputs.cpu()
        observations, infos = self._envs.reset(options=options)
        self.last_tensors = self._to_tensors(observations)
        return EnvOutputs(self.last_tensors, self._read_non_tensors(infos))

    def step(self, mask: Array | None, inputs: Values) -> EnvOutputs:
        """Step the envs in the mask, or all. `inputs` has a tensor for each key of `input_names`."""
        actions = {SHOULD_STEP: self._all_envs if mask is None else mask}
        for key, name in self.input_names.items():
            space = self._input_spaces[name]
            actions[name] = inputs[key].numpy(force=True).reshape(space.shape).astype(space.dtype, copy=False)
        observations, rewards, _, _, infos = self._envs.step(actions)

        tensors = self._to_tensors(observations)
        if self.is_gym:
            tensors["reward",] = torch.from_numpy(rewards.astype(np.float32)[:, None])
        self.last_tensors = tensors
        return EnvOutputs(tensors, self._read_non_tensors(infos))

    def step_arrays(self, action: Array) -> Arrays:
        """Step all envs, which must be bare gymnasium envs, and return the entries of TorchRL's "next" as arrays."""
        action = action.astype(self._input_spaces["action"].dtype, copy=False)
        observations, rewards, _, _, _ = self._envs.step({"action": action, SHOULD_STEP: self._all_envs})
        results: Arrays = dict(observations)
        results |= split_done_flags(results.pop(DONE_FLAGS))
        results["reward"] = rewards.astype(np.float32)[:, None]
        return results

    def apply(self, function: Callable[[EnvBase], ResultT]) -> list[ResultT]:
        """Call the function on each TorchRL env, in its worker."""
        return list(self._envs.call("apply", function, None))

    def apply_to_one(self, index: int, function: Callable[[EnvBase], ResultT]) -> ResultT:
        results: Sequence[ResultT] = self._envs.call("apply", function, index)
        return results[index]

    def close(self) -> None:
        self._envs.close()

    def _to_tensors(self, observations: Arrays) -> Values:
        tensors = {}
        for key, name in self.output_names.items():
            tensors[key] = torch.from_numpy(observations[name])
        if self.is_gym:
            for name, flags in split_done_flags(observations[DONE_FLAGS]).items():
                tensors[name,] = torch.from_numpy(flags)
        return tensors

    def _read_non_tensors(self, infos: Mapping[str, Any]) -> TensorDictBase | None:
        """An env that was left out of a reset has sent none, and keeps those that it sent last."""
        if NON_TENSORS not in infos:
            return None
        for index, sent in enumerate(infos[NON_TENSORS]):
            if sent is not None:
                (self._last_non_tensors[index],) = sent
        rows = [self._last_non_tensors[index] for index in range(len(self.descriptions))]
        return lazy_stack(rows).contiguous()
