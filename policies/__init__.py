"""The built-in policies. Each is made by a factory, which is a function from an env's specs to a TensorDict module.

Start at `factories.py`. A factory builds a network in plain torch (`networks/`), and wraps it as a policy (`policy.py`)
with the parts that TorchRL's losses take (`actor.py`, `critics.py`). The collector knows only `interface.py`.

The factories are imported on first use, because a worker that unpickles a network must not import TorchRL.
"""

from typing import TYPE_CHECKING, Any

from ..common.imports import import_large

if TYPE_CHECKING:
    from .factories import actor_critic, deterministic_actor_critic, q_network, soft_actor_critic

__all__ = ["actor_critic", "deterministic_actor_critic", "q_network", "soft_actor_critic"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_large(".factories", __name__), name)
