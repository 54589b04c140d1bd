"""The `state_dict` of a collector, as the first release wrote it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def upgrade_collector_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """The first release kept the generators of all workers that ran a policy in one entry of `streams`."""
    joint_entries = [entry for entry in state.get("streams", ()) if entry.get("in_workers")]
    if not joint_entries:
        return dict(state)
    streams = []
    for entry in joint_entries:
        start_index = entry["first"]
        for size, generators in zip(entry["sizes"], entry["workers"], strict=True):
            streams.append({"first": start_index, "sizes": [size], "here": generators, "workers": []})
            start_index += size
    return {**state, "streams": streams, "inference": "workers"}


def may_read_counters(state: Mapping[str, Any]) -> bool:
    """Whether the saved policy may read a TorchRL env's counters, such as `step_count`.

    The first release's built-in policies did. The specs that it stored do not mark any key as a counter.
    """
    return "counters" not in state["specs"]
