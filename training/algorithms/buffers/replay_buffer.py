"""The replay buffer of an `OffPolicyAlgorithm`: it takes the collector's batches, and gives minibatches."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Composite, NonTensor, TensorSpec

from ....common.files import check_format
from ....common.keys import Array, Key, Values, as_key
from ....common.machine import usable_memory
from ....common.migrations.replay_buffer import Version1Transitions, is_version_1
from ....specs import EnvSpecs
from ..minibatches import split_by_size
from .transition_storage import FORMAT, VERSION, TransitionStorage

_MAX_DRAW_BYTES = 4 * 2**20  # Minibatches are drawn several at a time, which is quicker, up to this size in all.
_NEXT_MASK = ("next", "action_mask")


class ReplayBuffer:
    """The latest `capacity` transitions, sampled uniformly. They stay in main memory, whatever the loss's device.

    Attributes:
        num_frames: How many frames were ever added, including those that have been dropped since.
    """

    def __init__(self, specs: EnvSpecs, capacity: int) -> None:
        if specs.groups:
            raise ValueError("this env has several agents. Use PPO.")
        reward_spec = specs.full_reward_spec[specs.reward_key]
        if reward_spec.shape.numel() != 1:
            raise ValueError("this env's reward is a vector. Use PPO, or add a wrapper that sums it.")
        observation_specs = _tensor_specs(specs.observation_spec)
        action_specs = _tensor_specs(specs.full_action_spec)

        stored_specs = [*observation_specs.values(), *action_specs.values(), reward_spec]
        self._row_bytes = sum(spec.shape.numel() * spec.dtype.itemsize for spec in stored_specs)
        needed_bytes = capacity * self._row_bytes
        if needed_bytes > usable_memory():
            raise MemoryError(
                f"a replay buffer of {capacity:,} frames takes {needed_bytes / 1e9:,.1f} GB. Lower buffer_size."
            )

        self._observation_keys = list(observation_specs)
        self._batch_keys = _batch_keys(self._observation_keys, list(action_specs), specs.reward_key)
        self._storage = TransitionStorage(self._observation_keys, capacity)
        self.num_frames = 0

    def add(self, batch: TensorDictBase) -> None:
        """Store a batch of shape `[num_envs, steps]`, or a flat one."""
        transitions = {}
        for key, batch_key in self._batch_keys.items():
            transitions[key] = _to_array(batch[batch_key].flatten(0, batch.ndim - 1))
        if _NEXT_MASK in transitions:
            transitions[_NEXT_MASK] = _allow_all_where_none(transitions[_NEXT_MASK])
        num_envs = len(batch) if batch.ndim > 1 else 1
        self._storage.extend(transitions, num_envs)
        self.num_frames += batch.numel()

    def sample(self, num_minibatches: int, minibatch_size: int, device: torch.device) -> Iterator[Values]:
        """Yield minibatches of tensors on this device, drawn with replacement."""
        minibatch_bytes = 2 * self._row_bytes * minibatch_size  # A sample has the next observation too.
        max_per_draw = max(1, _MAX_DRAW_BYTES // minibatch_bytes)
        for num_drawn in range(0, num_minibatches, max_per_draw):
            num_rows = min(max_per_draw, num_minibatches - num_drawn) * minibatch_size
            rows = torch.randint(self._storage.count, [num_rows]).numpy()
            tensors = {key: torch.from_numpy(array).to(device) for key, array in self._storage.read(rows).items()}
            yield from split_by_size(tensors, minibatch_size)

    def state_dict(self) -> dict[str, Any]:
        return {"frames": self.num_frames, **self._storage.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.num_frames = state["frames"]
        self._storage = TransitionStorage(self._observation_keys, self._storage.capacity)
        if "format" in state:
            self._storage.load_state_dict(check_format(state, "this replay buffer", FORMAT, VERSION))
        elif is_version_1(state):
            self._storage.refill(Version1Transitions(state, self._batch_keys, _to_array))
        else:
            warnings.warn("best.pt has no replay buffer, so training goes on with an empty one", stacklevel=1)


def without_transitions(state: Any) -> Any:
    """A `ReplayBuffer`'s `state_dict` with only its count of frames. Anything else is returned as it is."""
    if isinstance(state, Mapping) and state.get("format") == FORMAT:
        return {"frames": state["frames"]}
    return state


def _tensor_specs(composite: Composite) -> dict[Key, TensorSpec]:
    leaves = composite.items(include_nested=True, leaves_only=True)
    return {as_key(key): spec for key, spec in leaves if not isinstance(spec, NonTensor)}


def _batch_keys(observation_keys: list[Key], action_keys: list[Key], reward_key: Key) -> dict[Key, Key]:
    """Map each key of a stored transition to its key in a batch. Only the reward's can differ."""
    next_keys = [("next", *key) for key in [*observation_keys, ("done",), ("terminated",)]]
    batch_keys = {key: key for key in [*observation_keys, *action_keys, *next_keys]}
    batch_keys["next", "reward"] = ("next", *reward_key)
    return batch_keys


def _allow_all_where_none(mask: Array) -> Array:
    """The mask after an episode's last step may allow no action, and a loss could not bootstrap from that."""
    if mask.dtype != bool:
        return mask
    allows_none = ~mask.any(-1, keepdims=True)
    result: Array = mask | allows_none
    return result


def _to_array(tensor: Tensor) -> Array:
    if tensor.dtype is torch.bfloat16:  # NumPy has no such type.
        tensor = tensor.float()
    return tensor.numpy(force=True)
