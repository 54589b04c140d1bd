"""What a policy was built from, kept on the policy, so that a run which is given it can build it again."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from typing import Any

_NAME = "_rollspec_origin"


def note_origin(policy: Any, factory: Mapping[str, Any] | None, specs: Mapping[str, Any]) -> None:
    """The factory is its `id` and `kwargs`. As text it costs nothing to compare, or to send to a worker."""
    with contextlib.suppress(TypeError):
        vars(policy)[_NAME] = json.dumps([factory, specs])


def origin_of(policy: Any) -> tuple[Any, Any]:
    factory, specs = json.loads(getattr(policy, "__dict__", {}).get(_NAME, "[null, null]"))
    return factory, specs
