"""The `rollspec` command. Start at `main`, which calls one module of `commands/`.

A subcommand is imported only when it runs, and imports torch only once it needs it. That keeps `rollspec specs` quick.

- `jobs/` is one job of `rollspec train`: from a composed Hydra config to a call of `train`.
- `reports/` is the table and the picture of `rollspec report`.
- `stored_run.py` opens a run for the commands that play its policy, and makes the value in `play_setup.py`. Their
  shared flags are in `run_arguments.py`.
- `env_argument.py` reads an env from an argument or a config, and `resolvers.py` gives a config that env's sizes.
- `mistakes.py` says which errors need no traceback, and `sigterm.py` lets a command clean up when it is told to end.
  `quick_exit.py` shortens the exit.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from ..common.secrets import mask
from .mistakes import is_mistake
from .quick_exit import skip_needless_collections
from .resolvers import register_resolvers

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
_MISUSE_EXIT_CODE = 2
_CTRL_C_EXIT_CODE = 130


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command. Exits with 1 after a short message if it fails, and with 2 if it is misused."""
    if argv is None:
        argv = sys.argv[1:]
        atexit.register(skip_needless_collections)
    command = argv[0] if argv else ""
    if command in _COMMANDS:
        _run_command(command, list(argv[1:]))
    elif command in ("-h", "--help"):
        print(_usage())
    else:
        if command:
            print(f"rollspec: there is no command {command!r}", file=sys.stderr)
        print(_usage(), file=sys.stderr)
        sys.exit(_MISUSE_EXIT_CODE)


def _usage() -> str:
    lines = ["usage: rollspec COMMAND [--help]", ""]
    lines += [f"  {command:<9}{description}" for command, description in _COMMANDS.items()]
    return "\n".join(lines)


def _run_command(command: str, arguments: list[str]) -> None:
    try:
        with _importing_from_current_folder(), _short_warnings():
            module = importlib.import_module(f".commands.{command}", __name__)
            module.main(arguments)
    except KeyboardInterrupt:
        sys.exit(_CTRL_C_EXIT_CODE)
    except Exception as error:
        if not is_mistake(error):
            raise
        sys.exit(f"rollspec {command}: {mask(str(error))}")


@contextlib.contextmanager
def _importing_from_current_folder() -> Iterator[None]:
    """Let arguments name the user's own modules. Whatever the command adds to `sys.path` is undone at the end too."""
    original_path = list(sys.path)
    sys.path.append(os.getcwd())  # It goes last, so that the user's modules shadow nothing that is installed.
    try:
        yield
    finally:
        sys.path[:] = original_path


@contextlib.contextmanager
def _short_warnings() -> Iterator[None]:
    """Show a warning without its file and line, which mean nothing to the user of a command."""

    def format_warning(message: Warning | str, *_: Any, **__: Any) -> str:
        return f"warning: {mask(str(message))}\n"

    original_format = warnings.formatwarning
    warnings.formatwarning = format_warning
    try:
        yield
    finally:
        warnings.formatwarning = original_format
