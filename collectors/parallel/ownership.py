"""Who knows the envs' current episodes, and so may step them on.

A `VectorEnv` and any number of `Rollout`s may take turns with the same envs. Whoever finds that it is not the owner has
missed some steps, and has to begin new episodes.
"""

from __future__ import annotations

import threading

# These stand in for a user's token.
_ANYONE = object()
_NOBODY = object()


class Ownership:
    """The right to step some envs on. A user of the envs is known by a token, which is any object of its own.

    | the holder is | after      | since                                                                |
    |---------------|------------|----------------------------------------------------------------------|
    | one user      | `claim`    | it has seen every step of the current episodes                       |
    | anyone        | `set_free` | the envs have just been seeded or restored, and have not stepped     |
    | nobody        | `revoke`   | they have taken steps that nobody has seen, or have never been reset |

    Attributes:
        lock: Held by each public method that uses the envs, so that a second thread waits.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._holder = _NOBODY

    def is_held_by(self, token: object) -> bool:
        return self._holder is token

    @property
    def is_free(self) -> bool:
        return self._holder is _ANYONE

    def claim(self, token: object) -> None:
        self._holder = token

    def set_free(self) -> None:
        self._holder = _ANYONE

    def revoke(self) -> None:
        self._holder = _NOBODY
