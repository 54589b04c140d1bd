"""Factories: functions from an env's specs to a TensorDict module.

Names are imported on first use: a worker unpickles only a policy's network, which needs torch alone.
"""

from typing import TYPE_CHECKING, Any

from ..common.imports import import_large

if TYPE_CHECKING:
    from .factories import actor_critic, q_network, soft_actor_critic

__all__ = ["actor_critic", "q_network", "soft_actor_critic"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_large(".factories", __name__), name)
