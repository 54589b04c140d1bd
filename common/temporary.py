"""Context managers that change the state of the process for one block, where a library leaves no other way."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping


@contextlib.contextmanager
def temporary_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Replace an attribute that exists, such as `sys.path`, and put the original back at the end."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def temporary_environ(variables: Mapping[str, str]) -> Iterator[None]:
    """Set these environment variables. At the end, undo that and every other change that the block has made to any."""
    original = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)
