"""Which modules the fork server imports for some workers, so that none of them has to.

In each worker, importing torch would take seconds and hundreds of megabytes. A run forks new workers for every
evaluation and every episode replay.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...specs.source import captured_by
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
        libraries.update(captured_by(source).libraries)
    if "torchrl" in libraries:
        return TORCHRL_PRELOAD
    if wanted:
        return wanted
    return TORCH_PRELOAD if "torch" in libraries else STEP_PRELOAD


def remember_libraries(all_envs: EnvShard, metadata: Sequence[EnvMetadata]) -> None:
    """Note what the envs' code imports. The metadata must be from workers that ran nothing else.

    Only such a worker can tell, since this process may never import that code, and may have torch for its own reasons.
    """
    for source, described in zip(all_envs.sources, metadata, strict=True):
        captured_by(source).libraries.update(described.libraries)
