"""The record of how a run was trained before it was resumed with other settings. `RunLog` puts it in `run.json`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...common.runs import RunDescription, Stage
from ...common.secrets import comparable
from ...common.serializable import jsonable
from .folder import RunFolder

_NOT_SETTINGS = ("format", "version", "specs", "policy_specs", "earlier_stages", "loggers")


def earlier_stages(run: RunFolder, description: RunDescription, frames: int) -> list[Stage]:
    """Return the stages up to the checkpoint at these frames, from which the run goes on under this description."""
    if not run.has_description():
        return []
    stored = run.description()
    present = Stage(frames=frames, description=_settings_of(stored))
    stages = []
    for stage in [*stored.get("earlier_stages", []), present]:
        if stage["frames"] < frames:
            stages.append(stage)
            continue
        # This stage made the checkpoint. The frames of any later one are about to be made again.
        has_changed = comparable(stage["description"]) != comparable(jsonable(_settings_of(description)))
        if frames > 0 and has_changed:
            stages.append(Stage(frames=frames, description=stage["description"]))
        break
    return stages


def _settings_of(description: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in description.items() if key not in _NOT_SETTINGS}
