"""The replay buffer of an `OffPolicyAlgorithm`: it takes the collector's batches, and gives minibatches."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Composite, NonTensor, TensorSpec

from ....common.arguments import whole_number
from ....common.files import check_format
from ....common.keys import Array, Key, Values, as_key
from ....common.machine import usable_memory
from ....common.migrations.replay_buffer import Version1Transitions, is_version_1
from ....specs import EnvSpecs
from ..minibatches import split_by_size
from .n_step import join_steps, stored_outcomes
from .transition_storage import FORMAT, VERSION, TransitionStorage, share_of_storages

if TYPE_CHECKING:
    from ....collectors import MultiSyncCollector

_MAX_DRAW_BYTES = 4 * 2**20  # Minibatches are drawn several at a time, which is quicker, up to this size in all.
_NEXT_MASK = ("next", "action_mask")


class ReplayBuffer:
    """The latest `capacity` transitions, sampled uniformly. They stay in main memory, whatever the loss's device.

    Args:
        specs: The env's.
        capacity: In frames.
        n_steps: A sampled transition spans this many of its env's steps, or fewer where its episode goes no further.
            Above 1, its reward is their discounted sum, and `steps_to_next_obs` is their number.

    Attributes:
        num_frames: How many frames were ever added, including those that have been dropped since.
    """

    def __init__(self, specs: EnvSpecs, capacity: int, *, n_steps: int = 1) -> None:
        capacity = whole_number("buffer_size", capacity, 1)
        self.n_steps = whole_number("n_steps", n_steps, 1)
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

    def __len__(self) -> int:
        return self._storage.count

    def attach_collector(self, collector: MultiSyncCollector) -> None:
        """Look at the collector whose batches will come. `train` calls this, and a plain buffer needs nothing of it."""

    def add(self, batch: TensorDictBase) -> None:
        """Store a batch of shape `[num_envs, steps]`, or a flat one. The same env must be in the same row each time."""
        transitions = {}
        for key, batch_key in self._batch_keys.items():
            transitions[key] = _to_array(batch[batch_key].flatten(0, batch.ndim - 1))
        if _NEXT_MASK in transitions:
            transitions[_NEXT_MASK] = _allow_all_where_none(transitions[_NEXT_MASK])
        num_envs = len(batch) if batch.ndim > 1 else 1
        self._storage.extend(transitions, num_envs, is_first=_first_steps(batch))
        self.num_frames += batch.numel()

    def sample(
        self,
        num_minibatches: int,
        minibatch_size: int,
        *,
        gamma: float,
        fraction_done: float = 0.0,
        device: torch.device | str = "cpu",
    ) -> Iterator[Values]:
        """Yield minibatches, drawn with replacement. Each has tensors by tuples of names, such as `("next", "reward")`.

        Args:
            gamma: The discount, for `n_steps`.
            fraction_done: The share of the run so far, for a buffer that changes how it draws.
        """
        for count in self._draw_sizes(num_minibatches, minibatch_size, at_most=num_minibatches):
            rows = torch.randint(self._storage.count, [count * minibatch_size]).numpy()
            yield from split_by_size(to_tensors(self._transitions_at(rows, gamma), device), minibatch_size)

    def _draw_sizes(self, num_minibatches: int, minibatch_size: int, at_most: int) -> Iterator[int]:
        """Yield how many minibatches to draw together, until there are enough."""
        if num_minibatches > 0 and self._storage.count == 0:
            raise ValueError("the replay buffer is empty. Add a batch before sampling.")
        minibatch_bytes = 2 * self._row_bytes * minibatch_size  # A sample has the next observation too.
        max_per_draw = max(1, min(at_most, _MAX_DRAW_BYTES // minibatch_bytes))
        for num_drawn in range(0, num_minibatches, max_per_draw):
            yield min(max_per_draw, num_minibatches - num_drawn)

    def _transitions_at(self, rows: Array, gamma: float) -> dict[Key, Array]:
        if self.n_steps == 1:
            return self._storage.read(rows)
        return join_steps(self._storage, rows, self.n_steps, gamma, functools.partial(stored_outcomes, self._storage))

    def state_dict(self) -> dict[str, Any]:
        """Return the stored transitions, as data that loads with `weights_only=True`."""
        return {"frames": self.num_frames, **self._storage.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the transitions with those of `state_dict()`. A smaller buffer keeps the latest."""
        self.num_frames = state["frames"]
        self._storage = TransitionStorage(self._observation_keys, self._storage.capacity)
        if "format" in state:
            self._storage.load_state_dict(check_format(state, "this replay buffer", FORMAT, VERSION))
        elif is_version_1(state):
            self._storage.refill(Version1Transitions(state, self._batch_keys, _to_array))
        else:
            warnings.warn("best.pt has no replay buffer, so training goes on with an empty one", stacklevel=1)


# A class of buffer or a partial of one. It is called with the specs, the capacity, and any `n_steps` above 1.
BufferFactory = Callable[..., ReplayBuffer]


def to_tensors(transitions: Mapping[Key, Array], device: torch.device | str) -> Values:
    return {key: torch.from_numpy(array).to(device) for key, array in transitions.items()}


def without_transitions(state: Any) -> Any:
    """A `ReplayBuffer`'s `state_dict` with only its count of frames. Anything else is returned as it is."""
    if isinstance(state, Mapping) and state.get("format") == FORMAT:
        return {"frames": state["frames"]}
    return state


def share_of_states(states: Sequence[Any], index: int, num_shares: int) -> Any:
    """Return a `state_dict` with an equal share of these ones' transitions. Any priorities are left out."""
    first = states[0]
    if not isinstance(first, Mapping) or "frames" not in first:
        return first  # It is not one of our buffers'.
    num_frames = sum(state["frames"] for state in states) // num_shares
    if first.get("format") != FORMAT:
        return {**first, "frames": num_frames}
    checked = [check_format(state, "this replay buffer", FORMAT, VERSION) for state in states]
    return {"frames": num_frames, **share_of_storages(checked, index, num_shares).state_dict()}


def _tensor_specs(composite: Composite) -> dict[Key, TensorSpec]:
    leaves = composite.items(include_nested=True, leaves_only=True)
    return {as_key(key): spec for key, spec in leaves if not isinstance(spec, NonTensor)}


def _batch_keys(observation_keys: list[Key], action_keys: list[Key], reward_key: Key) -> dict[Key, Key]:
    """Map each key of a stored transition to its key in a batch. Only the reward's can differ."""
    next_keys = [("next", *key) for key in [*observation_keys, ("done",), ("terminated",)]]
    batch_keys = {key: key for key in [*observation_keys, *action_keys, *next_keys]}
    batch_keys["next", "reward"] = ("next", *reward_key)
    return batch_keys


def _first_steps(batch: TensorDictBase) -> Array:
    """Mark the frames that do not go on from the one before, as after an interruption, which may set no `done`."""
    is_first = np.zeros(batch.numel(), bool)
    is_init = batch.get("is_init", None)
    if is_init is not None:
        is_first |= _to_array(is_init).reshape(batch.numel(), -1).any(axis=1)
    trajectories = batch.get(("collector", "traj_ids"), None)
    if trajectories is not None and batch.ndim == 1:  # It may hold one env after another.
        is_first[1:] |= np.diff(_to_array(trajectories).ravel()) != 0
    return is_first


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
