"""An `EnvRecipe`, as the first release stored it in the spec cache, in exported specs and in episode replays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def upgrade_recipe(data: Mapping[str, Any]) -> dict[str, Any]:
    """The first release gave an env every list as a tuple, and had no `tuples` field to say which ones were."""
    return {"tuples": True, **data}
