"""The `callbacks` that a user gives to `train`, which need no base class and may have any few of the hooks."""

from __future__ import annotations

import inspect
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...common.serializable import from_serializable, to_serializable
from .base import BuiltInCallback, Callback, Progress

_HOOKS = [name for name in vars(Callback) if not name.startswith("_")]
_LIST_OF_HOOKS = f"A callback is an object with any of the hooks {', '.join(_HOOKS)}."
_LOOKS_LIKE_A_HOOK = re.compile(r"(before|after|_?on)_")
_STOPPED = "stopped"  # Its key in a checkpoint, beside the callbacks' own states.


class UserCallbacks(BuiltInCallback):
    """Passes each hook on to the objects that have it, in order, and saves those that have state.

    Args:
        evaluates: Whether the run has evaluations before its checkpoints.

    Raises:
        TypeError: A hook does not take the arguments that it would be given.
    """

    def __init__(self, callbacks: Sequence[Any], evaluates: bool) -> None:
        self._callbacks = list(callbacks)
        for callback in self._callbacks:
            _check_arguments(callback)
            _warn_of_unused_methods(callback, evaluates)

    def before_training(self, progress: Progress) -> None:
        for callback in self._having("before_training"):
            callback.before_training(progress)
        for callback in self._having("state_dict"):
            _check_can_be_saved(callback)

    def after_update(self, progress: Progress, metrics: dict[str, Any]) -> None:
        for callback in self._having("after_update"):
            callback.after_update(progress, metrics)

    def after_evaluation(self, progress: Progress, metrics: dict[str, Any]) -> None:
        for callback in self._having("after_evaluation"):
            callback.after_evaluation(progress, metrics)

    def after_checkpoint(self, progress: Progress, path: Path) -> None:
        for callback in self._having("after_checkpoint"):
            callback.after_checkpoint(progress, path)

    def _having(self, method: str) -> list[Any]:
        return [callback for callback in self._callbacks if _has(callback, method)]

    def state_dict(self, progress: Progress) -> dict[str, Any]:
        state = {}
        for name, callback in self._by_name().items():
            if _has(callback, "state_dict"):
                state[name] = to_serializable(callback.state_dict())
        if progress.stop_requested:
            state[_STOPPED] = self._conditions(progress)
        return state

    def load_state_dict(self, state: Mapping[str, Any], progress: Progress) -> None:
        """A callback that the saved run did not have at the same position starts afresh."""
        for name, callback in self._by_name().items():
            if name in state and _has(callback, "load_state_dict"):
                callback.load_state_dict(from_serializable(state[name]))

        if state.get(_STOPPED) == self._conditions(progress):
            progress.stop()
            warnings.warn(
                f"a callback has ended this run at {progress.frames:,} frames. "
                "To train on, resume it without that callback, or with other total_frames.",
                stacklevel=1,
            )

    def _conditions(self, progress: Progress) -> dict[str, Any]:
        """A run that a callback has stopped stays stopped for as long as these are the same."""
        return {"callbacks": list(self._by_name()), "total_frames": progress.collector.total_frames}

    def _by_name(self) -> dict[str, Any]:
        """By their names in a checkpoint, such as "0 SelfPlay"."""
        return {f"{position} {type(callback).__name__}": callback for position, callback in enumerate(self._callbacks)}


def _has(callback: Any, method: str) -> bool:
    """A hook that is only inherited from `Callback` does not count."""
    found = getattr(callback, method, None)
    is_inherited = method in _HOOKS and getattr(found, "__func__", None) is getattr(Callback, method)
    return found is not None and not is_inherited


def _name_of(callback: Any) -> str:
    return str(getattr(callback, "__name__", type(callback).__name__))


def _check_arguments(callback: Any) -> None:
    for hook in _HOOKS:
        if not _has(callback, hook):
            continue
        _, *parameters = inspect.signature(getattr(Callback, hook)).parameters
        try:
            inspect.signature(getattr(callback, hook), follow_wrapped=False).bind(*parameters)
        except TypeError:
            name = _name_of(callback)
            if isinstance(callback, type):
                raise TypeError(f"the callback {name} is a class. Give an object of it: {name}().") from None
            raise TypeError(f"{name}.{hook} must take ({', '.join(parameters)})") from None


def _warn_of_unused_methods(callback: Any, evaluates: bool) -> None:
    name = _name_of(callback)
    unknown_hooks = [method for method in dir(callback) if _is_unknown_hook(callback, method)]
    if unknown_hooks:
        warnings.warn(f"train() never calls {name}.{', '.join(unknown_hooks)}. {_LIST_OF_HOOKS}", stacklevel=1)
    elif not any(_has(callback, method) for method in [*_HOOKS, "state_dict"]):
        warnings.warn(f"train() never calls the callback {name}. {_LIST_OF_HOOKS}", stacklevel=1)

    if _has(callback, "after_evaluation") and not evaluates:
        warnings.warn(f"{name}.after_evaluation is never called, since the evaluation has episodes=0", stacklevel=1)
    if _has(callback, "state_dict") != _has(callback, "load_state_dict"):
        warnings.warn(f"{name} needs both state_dict and load_state_dict, or a resume starts it afresh", stacklevel=1)


def _is_unknown_hook(callback: Any, method: str) -> bool:
    if method in _HOOKS or not _LOOKS_LIKE_A_HOOK.match(method):
        return False
    return callable(inspect.getattr_static(callback, method, None)) and not _calls_it_itself(callback, method)


def _calls_it_itself(callback: Any, method: str) -> bool:
    """Whether a method of its class has that name in its code, as in `self.on_solved()`."""
    functions = inspect.getmembers_static(type(callback), inspect.isfunction)
    return any(method in function.__code__.co_names for name, function in functions if name != method)


def _check_can_be_saved(callback: Any) -> None:
    try:
        state = callback.state_dict()
    except Exception:
        return  # It may have no state until its first batch.
    try:
        to_serializable(state)
    except TypeError as error:
        raise TypeError(f"{_name_of(callback)}.state_dict() cannot go into a checkpoint: {error}") from None
