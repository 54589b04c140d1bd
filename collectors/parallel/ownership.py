"""Who knows the envs' current episodes, and so may step them on.

A `VectorEnv` and any number of `Rollout`s may take turns with the same envs. Whoever finds that it is not the owner has
missed some steps, and has to begin new episodes.
"""

from __future__ import annotations

import threading

_NOBODY = object()


class Ownership:
    """A user of the envs is known by a token, which is any object of its own.

    Attributes:
        lock: Held by each public method that uses the envs, so that a second thread waits.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._owner: object | None = _NOBODY

    def is_held_by(self, token: object) -> bool:
        return self._owner is token

    @property
    def is_free(self) -> bool:
        """Whether the envs have just been seeded or restored, so that anyone may go on from there."""
        return self._owner is None

    def claim(self, token: object) -> None:
        self._owner = token

    def set_free(self) -> None:
        self._owner = None

    def revoke(self) -> None:
        """The envs have taken steps that nobody has seen, or have never been reset."""
        self._owner = _NOBODY
