"""Runs a function on several ranks, each a warm fork with the variables that torchrun would give it."""

import os
import socket
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import cloudpickle
import torch.distributed as dist
from support import start

from rollspec.collectors import keeping_workers


class Ended(NamedTuple):
    code: int
    stderr: str
    result: Any


class Cluster:
    """Holds the store, as torchrun does, and so keeps it from one start of the ranks to the next."""

    def __init__(self):
        listener = socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            "127.0.0.1", self.port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )

    def start(self, function, world_size=2):
        """The function is called with the rank."""
        self._folder = Path(tempfile.mkdtemp(dir=".")).resolve()
        (self._folder / "function").write_bytes(cloudpickle.dumps(function))
        processes = []
        for rank in range(world_size):
            variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size}
            variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self.port, "GLOO_SOCKET_IFNAME": "lo"}
            variables |= {"TORCHELASTIC_USE_AGENT_STORE": True}
            with mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()}):
                processes.append(start("-m", "launching", self._folder, warm=True))
        return processes

    def wait(self, process, rank):
        _, stderr = process.communicate()
        path = self._folder / str(rank)
        return Ended(process.returncode, stderr, cloudpickle.loads(path.read_bytes()) if path.exists() else None)

    def run(self, function, world_size=2):
        return [self.wait(process, rank) for rank, process in enumerate(self.start(function, world_size))]


def on_ranks(function, world_size=2):
    """Return what the function returned on each rank."""
    ended = Cluster().run(function, world_size)
    assert not any(each.code for each in ended), "\n".join(each.stderr for each in ended)
    return [each.result for each in ended]


def hide(folder):
    """From now on, this process finds nothing in the folder, as on another host."""
    hidden = os.path.abspath(folder)

    def check(path):
        if isinstance(path, str | Path) and os.path.abspath(path).startswith(hidden):
            raise FileNotFoundError(2, "hidden from this rank", str(path))

    def audit(event, arguments):
        if event in ("open", "os.mkdir", "os.listdir", "os.scandir", "os.remove", "os.rename"):
            check(arguments[0])

    def stat(path, stat=os.stat, **options):
        check(path)
        return stat(path, **options)

    sys.addaudithook(audit)
    os.stat = stat


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), os.environ["RANK"]
    with keeping_workers():
        result = cloudpickle.loads((folder / "function").read_bytes())(int(rank))
    (folder / rank).write_bytes(cloudpickle.dumps(result))
