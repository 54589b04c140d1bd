"""Connecting to a Ray cluster, or embedding one that stays on this machine."""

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

_users = 0  # the open collectors that share a connection which we made
_environ: dict[str, str] = {}
_connection = contextlib.ExitStack()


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


@contextlib.contextmanager
def connected(address: str | None, cpus: int) -> Iterator[dict[str, str]]:
    """Use the user's own connection if there is one. Yield the variables that actors should set."""
    global _users, _environ
    ray = import_ray()
    if ray.is_initialized() and not _users:
        yield {}
        return
    if not _users:
        address = address or os.environ.get("RAY_ADDRESS")  # as `ray job submit` sets it
        address = None if address == "local" else address
        _environ = {} if address else {"HOME": str(Path.home())}
        with contextlib.ExitStack() as stack:
            if address:
                ray.init(address, logging_level="ERROR")
            else:
                with keeping_to_this_machine(Path(_home().name)):
                    ray.init(
                        "local",
                        num_cpus=max(cpus, os.cpu_count() or 1),
                        include_dashboard=False,
                        logging_level="ERROR",
                    )
            stack.callback(ray.shutdown)
            _connection.push(stack.pop_all())
    _users += 1
    try:
        yield _environ
    finally:
        _users -= 1
        if not _users:
            _connection.close()
