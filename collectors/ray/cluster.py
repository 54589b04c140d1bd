"""Connects to a Ray cluster, or embeds one that stays on this machine."""

from __future__ import annotations

import contextlib
import functools
import os
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock


@functools.cache
def _home() -> tempfile.TemporaryDirectory[str]:
    """One for the process: Ray keeps an authentication token there, and reads it only once."""
    return tempfile.TemporaryDirectory(prefix="rollspec-ray-")


def import_ray() -> Any:
    try:
        import ray
    except ImportError:
        raise ImportError('RayCollector needs Ray. Run: pip install "rollspec[ray]"') from None
    return ray


@contextlib.contextmanager
def keeping_to_this_machine(home: Path) -> Iterator[None]:
    """Ray processes started in this block listen on loopback, and contact nothing else.

    Even with usage statistics off, Ray's head asks the cloud providers' metadata addresses where it is
    running, unless it finds a cluster config in the home folder. So it gets `home`, with an empty one.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    environ = {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes its address 127.0.0.1
    }
    import_ray()
    with (
        mock.patch.dict(os.environ, environ),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
    ):
        yield


class _SharedConnection:
    """A process has one connection to Ray. If rollspec has made it, it lasts as long as any collector uses it."""

    def __init__(self) -> None:
        self._users = 0
        self._actor_environ: dict[str, str] = {}

    @contextlib.contextmanager
    def use(self, address: str | None, cpus: int) -> Iterator[dict[str, str]]:
        ray = import_ray()
        if self._users == 0:
            if ray.is_initialized():  # The connection is the user's own.
                yield {}
                return
            self._actor_environ = _connect(address, cpus)
        self._users += 1
        try:
            yield self._actor_environ
        finally:
            self._users -= 1
            if self._users == 0:
                ray.shutdown()


def _connect(address: str | None, cpus: int) -> dict[str, str]:
    """Return the environment variables that actors should set."""
    ray = import_ray()
    if not address:
        address = os.environ.get("RAY_ADDRESS")  # `ray job submit` sets this.
    if address and address != "local":
        ray.init(address, logging_level="ERROR")
        return {}
    with keeping_to_this_machine(Path(_home().name)):
        ray.init("local", num_cpus=max(cpus, os.cpu_count() or 1), include_dashboard=False, logging_level="ERROR")
    # The cluster has been given another home folder, but envs expect the user's.
    return {"HOME": str(Path.home())}


_connection = _SharedConnection()


def connected(address: str | None, cpus: int) -> contextlib.AbstractContextManager[dict[str, str]]:
    """Use the process's connection, or make one for the block. It gives the variables that actors should set."""
    return _connection.use(address, cpus)
