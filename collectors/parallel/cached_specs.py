"""The specs of some envs: the registry's at first, and then checked against the live ones."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from ...specs import EnvSource, EnvSpecs, SpecMismatchError, SpecRegistry
from ...specs.cache_keys import cache_key
from ...specs.differences import describe_differences
from ...specs.registry import record_specs
from ..env_groups.group import EnvMetadata


class CachedSpecs:
    def __init__(self, registry: SpecRegistry | None, sources: Sequence[EnvSource]) -> None:
        distinct = {cache_key(source): source for source in sources}
        self._registry = registry
        self._cached = {key: registry.lookup(source) if registry else None for key, source in distinct.items()}
        self.specs = next(iter(self._cached.values()))
        self.used = False  # by whoever has built something from them

    def confirm(self, sources: Sequence[EnvSource], descriptions: Sequence[EnvMetadata]) -> EnvSpecs:
        """Return the live specs, which replace any stale entries."""
        live = descriptions[0].specs
        found = {cache_key(s): (s, d.modules) for s, d in zip(sources, descriptions, strict=True)}
        for key, (source, modules) in found.items():
            if self._registry is None or ((cached := self._cached[key]) and cached.to_dict() == live.to_dict()):
                continue
            record_specs(self._registry, source, live, modules)
            if cached is not None and cached != live:
                message = (
                    f"the cached specs of {source.label} were stale, and have been replaced. Cached against "
                    f"live:\n{describe_differences(cached, live)}"
                )
                if self.used and cached is self.specs:
                    raise SpecMismatchError(f"{message}\nThe stale ones were already in use, so start again.")
                warnings.warn(message, stacklevel=4)
        return self.specs if self.specs is not None and (self.specs, self.specs.groups) == (live, live.groups) else live


def check_agreement(specs: EnvSpecs, whose: str, descriptions: Sequence[EnvMetadata], first: int) -> None:
    agreed = {id(specs)}
    for index, description in enumerate(descriptions, first):
        if id(description.specs) not in agreed and description.specs != specs:
            raise SpecMismatchError(
                f"the specs of env {index} differ from those of {whose}, and all envs in a batch need the "
                f"same:\n{describe_differences(description.specs, specs)}"
            )
        agreed.add(id(description.specs))
