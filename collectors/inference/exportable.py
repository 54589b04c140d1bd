"""A policy, with all that `PolicyRunner` does around it, as one torch module that an exporter can trace."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...common.keys import Values
from ...specs.leaves import MASK, MASK_NAME, Array, Leaf
from ..batches.actions import env_bounds
from ..batches.layout import IS_INIT, ROOT_FLAGS, Layout
from ..batches.masks import find_masked_actions, mask_is_in_info
from ..batches.nesting import join_leaves, pick_leaf
from ..batches.observations import vector_observations
from ..batches.tensordicts import to_tensordict
from .forward import acting_network_of


class Example(NamedTuple):
    """The same random step in two forms: as arguments for `PolicyRunner.act`, and as inputs for the module."""

    observations: Any
    action_mask: Array | None
    inputs: tuple[Any, ...]


class ExportablePolicy(torch.nn.Module):
    """Maps `(observation, [action_mask], *state)` to the greedy action, or to `(action, *state)` if there is state.

    Text is left out of the observation. A state of zeros is what begins an episode.

    Args:
        state: The policy's recurrent state for any number of envs. Only its keys and shapes matter.
    """

    def __init__(self, policy: Any, layout: Layout, state: Values) -> None:
        super().__init__()
        for leaf in layout.action:
            if leaf.kind == "text":
                raise ValueError(f"{leaf.name} is text, and a torch module gives only tensors")
        network = acting_network_of(policy)
        self._is_built_in = network is not None
        self.policy: Any = policy if network is None else network
        self._layout = layout
        self._state = state
        self._leaves = [leaf for leaf in layout.env_observation if leaf.kind != "text"]

        # The inputs that follow the observation.
        self._extra_keys = [MASK, *state] if mask_is_in_info(layout) else list(state)
        self.input_names = [leaf.name for leaf in self._leaves] + [".".join(key) for key in self._extra_keys]
        self.output_names = [leaf.name for leaf in layout.action] + [".".join(("next", *key)) for key in state]

    def forward(self, observation: Any, *extras: Tensor) -> Any:
        inputs = self._inputs(observation, extras)
        outputs = self.policy.greedy(inputs) if self._is_built_in else self._call_on_tensordict(inputs)

        leaves = self._layout.action
        actions = [_to_env_action(leaf, outputs[leaf.key]) for leaf in leaves]
        action = join_leaves(self._layout.specs.action_space, leaves, actions)
        if not self._state:
            return action
        # A state that is not written under `next` is written in place.
        next_state = [outputs.get(("next", *key), outputs.get(key, None)).clone() for key in self._state]
        return action, *next_state

    def _inputs(self, observation: Any, extras: tuple[Tensor, ...]) -> Values:
        inputs = {leaf.key: _to_batch_observation(leaf, pick_leaf(observation, leaf)) for leaf in self._leaves}
        any_input = next(iter(inputs.values()))
        num_rows = any_input.shape[0]
        if self._layout.mask is not None and not mask_is_in_info(self._layout):
            parts = [inputs[leaf.key].reshape(num_rows, -1) for leaf in self._leaves if leaf.path[:1] == MASK]
            inputs[MASK] = torch.cat(parts, 1) != 0
        inputs |= zip(self._extra_keys, extras, strict=True)
        inputs |= dict.fromkeys([IS_INIT, *ROOT_FLAGS], any_input.new_zeros((num_rows, 1), dtype=torch.bool))
        return inputs

    def _call_on_tensordict(self, inputs: Values) -> Any:
        from torchrl.envs import ExplorationType, set_exploration_type
        from torchrl.modules import set_recurrent_mode

        copies = {key: value.clone() for key, value in inputs.items()}
        data = to_tensordict(copies, inputs[IS_INIT].shape[:1], self._layout.groups)
        with set_exploration_type(ExplorationType.DETERMINISTIC), set_recurrent_mode(False):
            result = self.policy(data)
        return data if result is None else result

    def example(self, size: int, rng: np.random.Generator) -> Example:
        """Return `size` random observations, each at the start of an episode."""
        observations, mask = sample_observations(self._layout, size, rng)
        tensors = {leaf.path: torch.from_numpy(pick_leaf(observations, leaf)) for leaf in self._leaves}
        inputs = [_nest_by_path(tensors)]
        if mask is not None:
            inputs.append(torch.from_numpy(mask))
        inputs += [value.new_zeros((size, *value.shape[1:])) for value in self._state.values()]
        return Example(observations, mask, tuple(inputs))


def _nest_by_path(values: dict[tuple[Any, ...], Tensor]) -> Any:
    """Nest them as the env does. A tuple becomes a dict if one of its parts is text, and so is missing."""
    if () in values:
        return values[()]
    parts = {}
    for name in dict.fromkeys(path[0] for path in values):
        parts[name] = _nest_by_path({path[1:]: value for path, value in values.items() if path[0] == name})
    is_tuple = list(parts) == list(range(len(parts)))
    return tuple(parts.values()) if is_tuple else parts


def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    torch_dtype: torch.dtype = getattr(torch, dtype.name)
    return torch_dtype


def _to_batch_observation(leaf: Leaf, value: Tensor) -> Tensor:
    """What `to_batch_form` does to an array, without its checks."""
    value = value.to(_torch_dtype(leaf.dtype))
    if leaf.shifted:
        value = value - torch.tensor(leaf.start.tolist())
    return value


def _to_env_action(leaf: Leaf, value: Tensor) -> Tensor:
    """What `ActionWriter` does to an array, without its checks."""
    dtype = _torch_dtype(leaf.env_dtype)
    if leaf.kind == "box":
        value = value.to(dtype) if dtype.is_floating_point else value.double().round()
        low, high = (torch.tensor(bound.tolist(), dtype=value.dtype) for bound in env_bounds(leaf))
        value = torch.minimum(torch.maximum(value, low), high)
    elif leaf.shifted:
        value = value + torch.tensor(leaf.start.tolist())
    return value.to(dtype)


def sample_observations(layout: Layout, size: int, rng: np.random.Generator) -> tuple[Any, Array | None]:
    """Return random observations as a vector env gives them, and their masks if those belong in its info."""
    choice_starts = {masked.key: masked.choice_starts for masked in find_masked_actions(layout)}
    arrays = {}
    for leaf in layout.observation:
        arrays[leaf.key] = _sample_leaf(leaf, size, rng)
        # Every mask allows the first option of each choice.
        if MASK_NAME in leaf.key:
            arrays[leaf.key][..., choice_starts.get(leaf.key, 0)] = 1
    mask = arrays[MASK] if mask_is_in_info(layout) else None
    return vector_observations(layout, arrays), mask


def _sample_leaf(leaf: Leaf, size: int, rng: np.random.Generator) -> Array:
    """Uniform between bounds of a moderate size, and otherwise normal."""
    if leaf.kind == "text":
        return np.full(size, "", object)
    shape = (size, *leaf.shape)
    low = leaf.low.astype(float)
    high = leaf.high.astype(float)
    moderate = (abs(low) < 1e5) & (abs(high) < 1e5)
    moderate_low = np.where(moderate, low, 0)
    moderate_high = np.where(moderate, high, 0)

    uniform = moderate_low + rng.random(shape) * (moderate_high - moderate_low)
    normal = rng.standard_normal(shape).clip(low, high)
    values: Array = np.where(moderate, uniform, normal)
    if leaf.dtype.kind != "f":
        values = values.round()
    return values.astype(leaf.dtype)
