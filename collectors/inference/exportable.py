"""A policy with all that a runner does around it, as one torch module that an exporter can trace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ...common.keys import Values
from ...specs.env_specs import leaves_of
from ...specs.leaves import MASK, Array, Leaf
from ..batches.layout import IS_INIT, ROOT_FLAGS, Layout
from ..batches.masks import find_masked_actions
from ..batches.nesting import join_leaves, pick_leaf
from ..batches.observations import to_env_form
from ..batches.tensordicts import to_tensordict
from .forward import plain_module


class ExportablePolicy(torch.nn.Module):
    """Maps `(observation, [action_mask], *state)` to the greedy action, or to `(action, *state)` if there is state.

    `state` is a row of the policy's. Text is left out of the observation.
    """

    def __init__(self, policy: Any, layout: Layout, state: Values) -> None:
        super().__init__()
        if texts := [leaf.name for leaf in layout.action if leaf.kind == "text"]:
            raise ValueError(f"{texts[0]} is text, and a torch module gives only tensors")
        self._plain = plain_module(policy) is not None
        self.policy, self._layout, self._state = plain_module(policy) or policy, layout, state
        self._source = layout.mask and layout.mask.source
        self._leaves = [x for x in layout.observation if x.kind != "text" and not (self._source and x.key == MASK)]
        states = [".".join(key) for key in state]
        self.input_names = [leaf.name for leaf in self._leaves] + [*MASK] * (self._source == "info") + states
        self.output_names = [leaf.name for leaf in layout.action] + [f"next.{name}" for name in states]

    def forward(self, observation: Any, *others: Tensor) -> Any:
        inputs = {leaf.key: _from_env(leaf, pick_leaf(observation, leaf)) for leaf in self._leaves}
        first = next(iter(inputs.values()))
        if self._source == "observation":
            parts = [inputs[leaf.key].reshape(first.shape[0], -1) for leaf in self._leaves if leaf.path[:1] == MASK]
            inputs[MASK] = torch.cat(parts, 1) != 0
        inputs |= zip([*[MASK] * (self._source == "info"), *self._state], others, strict=True)
        # A state of zeros is what begins an episode.
        inputs |= dict.fromkeys([IS_INIT, *ROOT_FLAGS], first.new_zeros((first.shape[0], 1), dtype=torch.bool))
        outputs = self.policy.greedy(inputs) if self._plain else self._call(inputs)
        actions = (_to_env(leaf, outputs[leaf.key]) for leaf in self._layout.action)
        action = join_leaves(self._layout.specs.action_space, self._layout.action, actions)
        state = [outputs.get(("next", *key), outputs.get(key, None)).clone() for key in self._state]
        return (action, *state) if state else action

    def _call(self, inputs: Values) -> Any:
        from torchrl.envs import ExplorationType, set_exploration_type
        from torchrl.modules import set_recurrent_mode

        own = {key: value.clone() for key, value in inputs.items()}
        data = to_tensordict(own, inputs[IS_INIT].shape[:1], leaves_of(self._layout.specs).groups)
        with set_exploration_type(ExplorationType.DETERMINISTIC), set_recurrent_mode(False):
            return data if (result := self.policy(data)) is None else result

    def example(self, size: int, rng: np.random.Generator) -> tuple[Any, Any, tuple[Any, ...]]:
        """Random observations and their mask for `PolicyRunner.act`, and the same as inputs that begin episodes."""
        observation, mask = sample(self._layout, size, rng)
        tensors = _nested({leaf.path: torch.from_numpy(pick_leaf(observation, leaf)) for leaf in self._leaves})
        state = (value.new_zeros((size, *value.shape[1:])) for value in self._state.values())
        return observation, mask, (tensors, *([] if mask is None else [torch.from_numpy(mask)]), *state)


def _nested(values: dict[Any, Any]) -> Any:
    """As the env nests them, though some parts may be missing."""
    if () in values:
        return values[()]
    names = dict.fromkeys(path[0] for path in values)
    parts = {name: _nested({path[1:]: v for path, v in values.items() if path[0] == name}) for name in names}
    return tuple(parts.values()) if list(parts) == list(range(len(parts))) else parts


def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return getattr(torch, dtype.name)  # type: ignore[no-any-return]


def _from_env(leaf: Leaf, value: Tensor) -> Tensor:
    value = value.to(_torch_dtype(leaf.dtype))
    return value - torch.tensor(leaf.start.tolist()) if leaf.shifted else value


def _to_env(leaf: Leaf, value: Tensor) -> Tensor:
    """As `action_writer`."""
    dtype = _torch_dtype(leaf.env_dtype)
    if leaf.kind != "box":
        return (value + torch.tensor(leaf.start.tolist()) if leaf.shifted else value).to(dtype)
    bounds = (leaf.space.low, leaf.space.high) if isinstance(leaf.space, spaces.Box) else (leaf.low, leaf.high)
    value = value.to(dtype) if dtype.is_floating_point else value.double().round()
    low, high = (torch.tensor(bound.tolist(), dtype=value.dtype) for bound in bounds)
    return torch.minimum(torch.maximum(value, low), high).to(dtype)


def sample(layout: Layout, size: int, rng: np.random.Generator) -> tuple[Any, Array | None]:
    """Observations as a vector env gives them, and the mask if that is in its infos. Every mask allows something."""
    source, values, mask = layout.mask and layout.mask.source, {}, None
    for leaf in layout.observation:
        values[leaf.key] = _sample_leaf(leaf, size, rng)
        if MASK[0] in leaf.key:
            values[leaf.key][
                ..., next((m.choice_starts for m in find_masked_actions(layout) if m.key == leaf.key), 0)
            ] = 1
    if source:
        mask = values.pop(MASK)
    leaves: Sequence[Leaf] = [leaf for leaf in layout.observation if leaf.key in values]
    observation = join_leaves(layout.specs.observation_space, leaves, (to_env_form(x, values[x.key]) for x in leaves))
    return observation, mask if source == "info" else None


def _sample_leaf(leaf: Leaf, size: int, rng: np.random.Generator) -> Array:
    if leaf.kind == "text":
        return np.full(size, "", object)
    low, high = leaf.low.astype(float), leaf.high.astype(float)
    narrow, shape = (abs(low) < 1e5) & (abs(high) < 1e5), (size, *leaf.shape)
    within = np.where(narrow, low, 0) + rng.random(shape) * (np.where(narrow, high, 0) - np.where(narrow, low, 0))
    values: Array = np.where(narrow, within, rng.standard_normal(shape).clip(low, high))
    return (values if leaf.dtype.kind == "f" else values.round()).astype(leaf.dtype)
