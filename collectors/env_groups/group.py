"""What all env groups share: the arrays, the checks on them, episode totals, reports and errors."""

from __future__ import annotations

import contextlib
import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from ...specs import EnvSpecs
from ...specs.env_specs import leaves_of
from ...specs.errors import BadDataError, EnvError, env_error
from ...specs.leaves import MASK, Array, Leaf
from ..batches.copying import snapshot
from ..batches.layout import IS_INIT, NEEDS_RESET, RETURNS, REWARDS, TERMINATED, TRUNCATED, Arrays, Layout
from ..batches.masks import MaskWriter
from ..batches.observations import not_finite_error
from ..processes.heartbeat import CALL, ITEM, RUNNING, Heartbeat
from .attributes import EnvCommand, lacks, owner_of, perform
from .infos import Columns, InfoPicker
from .shard import EnvShard

SAME_STEP, NEXT_STEP, DISABLED = MODES = AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED
_LARGEST = float(np.finfo(np.float32).max)


class Call(IntEnum):
    STARTUP, CONSTRUCTOR, ATTRIBUTES, FIRST_RESET = range(4)
    RESET, STEP, POLICY, METHOD = range(RUNNING, RUNNING + 4)

    @property
    def text(self) -> str:
        starting = ["start-up", "constructor", "setting its attributes", "reset()"]
        return dict(zip(Call, [*starting, "reset()", "step()", "the policy", "a call between steps"], strict=True))[
            self
        ]


class EnvMetadata(NamedTuple):
    """What a group says of each env. Only a reset shows an action mask, so the specs are final after the first."""

    specs: EnvSpecs
    modules: set[str]  # that the env comes from
    modes: tuple[AutoresetMode, ...] = MODES  # in which it can step
    render: tuple[Any, dict[str, Any]] = (None, {})  # its `render_mode` and `metadata`
    warning: str | None = None
    has_statistics: bool = False  # in a transform
    shares_nothing: bool = False  # with other envs in its process, as the env itself declares


Ended = tuple[int, Any, int, dict[str, Any], int | None]  # an episode's env, return, length, final info and seed
Begun = tuple[int, int, int, Any, Any]  # an episode's env, and what `Journal.begin` takes


class Group(ABC):
    """Steps some envs with the actions in its arrays, and writes the results there.

    After a step, `("next", key)` holds its true result, and `key` what the policy acts on now: the two differ
    where an env was reset. Indices count from the group's first env, except in what it reports.
    """

    def __init__(self, share: EnvShard, progress: Heartbeat) -> None:
        self.share, self.first, self.size, self.progress = share, share.first, len(share), progress
        self.envs: list[Any] = []
        self.bound = False
        self.picker = InfoPicker(share.info_keys, self.size) if share.info_keys else None
        # What has happened since the last report. Whole infos are kept only while `infos` is not None.
        self.ended: list[Ended] = []
        self.begun: list[Begun] = []
        self.infos: Columns | None = None

    @abstractmethod
    def build(self, seeds: Sequence[int], attrs: Sequence[Mapping[str, Any]]) -> None:
        """Build the envs anew, and set their attributes."""

    @abstractmethod
    def describe(self) -> list[EnvMetadata]: ...

    @abstractmethod
    def reset(self, seeds: Mapping[int, int | None], options: Mapping[str, Any] | None = None) -> None:
        """Reset these envs. Until `bind`, their observations are kept for it."""

    @abstractmethod
    def step(self, mode: AutoresetMode, actions: Arrays) -> None: ...

    @abstractmethod
    def targets(self, indices: Sequence[int]) -> list[Any]:
        """The objects that hold these envs' attributes."""

    @abstractmethod
    def restore(
        self, saved: Sequence[dict[str, Any]], seeds: Sequence[int], attrs: Sequence[Mapping[str, Any]]
    ) -> dict[int, str]:
        """Bring the envs back from their journal. Return why, for each that had to begin a new episode from `seeds`."""

    def reseed(self, seeds: Sequence[int], attrs: Sequence[Mapping[str, Any]]) -> None:
        self.reset(dict(enumerate(seeds)))

    def generators(self) -> list[Any]:
        """The state of each env's random generators."""
        return [None] * self.size

    def options(self, given: Mapping[str, Any] | None) -> dict[str, Any]:
        """The keywords for a reset. Each env gets options of its own, since some change them."""
        if given is None and self.share.reset_options is None:
            return {}
        return {"options": copy.deepcopy({**(self.share.reset_options or {}), **(given or {})})}

    def bind(self, layout: Layout, arrays: Arrays) -> None:
        """Take the arrays to write to. Subclasses write the first observations."""
        self.layout, self.arrays, self.bound = layout, arrays, True
        self.masks = MaskWriter(layout, arrays)
        self.has_mask = leaves_of(layout.specs).mask is not None
        self.watch([leaf for leaf in layout.observation if not (self.has_mask and leaf.key == MASK)])
        self.terminated, self.truncated = arrays[TERMINATED][:, 0], arrays[TRUNCATED][:, 0]
        self.is_init, self.over = arrays[IS_INIT][:, 0], arrays[NEEDS_RESET]
        self.rewards, self.returns = arrays[REWARDS], arrays[RETURNS]
        parts = np.split(self.rewards, np.cumsum([leaf.size for leaf in layout.reward])[:-1], axis=1)
        self._reward_parts = [
            (arrays["next", *leaf.key].reshape(self.size, -1), part)
            for leaf, part in zip(layout.reward, parts, strict=True)
        ]
        paid = {leaf.key for leaf in leaves_of(layout.specs).returned_rewards}
        self._paid = np.flatnonzero([leaf.key in paid for leaf in layout.reward for _ in range(leaf.size)])
        self.clock = 0  # steps taken
        self.began = [0] * self.size  # the clock at each episode's start

    def watch(self, leaves: Sequence[Leaf]) -> None:
        """These are the leaves of the observation that the group writes and checks."""
        self.leaves, arrays = leaves, self.arrays
        keys = [*(leaf.key for leaf in leaves), *[MASK] * self.has_mask]
        self._pairs = [(arrays[key], arrays["next", *key]) for key in keys]
        floats = [leaf for leaf in leaves if leaf.dtype.kind == "f"]
        self._floats = [(leaf, arrays[leaf.key]) for leaf in floats]
        self._next_floats = [(leaf, arrays["next", *leaf.key]) for leaf in floats]

    def finish_step(self) -> None:
        """Check what the step wrote, add up the rewards, and show the policy the new observations."""
        self._check_finite(self._next_floats)
        finite = np.abs(self.rewards) <= _LARGEST
        if np.count_nonzero(finite) != finite.size:
            self._blame(~finite)
            raise BadDataError(
                f"reward is {self.rewards[~finite][0]}, but it should be a finite number that fits float32"
            )
        for target, part in self._reward_parts:
            target[...] = part
        self.returns += self.rewards
        self.clock += 1
        self.is_init.fill(False)
        for current, following in self._pairs:
            current[...] = following

    def refuse_late_mask(self) -> None:
        """For a step that gave a mask, though the specs have none."""
        if self.infos is None and MASK not in self.share.info_keys:
            raise BadDataError(
                'its info has an action_mask, which no policy would obey. Return info["action_mask"] from reset() too'
            )

    def check_resets(self) -> None:
        self._check_finite(self._floats)

    def _check_finite(self, arrays: Sequence[tuple[Leaf, Array]]) -> None:
        for leaf, array in arrays:
            finite = np.isfinite(array) if array.dtype == leaf.dtype else np.abs(array) <= _LARGEST
            if np.count_nonzero(finite) != finite.size:
                self._blame(~finite)
                error, agents = not_finite_error(leaf, array[~finite][0]), self.layout.specs.groups.get(leaf.key[0])
                raise BadDataError(f"agent {agents[np.argwhere(~finite)[0, 1]]!r}: {error}") if agents else error

    def _blame(self, bad: Array) -> None:
        self.progress.slots[ITEM] = int(np.argwhere(bad)[0, 0])

    def end_episode(self, index: int, info: dict[str, Any], seed: int | None = None) -> None:
        return_ = self.returns.item(index, self._paid[0]) if len(self._paid) == 1 else self.returns[index, self._paid]
        self.ended.append((self.first + index, return_, self.clock - self.began[index], info, seed))

    def await_reset(self, index: int) -> None:
        self.over[index] = True
        if self.has_mask:
            self.arrays[MASK][index] = True  # the action will be ignored, but one must be possible

    def begin_episode(self, index: int) -> None:
        self.returns[index] = 0
        self.began[index] = self.clock
        self.is_init[index], self.over[index] = True, False

    @contextlib.contextmanager
    def blaming(self) -> Iterator[None]:
        try:
            yield
        except (EnvError, BatchSizeError):
            raise
        except Exception as error:
            raise self.fault(error) from None

    def fault(self, cause: Exception, call: str | None = None) -> EnvError:
        """Blame the env and call that were under way."""
        index = self.progress.slots[ITEM]
        source = self.share.sources[index]
        if isinstance(cause, BadDataError) and self.progress.slots[CALL] in (Call.RESET, Call.STEP):
            mend = f'"rollspec check {source.label}".' if source.factory is None else "check() on it."
            cause = cause if self.share.borrowed else BadDataError(f"{cause}. Run {mend}")
        return env_error(self.first + index, source.label, call or Call(self.progress.slots[CALL]).text, cause)

    def verify(self, operations: Mapping[int, EnvCommand]) -> None:
        """Raise `AttributeError` unless each of these envs has the name."""
        for (index, operation), target in zip(operations.items(), self.targets(list(operations)), strict=True):
            if owner_of(target, operation.name) is None:
                subject = f"env {self.first + index} ({self.share.sources[index].label})"
                raise AttributeError(lacks(subject, target, operation.name))

    def perform(self, operations: Mapping[int, EnvCommand]) -> dict[int, tuple[Any, bool] | EnvError]:
        """Give each env's result and whether it may have changed, up to the first error."""
        results: dict[int, Any] = {}
        by_target: dict[int, Any] = {}  # since one vector env can stand for all its envs
        for (index, operation), target in zip(operations.items(), self.targets(list(operations)), strict=True):
            if id(target) not in by_target:
                self.progress.begin(Call.METHOD, index)
                try:
                    value, changed = perform(target, operation)
                except Exception as error:
                    call = f"setting {operation.name}" if operation.sets else f"{operation.name}()"
                    return results | {self.first + index: self.fault(error, call)}
                by_target[id(target)] = snapshot(value), changed
            results[self.first + index] = by_target[id(target)]
        return results

    def close(self) -> None:
        envs, self.envs = self.envs, []
        for env in () if self.share.borrowed else envs:
            with contextlib.suppress(Exception):  # the others still need closing
                env.close()


class BatchSizeError(ValueError):
    """A function builds `size` envs at a time, and its share is not a multiple of that."""

    def __init__(self, message: str, size: int = 1) -> None:
        super().__init__(message)
        self.size = size
