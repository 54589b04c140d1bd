"""What a rollout has in common with rollouts in workers: a policy, counters, episodes and saved state."""

from __future__ import annotations

import contextlib
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..common.arguments import suggestion, whole_number
from ..common.files import check_format
from ..common.migrations.collector_state import upgrade_collector_state
from ..common.serializable import from_serializable, to_serializable
from ..common.transform_statistics import STATISTICS
from ..common.weights import load_weights, weights_of
from ..specs import EnvSpecs
from ..specs.env_specs import leaves_of
from .batches.joining import widen_gaps
from .batches.layout import IS_INIT
from .batches.segment import Episode, Segment, episodes_of, plain_segment
from .batches.tensordicts import to_tensordict
from .env_groups.shard import Seeding
from .parallel.env_workers import ANYONE, EnvWorkers
from .parallel.saving import check_state, envs_state, load_envs
from .runner import PolicyRunner

if TYPE_CHECKING:
    from tensordict import TensorDict

STATE_VERSION = 1


class Sampler(ABC):
    _pools_statistics = True
    _ahead: Segment | None = None  # the next batch, if it has been collected already

    def __init__(self, envs: EnvWorkers, policy: Any, seed: int, device: Any, exploration_type: Any) -> None:
        self._envs, self._seed, self._token = envs, seed, object()
        self.episodes: list[Episode] = []  # those that finished in the last batch
        self._frames = self._random_frames = 0
        self._drive(epoch=0)
        self._runner = PolicyRunner(None, envs.specs, seed=seed, device=device, exploration_type=exploration_type)
        self._begun = np.zeros(len(envs.share), np.int64)  # each env's trajectories so far
        self._info_shapes: dict[Any, Any] = {}
        self._unseen = list(envs.share.info_keys)
        self.policy = policy

    @property
    def policy(self) -> Any:
        """Each batch uses it as it is then. Setting another starts its recurrent state at zero; episodes go on."""
        return self._runner.policy

    @policy.setter
    def policy(self, policy: Any) -> None:
        if policy is not self._runner.policy:
            self._drop_ahead()
            self._runner.policy = policy
            self._discontinue()

    @property
    def specs(self) -> EnvSpecs:
        """The specs of one env."""
        return self._envs.specs

    @property
    def seed(self) -> int:
        return self._seed

    def _discontinue(self) -> None:  # noqa: B027
        """Steps that were taken ahead of a batch are no longer of use."""

    def _drive(self, epoch: int | None = None) -> None:
        """Begin new episodes, unless the envs are as we, or a seeding of ours, left them."""
        if (envs := self._envs).driver is not self._token:
            envs.wait()
            if envs.driver is not ANYONE or envs.seed != self._seed:
                envs.reseed(Seeding(self._seed, max(envs.epochs) + 1 if epoch is None else epoch))
            envs.driver = self._token
            self._discontinue()
        elif envs.pool.closed:
            envs.wait()

    def _reseed(self, seed: int) -> None:
        self._drop_ahead()
        self._envs.reseed(Seeding(seed))
        self._seed = seed

    @abstractmethod
    def _fill(self, steps: int) -> Segment: ...

    def _await_ahead(self) -> None:  # noqa: B027
        """If a batch has been begun ahead, wait for it and keep it as `_ahead`."""

    def _drop_ahead(self) -> None:
        self._await_ahead()
        if self._ahead is not None:
            self._ahead, self._envs.driver = None, None

    @contextlib.contextmanager
    def _interrupting_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._ahead = None
            self._envs.interrupt()  # to go on from here would leave a hole in the data
            raise

    def _segment(self, steps: int) -> Segment:
        self._await_ahead()
        self._drive()
        if self._ahead is not None and self._ahead.values[IS_INIT].shape[1] != steps:
            self._drop_ahead()
            self._drive()
        segment, self._ahead = self._ahead, None
        if segment is None:
            with self._interrupting_on_error():
                self._envs.follow_caller()
                segment = self._fill(steps)
                self._share_statistics()
        self._frames += steps * self._envs.share.total
        return segment

    def _share_statistics(self) -> None:
        if self._pools_statistics and (statistics := self._envs.pool_statistics()) is not None:
            self._attach(statistics)

    def _attach(self, statistics: Any) -> None:
        """The policy is of no use without them, so `evaluate` looks for them there."""
        with contextlib.suppress(AttributeError):
            self.policy.env_statistics = statistics

    def collect(self, steps: int) -> TensorDict:
        """Return the next `[num_envs, steps]` batch, which is yours to keep. `episodes` has those that ended in it.

        If it is interrupted, as by Ctrl-C, its rows are dropped, and the next batch begins new episodes.

        Raises:
            EnvError: An env raised, died, hung or returned bad data.
        """
        steps = steps if type(steps) is int and steps > 0 else whole_number("steps", steps, 1)
        segment, device = self._segment(steps), self._runner._device
        self.episodes = episodes_of(segment, specs := self._runner._layout.specs)
        if self._envs.share.info_keys:
            self._check_infos(segment.values, first=self._frames == steps * self._envs.share.total)
        shape = len(self._begun), steps
        return to_tensordict(segment.values, shape, leaves_of(specs).groups, None if device.type == "cpu" else device)

    def _check_infos(self, values: dict[Any, Any], first: bool) -> None:
        for key in [key for key in values if key[:2] == ("next", "info")]:
            if values[key].ndim > 2:
                self._info_shapes[key] = values[key].shape[2:]
            elif key in self._info_shapes:  # a new worker has yet to see it
                values[key] = widen_gaps(key, np.asarray(values[key]), self._info_shapes[key])
        if self._unseen and (first or self.episodes):
            self._warn_of_unseen(patient=not self.episodes)

    def _warn_of_unseen(self, patient: bool = False) -> None:
        """Some entries come only at an episode's end, so until one has ended only a likely misspelling is named."""
        missing, seen = zip(*self._envs.info_names(), strict=True)
        names = sorted(set().union(*seen))
        self._unseen = [key for key in self._unseen if all(key in keys for keys in missing)]
        for key in list(self._unseen):
            if (close := suggestion(name := ".".join(key), names)) or not patient:
                self._unseen.remove(key)
                warnings.warn(
                    f"info_keys names {name!r}, which no step's info has had, so it is all NaN. They had: "
                    f"{', '.join(names) or 'nothing'}.{close}",
                    stacklevel=4,
                )

    def state_dict(self) -> dict[str, Any]:
        """Return all that is needed to go on in mid-episode, as data that loads with `weights_only=True`."""
        self._await_ahead()
        self._drive()
        policy = self.policy
        return {
            "format": "rollspec-collector",
            "version": STATE_VERSION,
            **envs_state(self._envs, self._extra_states()),
            **({} if self._ahead is None else {"ahead": plain_segment(self._ahead)}),
            "frames": self._frames,
            "trajectories": self._begun.tolist(),
            "recurrent_state": to_serializable(self._runner._current_state(len(self._begun))) or None,
            "policy": to_serializable(weights_of(policy)) if isinstance(policy, torch.nn.Module) else None,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from `state_dict()`, the policy's weights included, by replaying each env's episode.

        An env that does not arrive where it was begins a new episode, with a warning.
        """
        state = check_format(dict(state_dict), "this state", "rollspec-collector", STATE_VERSION)
        state = upgrade_collector_state(state)
        self._await_ahead()
        check_state(self._envs, state)
        if state["policy"] and self.policy is None:
            raise ValueError("the state holds a policy's weights, which would be lost. Call set_policy before loading.")
        if state["policy"] is not None and isinstance(self.policy, torch.nn.Module):
            load_weights(self.policy, state["policy"])
        self._seed, self._frames, self.episodes = state["seed"], state["frames"], []
        self._begun = np.array(state["trajectories"], np.int64)
        recurrent, device = state["recurrent_state"], self._runner._device
        self._runner._state = recurrent and {key: value.to(device, copy=True) for key, value in recurrent.items()}
        self._load_extra_states(load_envs(self._envs, state, self._frames)[1])
        self._ahead = Segment(*from_serializable(state["ahead"])) if "ahead" in state else None
        if STATISTICS in self._envs.attrs[0]:
            self._attach(self._envs.attrs[0][STATISTICS])

    def _extra_states(self) -> list[Any]:
        return []

    def _load_extra_states(self, states: list[Any]) -> None:  # noqa: B027
        pass
