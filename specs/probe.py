"""Building an env once, in another process, to read its specs."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from ..common.imports import python_command
from ..common.machine import describe_exit, end_children
from .describe import describe
from .env_specs import EnvSpecs
from .errors import EnvError, env_error
from .live_envs import check_kind, check_reset, is_torchrl
from .source import EnvSource, environ_of
from .transfer import pack_source, unpack_source
from .versions import modules_of

TIMEOUT = 600.0


def probe(source: EnvSource) -> tuple[EnvSpecs, set[str]]:
    """Return the env's specs and the modules that it comes from. Raises `EnvError`."""
    with tempfile.TemporaryDirectory(prefix="rollspec-") as folder:
        Path(folder, "source").write_bytes(pack_source(source))
        # What the env prints goes to stderr (2), to keep `rollspec specs --json` parseable.
        process = psutil.Popen(
            python_command(f"from {__name__} import main; main(argument)", folder),
            stdin=subprocess.DEVNULL,
            stdout=2,
            env={**os.environ, **environ_of(source)},
        )
        try:
            code = process.wait(TIMEOUT)
        except psutil.TimeoutExpired:
            raise env_error(0, source.label, "constructor", f"not ready after {TIMEOUT:g} s") from None
        finally:
            if process.returncode is None:
                end_children(process)
                process.kill()
                process.wait()
        if not (reply := Path(folder, "reply")).exists():
            raise env_error(0, source.label, "constructor", describe_exit(int(code or 0)))
        result: tuple[EnvSpecs, set[str]] | EnvError = pickle.loads(reply.read_bytes())
    if isinstance(result, EnvError):
        raise result
    return result


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    end_children(psutil.Process())
    os._exit(1)


def main(folder: str) -> None:
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    env, label, call = None, "unknown", "constructor"
    result: Any
    try:
        source = unpack_source(Path(folder, "source").read_bytes())
        label = source.label
        env = source.build()
        check_kind(env, source.recipe.batched)
        call = "reset()"
        first = env.reset()
        info = {} if is_torchrl(env) else check_reset(first)[1]
        result = describe(env, info), modules_of(env, source)
    except Exception as error:
        result = env_error(0, label, call, error)
    Path(folder, "reply").write_bytes(pickle.dumps(result))
    with contextlib.suppress(Exception):
        env.close()  # type: ignore[union-attr]
    end_children(psutil.Process())
    sys.stdout.flush()
    os._exit(0)  # a thread that the env left running must not keep us
