"""Runs a script in a fork of an interpreter that has already imported torch, TorchRL and rollspec.

Those imports take several seconds, and a fork takes a few milliseconds. The script still has a process of its own,
shares no memory with the test, and ends as any Python program does. Tests reach this through
`support.python(..., warm=True)`. A test of what gets imported, or of when, needs a fresh interpreter instead.
"""

import atexit
import functools
import gc
import importlib
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import types
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import psutil


class WarmProcess(psutil.Process):
    """The part of `psutil.Popen` that tests use. The arguments begin with a script, or with `-m` and a module."""

    def __init__(self, arguments, environ, start_new_session=False):
        self.returncode = None
        self._outputs = [tempfile.TemporaryFile("w+") for _ in ("stdout", "stderr")]  # noqa: SIM115
        their_stdin, our_stdin = os.pipe()
        self.stdin = os.fdopen(our_stdin, "w")
        ours, theirs = socket.socketpair()
        self._connection = Connection(ours.detach())
        with theirs:
            descriptors = [theirs.fileno(), their_stdin, *(file.fileno() for file in self._outputs)]
            socket.send_fds(_server(environ["PYTHONPATH"]), [b"."], descriptors)
        os.close(their_stdin)
        self._connection.send((arguments, os.getcwd(), environ, start_new_session))
        super().__init__(self._connection.recv())

    def communicate(self):
        self.stdin.close()
        with self._connection:
            self.returncode = self._connection.recv()
        return tuple(_read_and_close(file) for file in self._outputs)


def _read_and_close(file):
    with file:
        file.seek(0)
        return file.read()


@functools.cache
def _server(import_path):
    """Start the warm interpreter on first need, and return the socket on which it takes requests."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", __file__, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env={**os.environ, "PYTHONPATH": import_path},
        )
    atexit.register(process.kill)
    return ours


@dataclass
class _Program:
    arguments: list[str]
    folder: str
    environ: dict[str, str]
    new_session: bool

    def run(self):
        if self.new_session:
            os.setsid()
        os.chdir(self.folder)
        os.environ.clear()
        os.environ.update(self.environ)
        if self.arguments[0] == "-m":
            sys.argv[:] = self.arguments[1:]
            runpy.run_module(self.arguments[1], run_name="__main__", alter_sys=True)
            return
        script = Path(self.arguments[0]).resolve()
        sys.argv[:] = self.arguments
        sys.path.insert(0, str(script.parent))
        # `runpy.run_path` would drop the script's variables before the interpreter ends.
        module = types.ModuleType("__main__")
        module.__file__ = str(script)
        sys.modules["__main__"] = module
        exec(compile(script.read_text(), script, "exec"), vars(module))


def _serve(requests):
    """Return only in a fork, with the program that it is to run."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Nothing waits for the watchers.
    while True:
        message, descriptors, *_ = socket.recv_fds(requests, 1, 4)
        if not message:
            os._exit(0)
        if os.fork() == 0:
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return _fork_and_watch(Connection(descriptors[0]), descriptors[1:])
        for descriptor in descriptors:
            os.close(descriptor)


def _fork_and_watch(connection, streams):
    """Only a parent can learn an exit code, so this process stays behind to tell the test."""
    program = _Program(*connection.recv())
    pid = os.fork()
    if pid == 0:
        connection.close()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        return program
    try:
        connection.send(pid)
        _, status = os.waitpid(pid, 0)
        connection.send(os.waitstatus_to_exitcode(status))
    finally:
        os._exit(0)


def main():
    requests = socket.socket(fileno=int(sys.argv[1]))
    gc.disable()
    for name in ("support", "hydra", "torch._dynamo", "worker_preload"):
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    _serve(requests).run()


if __name__ == "__main__":
    main()
