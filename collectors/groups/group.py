"""What all env groups share: the arrays, the checks on them, episode totals and errors."""

from __future__ import annotations

import contextlib
import difflib
import pickle
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from ...specs import EnvSpecs
from ...specs.describe import layers
from ...specs.errors import BadDataError, EnvError, env_error
from ...specs.leaves import MASK, Array, Leaf
from ...specs.source import EnvSource
from ..layout import FILLER, IS_INIT, TERMINATED, TRUNCATED, Arrays, Ended, Layout
from .progress import CALL, ENV, Call, Progress

_LARGEST_REWARD = float(np.finfo(np.float32).max)


class Operation(NamedTuple):
    """A method call; or, if `kwargs` is None, a change of an attribute to `args[0]`, or with no `args` a read."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any] | None


class Description(NamedTuple):
    specs: EnvSpecs
    modules: set[str]


class Group(ABC):
    """Steps some envs with the actions in its arrays, and writes the results there.

    After a step, `("next", key)` holds its true result, and `key` what the policy acts on now: the
    two differ where an episode ended. Indices count from the group's first env.
    """

    ragged = False  # whether some steps are spent on resets; see FILLER

    def __init__(self, sources: Sequence[EnvSource], first: int, progress: Progress) -> None:
        self.sources, self.first, self.progress = sources, first, progress
        self.size = len(sources)
        self.envs: list[Any] = []

    @abstractmethod
    def start(self, seeds: Sequence[int], attrs: Sequence[Mapping[str, Any]]) -> list[Description]:
        """Build the envs, set their attributes and reset them. Return a description of each."""

    @abstractmethod
    def reseed(self, seeds: Sequence[int], attrs: Sequence[Mapping[str, Any]]) -> None:
        """Begin new episodes."""

    @abstractmethod
    def step(self) -> list[Ended]: ...

    @abstractmethod
    def targets(self, indices: Sequence[int]) -> list[Any]:
        """The objects that hold these envs' attributes."""

    @abstractmethod
    def save(self) -> list[dict[str, Any]]:
        """Return what `restore` needs for each env."""

    @abstractmethod
    def restore(
        self, saved: Sequence[dict[str, Any]], seeds: Sequence[int], attrs: Sequence[Mapping[str, Any]]
    ) -> dict[int, str]:
        """Bring the envs back. Return why, for each that had to begin a new episode from `seeds`."""

    def bind(self, layout: Layout, arrays: Arrays) -> None:
        """Take the arrays to write to. Subclasses write the first observations."""
        self.layout, self.arrays = layout, arrays
        self.has_mask = layout.specs._mask is not None
        self.leaves = [leaf for leaf in layout.observation if not (self.has_mask and leaf.key == MASK)]
        self.pairs = [(arrays[leaf.key], arrays["next", *leaf.key]) for leaf in layout.observation]
        floats = [leaf for leaf in self.leaves if leaf.dtype.kind == "f"]
        self._floats = [(leaf, arrays[leaf.key]) for leaf in floats]
        self._next_floats = [(leaf, arrays["next", *leaf.key]) for leaf in floats]
        self.terminated, self.truncated = arrays[TERMINATED][:, 0], arrays[TRUNCATED][:, 0]
        self.is_init, self.filler = arrays[IS_INIT][:, 0], arrays[FILLER]
        self.infos = [(key, arrays["next", "info", *key]) for key in layout.info_keys]
        # Totals are kept in float64, from the rewards as the env gave them.
        self.rewards = np.zeros((self.size, sum(leaf.size for leaf in layout.reward)))
        self.returns = np.zeros_like(self.rewards)
        parts = np.split(self.rewards, np.cumsum([leaf.size for leaf in layout.reward])[:-1], axis=1)
        self._reward_parts = [
            (arrays["next", *leaf.key].reshape(self.size, -1), part)
            for leaf, part in zip(layout.reward, parts, strict=True)
        ]
        self.clock = 0  # steps taken
        self.began = [0] * self.size  # the clock at each episode's start

    def finish_step(self) -> None:
        """Check what the step wrote, add up the rewards, and show the policy the new observations."""
        self._refuse_nan(self._next_floats)
        finite = np.abs(self.rewards) <= _LARGEST_REWARD
        if np.count_nonzero(finite) != finite.size:
            self._blame(~finite)
            raise BadDataError(
                f"reward is {self.rewards[~finite][0]}, but it should be a finite number that fits float32"
            )
        for target, part in self._reward_parts:
            target[...] = part
        self.returns += self.rewards
        self.clock += 1
        for current, following in self.pairs:
            current[...] = following

    def check_resets(self) -> None:
        self._refuse_nan(self._floats)

    def _refuse_nan(self, arrays: Sequence[tuple[Leaf, Array]]) -> None:
        for leaf, array in arrays:
            if np.count_nonzero(nan := np.isnan(array)):
                self._blame(nan)
                raise BadDataError(f"{leaf.name} holds NaN, but its space holds numbers")

    def _blame(self, bad: Array) -> None:
        self.progress.slots[ENV] = int(np.argwhere(bad)[0, 0])

    def end_episode(self, index: int, info: dict[str, Any], seed: int | None = None) -> Ended:
        total = self.returns[index]
        return_ = total.item() if total.size == 1 else total.copy()
        return Ended(self.first + index, return_, self.clock - self.began[index], info, seed)

    def begin_episode(self, index: int) -> None:
        self.returns[index] = 0
        self.began[index] = self.clock
        self.is_init[index] = True

    def fault(self, cause: Exception, call: str | None = None) -> EnvError:
        """Blame the env and call that were under way."""
        index = self.progress.slots[ENV]
        label = self.sources[index].label
        if isinstance(cause, BadDataError) and self.progress.slots[CALL] in (Call.RESET, Call.STEP):
            by_id = self.sources[index].factory is None
            cause = BadDataError(f"{cause}. Run " + (f'"rollspec check {label}".' if by_id else "check() on it."))
        return env_error(self.first + index, label, call or Call(self.progress.slots[CALL]).text, cause)

    def verify(self, indices: Sequence[int], operation: Operation) -> None:
        """Raise `AttributeError` unless each of these envs has the name."""
        for index, target in zip(indices, self.targets(indices), strict=True):
            if _owner(target, operation.name) is None:
                subject = f"env {self.first + index} ({self.sources[index].label})"
                raise AttributeError(_lacks(subject, target, operation.name))

    def operate(self, indices: Sequence[int], operation: Operation) -> list[Any]:
        results: dict[int, Any] = {}  # by target, since one vector env can stand for all its envs
        targets = self.targets(indices)
        for index, target in zip(indices, targets, strict=True):
            if id(target) not in results:
                self.progress.begin(Call.METHOD, index)
                try:
                    results[id(target)] = snapshot(perform(target, operation))
                except Exception as error:
                    call = f"setting {operation.name}" if operation.kwargs is None else f"{operation.name}()"
                    raise self.fault(error, call) from None
                if operation.args or (operation.kwargs is not None and _is_method(target, operation.name)):
                    self.note(index, operation)
        return [results[id(target)] for target in targets]

    def note(self, index: int, operation: Operation) -> None:  # noqa: B027
        """Told of each operation that succeeded."""

    def close(self) -> None:
        envs, self.envs = self.envs, []
        for env in envs:
            with contextlib.suppress(Exception):  # the others still need closing
                env.close()


def _owner(env: Any, name: str) -> Any:
    # Looked up statically first: a wrapper that forwards reads would not forward the write.
    owners = [layer for layer in layers(env) if name in dir(layer)]
    owners = owners or [layer for layer in layers(env) if hasattr(layer, name)][-1:]
    return owners[0] if owners else None


def _lacks(subject: str, env: Any, name: str) -> str:
    close = difflib.get_close_matches(name, {known for layer in layers(env) for known in dir(layer)}, 1)
    return f"{subject} and its wrappers have no attribute {name!r}." + (f" Did you mean {close[0]!r}?" if close else "")


def _is_method(env: Any, name: str) -> bool:
    return callable(getattr(_owner(env, name), name))


def copied(operation: Operation) -> Operation:
    """Raises if it could not be sent to a worker."""
    return Operation(*pickle.loads(cloudpickle.dumps(tuple(operation))))


def perform(env: Any, operation: Operation) -> Any:
    # Each env gets its own copy, as it would in a process of its own.
    name, args, kwargs = copied(operation)
    if (owner := _owner(env, name)) is None:
        raise BadDataError(_lacks("it", env, name))
    if kwargs is None:
        return setattr(owner, name, args[0]) if args else getattr(owner, name)
    member = getattr(owner, name)
    return member(*args, **kwargs) if callable(member) or args or kwargs else member


def set_attrs(env: Any, attrs: Mapping[str, Any]) -> None:
    if hasattr(type(core := [*layers(env)][-1]), "set_vector_attrs"):  # a vector env that is played as one env
        core.set_vector_attrs(attrs)
        return
    if any(_owner(env, name) is None for name in attrs):
        env.reset()  # which is where some envs first make an attribute
    for name, value in attrs.items():
        perform(env, Operation(name, (value,), None))


def snapshot(value: Any) -> Any:
    """A deep copy that can leave the process. What cannot be pickled becomes its `repr`."""
    if isinstance(value, dict):
        return {key: snapshot(item) for key, item in value.items()}
    if value is None or isinstance(value, int | float | str | np.generic):
        return value
    try:
        return pickle.loads(cloudpickle.dumps(value))
    except Exception:
        return repr(value)
