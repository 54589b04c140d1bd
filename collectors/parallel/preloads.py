"""Which modules the fork server imports for some workers, so that none of them has to.

In each worker, importing torch would take seconds and hundreds of megabytes. A run forks new workers for every
evaluation and every episode replay.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...specs.source import captured_by, seen_libraries_of
from ..env_groups.protocol import EnvMetadata
from ..env_groups.shard import EnvShard

# The modules are named as text, since importing them here would bring torch.
STEP_PRELOAD = ("rollspec.collectors.env_groups.step_host",)  # Enough to step envs.
TORCH_PRELOAD = ("rollspec.collectors.placement",)  # Enough to run a built-in policy.
TORCHRL_PRELOAD = (*TORCH_PRELOAD, "rollspec.collectors.inference.direct")


def preload_for(all_envs: EnvShard, wanted: tuple[str, ...]) -> tuple[str, ...]:
    """Return what the workers are `wanted` to have, or more if their envs are known to need it."""
    libraries: set[str] = set()
    for source in all_envs.distinct_sources:
        libraries.update(seen_libraries_of(source))
        if captured_by(source).uses_torchrl:
            libraries.add("torchrl")
    if "torchrl" in libraries:
        return TORCHRL_PRELOAD
    if wanted:
        return wanted
    return TORCH_PRELOAD if "torch" in libraries else STEP_PRELOAD


def remember_libraries(all_envs: EnvShard, metadata: Sequence[EnvMetadata]) -> None:
    """The metadata must be from workers that had torch for no reason but their envs."""
    for source, described in zip(all_envs.sources, metadata, strict=True):
        seen_libraries_of(source).update(described.libraries)
