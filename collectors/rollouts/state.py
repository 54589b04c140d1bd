"""A rollout's state, the order for one batch, and the answer. All three are values, which nothing changes in place."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...common.keys import Values
from ...common.secrets import conceal
from ...common.serializable import from_serializable, to_serializable
from ...specs.leaves import Array
from ..batches.joining import as_tensor, join_envs
from ..batches.layout import Arrays
from ..batches.segment import Segment, segment_from_tuples
from ..batches.tensordicts import as_arrays
from ..inference.policy_copies import CopySettings


class RolloutState(NamedTuple):
    """All that a rollout goes on from, apart from its envs and its policy.

    This is what `BatchProducer` holds, what a worker is sent and sends back, and what is saved. A new field has to be
    saved (`to_dict`, `from_dict`), and advanced in one of two ways:

    - What follows from the steps is advanced in `LocalRollouts.result`, which may run in a worker. So it has to travel
      (`to_send`, `join`), and be taken over (`after`).
    - What counts batches that the user has got is advanced in `BatchProducer._next_segment`, and taken back in
      `BatchProducer.hand_over`.

    Attributes:
        seed: The collector's.
        frames: How many have been handed to the user.
        trajectory_counts: How many trajectories each env has begun.
        recurrent: The policy's recurrent state, with a row for each env. None stands for its initial state.
        batch_ahead: A batch that has been collected, but not yet handed to the user.
    """

    seed: int
    frames: int
    trajectory_counts: Array
    recurrent: Values | None = None
    batch_ahead: Segment | None = None

    @classmethod
    def initial(cls, seed: int, num_envs: int) -> RolloutState:
        return cls(seed=seed, frames=0, trajectory_counts=np.zeros(num_envs, np.int64))

    def to_send(self, rows: slice = slice(None)) -> RolloutState:
        """The part of some envs, in the form that is quickest to pickle. The batch ahead is never sent."""
        assert self.recurrent is not None
        recurrent = {key: value[rows].clone() for key, value in _as_tensors(self.recurrent).items()}
        return RolloutState(
            seed=self.seed,
            frames=self.frames,
            trajectory_counts=self.trajectory_counts[rows],
            recurrent=as_arrays(recurrent),
        )

    @classmethod
    def join(cls, parts: Sequence[RolloutState]) -> RolloutState:
        """The reverse of `to_send`."""
        trajectory_counts = np.concatenate([part.trajectory_counts for part in parts])
        recurrent = _as_tensors(join_envs([part.recurrent or {} for part in parts]))
        return cls(seed=parts[0].seed, frames=parts[0].frames, trajectory_counts=trajectory_counts, recurrent=recurrent)

    def after(self, result: RolloutResult) -> RolloutState:
        """Take over what the steps of a batch have changed. Every other field stays as it is."""
        return self._replace(
            trajectory_counts=result.state.trajectory_counts,
            recurrent=result.state.recurrent,
            batch_ahead=result.segment,
        )

    def recurrent_of(self, rows: slice, device: torch.device) -> Values:
        assert self.recurrent is not None
        return {key: as_tensor(value)[rows].to(device) for key, value in self.recurrent.items()}

    def to_dict(self) -> dict[str, Any]:
        """These keys are stored in users' checkpoints. A key that is added needs a default in `from_dict`."""
        data = {
            "seed": self.seed,
            "frames": self.frames,
            "trajectories": self.trajectory_counts.tolist(),
            "recurrent_state": to_serializable(self.recurrent) if self.recurrent else None,
        }
        if self.batch_ahead is not None:
            # An object in a final info that only pickle could store becomes its `repr`.
            episodes = to_serializable(self.batch_ahead.episode_tuples(), repr)
            data["ahead"] = conceal([to_serializable(self.batch_ahead.values), episodes])
        return data

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> RolloutState:
        recurrent = None
        if data["recurrent_state"]:
            recurrent = {key: value.clone() for key, value in data["recurrent_state"].items()}
        batch_ahead = None
        if "ahead" in data:
            batch_ahead = segment_from_tuples(*from_serializable(data["ahead"]))
        return cls(
            seed=data["seed"],
            frames=data["frames"],
            trajectory_counts=np.array(data["trajectories"], np.int64),
            recurrent=recurrent,
            batch_ahead=batch_ahead,
        )


def _as_tensors(values: Values) -> Values:
    return {key: as_tensor(value) for key, value in values.items()}


class ActingOptions(NamedTuple):
    """How the policy is to act.

    Attributes:
        exploration: The name of one of TorchRL's `ExplorationType`s.
        init_random_frames: A batch that begins before this many frames has random actions.
        in_halves: Act for half of the workers' envs while the other half steps.
        cuda_graph: Run the policy as a CUDA graph.
    """

    exploration: str | None = "RANDOM"
    init_random_frames: int = 0
    in_halves: bool = False
    cuda_graph: bool = False


class RolloutJob(NamedTuple):
    """The order for one batch. It has all that the batch depends on but the envs, so any worker could carry it out.

    Attributes:
        policy: None gives random actions.
        policy_version: Changes when the user replaces the policy. Steps that the old one has taken ahead are dropped.
        copy_settings: Given if the policy is a worker's copy of the caller's.
        choose_actions: Called in the policy's place, if a subclass of `Rollout` overrides that method.
        out: Arrays that the rows may be written to, which saves a copy.
    """

    state: RolloutState
    num_steps: int
    options: ActingOptions = ActingOptions()
    policy: Any = None
    policy_version: int = 0
    copy_settings: CopySettings | None = None
    choose_actions: Callable[[Any], Any] | None = None
    out: Arrays | None = None


class RolloutResult(NamedTuple):
    """A batch, the state after it, and the `description` of the `Forward` that acted.

    The state's `frames` are still those of the job, since the batch has not been handed to the user.
    """

    state: RolloutState
    segment: Segment
    how_policy_ran: str
