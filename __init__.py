"""rollspec collects reinforcement-learning experience for TorchRL, and trains on it.

`train` and `load` are the way in from Python. The parts beneath them are in the sub-packages: `specs`, `collectors`,
`policies`, `training` and `compat`. Each name here is imported on first use, so that importing rollspec costs nothing.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api.run import Run, load
    from .api.train import train

__all__ = ["Run", "load", "train"]
__version__ = "0.1.0"

_MODULES = {"Run": ".api.run", "load": ".api.run", "train": ".api.train"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .common.imports import import_large

    return getattr(import_large(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
