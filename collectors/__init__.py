"""How envs are stepped and batches made.

Names are imported on first use, since workers import this package and many never need torch.
"""

from typing import TYPE_CHECKING, Any

from ..specs.errors import EnvError
from ..specs.imports import import_large

if TYPE_CHECKING:
    from .batch import Episode
    from .checking import CheckReport, check
    from .collector import MultiSyncCollector
    from .evaluation import Evaluation, evaluate
    from .ray_collector import RayCollector

__all__ = [
    "CheckReport",
    "EnvError",
    "Episode",
    "Evaluation",
    "MultiSyncCollector",
    "RayCollector",
    "check",
    "evaluate",
]

_MODULES = {
    "CheckReport": "checking",
    "Episode": "batch",
    "Evaluation": "evaluation",
    "MultiSyncCollector": "collector",
    "RayCollector": "ray_collector",
    "check": "checking",
    "evaluate": "evaluation",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_large(f".{_MODULES[name]}", __name__), name)
