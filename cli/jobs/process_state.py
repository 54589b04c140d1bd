"""Undoing what a job changes in its process. The jobs of a sweep share one, and so do repeated calls of `main`."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Iterator

from ...common.temporary import temporary_attribute, temporary_environ


@contextlib.contextmanager
def restoring_process_state() -> Iterator[None]:
    """At the end of the block, put back the environment variables, `sys.path`, the root logger and torch's threads.

    The threads are put back only if torch had been imported when the block began.
    """
    with (
        temporary_environ({}),
        temporary_attribute(sys, "path", list(sys.path)),
        _restoring_root_logger(),
        _restoring_torch_threads(),
    ):
        yield


@contextlib.contextmanager
def _restoring_root_logger() -> Iterator[None]:
    root = logging.getLogger()
    level = root.level
    handlers = list(root.handlers)
    try:
        yield
    finally:
        root.setLevel(level)
        root.handlers[:] = handlers


@contextlib.contextmanager
def _restoring_torch_threads() -> Iterator[None]:
    torch = sys.modules.get("torch")
    if torch is None:
        yield
        return
    num_threads = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(num_threads)
