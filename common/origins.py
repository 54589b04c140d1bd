"""A note on a policy of the factory and the specs that it was built from.

The built-in factories write the note, and so does the loading of a run's policy. A run that is handed a finished policy
reads it, to store how that policy can be built again.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

_ATTRIBUTE = "_rollspec_origin"


class FactoryDescription(TypedDict):
    """A function or class in a form that can be stored: its import path, and the keywords to call it with."""

    id: str
    kwargs: dict[str, Any]


class PolicyOrigin(NamedTuple):
    """Both fields are None for a policy that has no note."""

    factory: FactoryDescription | None
    specs: dict[str, Any] | None  # This is what `EnvSpecs.to_dict` returned.


def note_origin(policy: object, factory: FactoryDescription | None, specs: Mapping[str, Any]) -> None:
    """Write the note, unless the policy takes no attributes or the factory's arguments are not JSON."""
    with contextlib.suppress(TypeError):
        # As one string, the note costs nothing to compare, or to send to a worker with the policy.
        vars(policy)[_ATTRIBUTE] = json.dumps([factory, specs])


def origin_of(policy: object) -> PolicyOrigin:
    note = getattr(policy, "__dict__", {}).get(_ATTRIBUTE)
    if note is None:
        return PolicyOrigin(factory=None, specs=None)
    factory, specs = json.loads(note)
    return PolicyOrigin(factory, specs)
