"""The `callbacks` that a user gives to `train`, which need no base class and may have any few of the hooks."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...common.serializable import from_serializable, to_serializable
from .base import Callback, Progress

_INTERNAL_HOOKS = ("before_batch", "before_checkpoint", "after_training")


class UserCallbacks(Callback):
    """Passes the documented hooks on to each object that has them, in order, and saves those that have state."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        self._callbacks = list(callbacks)
        for callback in self._callbacks:
            _warn_of_internal_hooks(callback)

    def before_training(self, progress: Progress) -> None:
        for callback in self._having("before_training"):
            callback.before_training(progress)

    def after_update(self, progress: Progress, metrics: dict[str, Any]) -> None:
        for callback in self._having("after_update"):
            callback.after_update(progress, metrics)

    def after_checkpoint(self, progress: Progress, path: Path) -> None:
        for callback in self._having("after_checkpoint"):
            callback.after_checkpoint(progress, path)

    def _having(self, hook: str) -> list[Any]:
        return [callback for callback in self._callbacks if hasattr(callback, hook)]

    def state_dict(self) -> dict[str, Any]:
        return {name: to_serializable(callback.state_dict()) for name, callback in self._stateful().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A callback that the saved run did not have at the same position starts afresh."""
        for name, callback in self._stateful().items():
            if name in state:
                callback.load_state_dict(from_serializable(state[name]))

    def _stateful(self) -> dict[str, Any]:
        """By their names in a checkpoint, such as "0 SelfPlay"."""
        stateful = {}
        for position, callback in enumerate(self._callbacks):
            if hasattr(callback, "state_dict"):
                stateful[f"{position} {type(callback).__name__}"] = callback
        return stateful


def _warn_of_internal_hooks(callback: Any) -> None:
    for hook in _INTERNAL_HOOKS:
        is_inherited = getattr(type(callback), hook, None) is getattr(Callback, hook)
        if hasattr(callback, hook) and not is_inherited:
            warnings.warn(
                f"train() never calls {type(callback).__name__}.{hook}. "
                "A callback's hooks are before_training, after_update and after_checkpoint.",
                stacklevel=1,
            )
