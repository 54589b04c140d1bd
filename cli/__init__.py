"""The `rollspec` command. Each subcommand is imported only when it runs, so that `specs` stays quick."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from .mistakes import is_mistake

__all__ = ["main", "register_resolvers"]

_COMMANDS = {
    "train": "train a policy; takes Hydra overrides",
    "specs": "show an env's specs, and manage the cache",
    "check": "test whether an env can be trusted in a collector",
    "eval": "evaluate a run's policy",
    "export": "write a run's policy as an .onnx or a .pt2 file",
    "collect": "write a policy's episodes as a Minari dataset",
    "replay": "verify a replay, or render it",
    "watch": "play a run's policy in a window",
    "report": "compare runs, in a table and in learning curves",
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command. Exits with 1 after a short message if it fails, and with 2 if it is misused."""
    command, *rest = (sys.argv[1:] if argv is None else argv) or [""]
    if command not in _COMMANDS:
        lines = "\n".join(f"  {name:<9}{about}" for name, about in _COMMANDS.items())
        usage = f"usage: rollspec COMMAND [--help]\n\n{lines}"
        if command in ("-h", "--help"):
            return print(usage)
        print(f"rollspec: there is no command {command!r}\n" * bool(command) + usage, file=sys.stderr)
        sys.exit(2)
    before = list(sys.path), warnings.formatwarning
    # Last, so that a user's modules can be named without shadowing anything installed.
    sys.path.append(os.getcwd())
    warnings.formatwarning = _short_warning
    try:
        importlib.import_module(f".commands.{command}", __name__).main(rest)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if not is_mistake(error):
            raise
        sys.exit(f"rollspec {command}: {error}")
    finally:
        sys.path[:], warnings.formatwarning = before


def register_resolvers() -> None:
    """Give OmegaConf `${rollspec.observation_size:ENV}` and `${rollspec.action_size:ENV}`, as `rollspec train` does."""
    from omegaconf import OmegaConf

    from .env_argument import specs_from_config

    for name in ("observation_size", "action_size"):
        OmegaConf.register_new_resolver(
            f"rollspec.{name}",
            lambda env, key=None, name=name: getattr(specs_from_config(env), name)(key),
            replace=True,
        )


def _short_warning(message: Warning | str, *_: Any, **__: Any) -> str:
    return f"warning: {message}\n"
