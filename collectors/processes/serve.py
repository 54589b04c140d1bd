"""A worker process's life: it takes on the caller's surroundings, and then answers requests until it is closed."""

from __future__ import annotations

import contextlib
import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import socket
import sys
from typing import Any, NamedTuple

import cloudpickle

from ...common.global_rng import seed_global_rngs
from ...common.internals.exit_handlers import run_exit_handlers
from ...common.seeds import draw_seed
from .backend import CLOSE, STEP, Request, WorkerContext, portable_failure
from .channel import Channel
from .heartbeat import Heartbeat
from .shared_memory import Region
from .system import yield_on_waking


class Surroundings(NamedTuple):
    """Those of the caller, which may have changed since the fork server started."""

    path: list[str]
    argv: list[str]
    folder: str
    environ: dict[str, str]
    authkey: bytes  # A proxy of the caller's `multiprocessing.Manager` needs it to connect.

    @classmethod
    def of_this_process(cls, environ: dict[str, str]) -> Surroundings:
        authkey = bytes(multiprocessing.current_process().authkey)
        return cls(list(sys.path), list(sys.argv), os.getcwd(), environ, authkey)

    def adopt(self) -> None:
        sys.path[:] = self.path
        sys.argv[:] = self.argv
        importlib.invalidate_caches()
        os.chdir(self.folder)
        os.environ.clear()
        os.environ.update(self.environ)
        multiprocessing.current_process().authkey = self.authkey


class Launch(NamedTuple):
    """All that a new worker needs. It reads this from shared memory, so the caller need not wait to hand it over.

    Attributes:
        pickled_builder: The `HostBuilder`, which can be unpickled only in the caller's surroundings.
        spins: Whether the worker has a core to itself, and so should poll for the next step.
    """

    surroundings: Surroundings
    pickled_builder: bytes
    heartbeat: Region
    spins: bool


def serve(connection: socket.socket, arena_descriptor: int, launch_region: Region) -> None:
    launch: Launch = pickle.loads(launch_region.map(arena_descriptor))
    launch.surroundings.adopt()
    # Every fork begins with the server's generators, and would draw the same numbers as all the others.
    seed_global_rngs(draw_seed())
    heartbeat = Heartbeat.from_buffer(launch.heartbeat.map(arena_descriptor))
    heartbeat.pid = os.getpid()
    _leave_signals_to_the_caller(heartbeat)
    yield_on_waking()

    _answer_requests(Channel(connection, _pickle_reply), launch, WorkerContext(heartbeat, arena_descriptor))

    # The process ends without the interpreter's own clean-up. This flushes files that the user's code left open.
    gc.collect()
    run_exit_handlers()


def _answer_requests(channel: Channel, launch: Launch, context: WorkerContext) -> None:
    host = None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            message = channel.receive()
            request = STEP if message is None else Request(*message)
            if request.method == CLOSE.method:
                break
            try:
                # The host is built at the first request, so that an error in building it has a reply to go in.
                if host is None:
                    host = pickle.loads(launch.pickled_builder)(context)
                reply = request.run_on(host)
            except (Exception, KeyboardInterrupt) as error:
                reply = portable_failure(error)
            _send_reply(channel, reply)
            if launch.spins and request.method == STEP.method:
                channel.spin()
    if host is not None:
        host.close()


def _pickle_reply(reply: Any) -> bytes:
    """Cloudpickle takes twice as long over a step's report, and is needed only for what cannot be imported."""
    try:
        return pickle.dumps(reply, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError):
        pickled: bytes = cloudpickle.dumps(reply)
        return pickled


def _send_reply(channel: Channel, reply: Any) -> None:
    try:
        channel.send(reply)
    except (pickle.PickleError, TypeError) as error:
        channel.send(portable_failure(error))


def _leave_signals_to_the_caller(heartbeat: Heartbeat) -> None:
    """A scheduler signals every process of a job. A caller that handles the signal still needs its workers, to save."""

    def on_sigterm(number: int, _: object) -> None:
        # A process that an env has forked inherits this handler, but is no worker.
        if heartbeat.ignore_sigterm and os.getpid() == heartbeat.pid:
            return
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)

    signal.signal(signal.SIGTERM, on_sigterm)
    # With SIG_IGN, the programs that an env starts would ignore Ctrl-C too.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGUSR1, lambda *_: None)  # SLURM warns with this, and the caller then saves.
