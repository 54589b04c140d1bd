"""Building an env once, in another process, to read its specs. `SpecRegistry.refresh` calls `probe`.

The env's imports, environment variables and crashes then stay out of the caller. The two processes exchange files.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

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

TIMEOUT_SECONDS = 600.0
_SOURCE_FILE = "source"
_REPLY_FILE = "reply"
_STDERR_DESCRIPTOR = 2


class ProbeResult(NamedTuple):
    """An env's specs, and the top-level modules that it comes from."""

    specs: EnvSpecs
    modules: set[str]


def probe(source: EnvSource) -> ProbeResult:
    """Build and reset the env in a new process, and wait for that to end.

    Raises:
        EnvError: The env raised, died or took too long.
    """
    with tempfile.TemporaryDirectory(prefix="rollspec-") as folder:
        Path(folder, _SOURCE_FILE).write_bytes(pack_source(source))
        exit_code = _run_child(source, folder)
        reply_path = Path(folder, _REPLY_FILE)
        if not reply_path.exists():
            raise env_error(0, source.label, "constructor", describe_exit(exit_code))
        reply: ProbeResult | EnvError = pickle.loads(reply_path.read_bytes())
    if isinstance(reply, EnvError):
        raise reply
    return reply


def _run_child(source: EnvSource, folder: str) -> int:
    """Run `child_main` in a new process, and return its exit code."""
    process = psutil.Popen(
        python_command(f"from {__name__} import child_main; child_main(argument)", folder),
        stdin=subprocess.PIPE,
        stdout=_STDERR_DESCRIPTOR,  # What the env prints must not get into the output of `rollspec specs --json`.
        env={**os.environ, **environ_of(source)},
    )
    try:
        # A proxy of the caller's `multiprocessing.Manager` needs this key, which must not be in any file.
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write(multiprocessing.current_process().authkey)
        exit_code = process.wait(TIMEOUT_SECONDS)
    except psutil.TimeoutExpired:
        raise env_error(0, source.label, "constructor", f"not ready after {TIMEOUT_SECONDS:g} s") from None
    finally:
        if process.returncode is None:
            end_children(process)
            process.kill()
            process.wait()
    return 0 if exit_code is None else int(exit_code)


def child_main(folder: str) -> None:
    """In the new process: read the source from the folder, write the reply there, and exit."""
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    multiprocessing.current_process().authkey = sys.stdin.buffer.read()
    env = None
    label = "unknown"
    call = "constructor"
    reply: ProbeResult | EnvError
    try:
        source = unpack_source(Path(folder, _SOURCE_FILE).read_bytes())
        label = source.label
        env = source.build()
        check_kind(env, source.recipe.batched)
        call = "reset()"
        reply = ProbeResult(_reset_and_describe(env), modules_of(env, source))
    except Exception as error:
        reply = env_error(0, label, call, error)
    Path(folder, _REPLY_FILE).write_bytes(pickle.dumps(reply))

    if env is not None:
        with contextlib.suppress(Exception):
            env.close()
    end_children(psutil.Process())
    sys.stdout.flush()
    os._exit(0)  # An ordinary exit would wait for any thread that the env has left running.


def _reset_and_describe(env: Any) -> EnvSpecs:
    result = env.reset()
    if is_torchrl(env):
        return describe(env, info=None)
    _, info = check_reset(result)
    return describe(env, info)


def _exit_with_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(0.2)
    end_children(psutil.Process())
    os._exit(1)
