"""The specs of some envs: the registry's at first, and then checked against those of the live envs."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from ...specs import EnvSource, EnvSpecs, SpecMismatchError, SpecRegistry
from ...specs.cache_keys import cache_key
from ...specs.differences import describe_differences
from ...specs.registry import record_specs
from ..env_groups.protocol import EnvMetadata


class CachedSpecs:
    """The specs of an `EnvWorkers`, and their entries in a registry. With none, nothing is looked up or recorded.

    Attributes:
        known: The best specs that are known so far. None until the envs are built, unless the registry has them.
    """

    def __init__(self, registry: SpecRegistry | None, sources: Sequence[EnvSource]) -> None:
        self._registry = registry
        self._cached: dict[str | None, EnvSpecs | None] = {}
        self.known: EnvSpecs | None = None
        self._in_use = False
        if registry is not None:
            distinct = {cache_key(source): source for source in sources}
            self._cached = {key: registry.lookup(source) for key, source in distinct.items()}
            self.known = self._cached[cache_key(sources[0])]

    def hand_out(self) -> EnvSpecs:
        """Return the known specs to someone who may build on them. After that, finding them stale is an error."""
        assert self.known is not None
        self._in_use = True
        return self.known

    def adopt(self, specs: EnvSpecs) -> None:
        """Take specs that have been confirmed, here or in another process."""
        self.known = specs

    def confirm(self, sources: Sequence[EnvSource], metadata: Sequence[EnvMetadata]) -> EnvSpecs:
        """Record the live specs where the registry lacks them or has others, and return them.

        Raises:
            SpecMismatchError: Stale specs have been handed out.
        """
        live = metadata[0].specs
        distinct = {id(source): (source, own.modules) for source, own in zip(sources, metadata, strict=True)}
        by_key = {cache_key(source): (source, modules) for source, modules in distinct.values()}
        for key, (source, modules) in by_key.items():
            self._refresh(source, self._cached.get(key), live, modules)
        # If nothing differs, the object that the user may already hold stays the same one.
        if self.known is not None and self.known == live and self.known.groups == live.groups:
            return self.known
        return live

    def _refresh(self, source: EnvSource, cached: EnvSpecs | None, live: EnvSpecs, modules: set[str]) -> None:
        if self._registry is None or (cached is not None and cached.to_dict() == live.to_dict()):
            return
        record_specs(self._registry, source, live, modules)
        if cached is None or cached == live:
            return
        message = (
            f"the cached specs of {source.label} were stale, and have been replaced. Cached against "
            f"live:\n{describe_differences(cached, live)}"
        )
        if self._in_use and cached is self.known:
            raise SpecMismatchError(f"{message}\nThe stale ones were already in use, so start again.")
        warnings.warn(message, stacklevel=6)


def check_same_specs(expected: EnvSpecs, whose: str, metadata: Sequence[EnvMetadata], start_index: int) -> None:
    """Raise `SpecMismatchError` unless all of these envs have the expected specs."""
    compared = {id(expected)}  # Comparing is slow, and a worker's envs mostly share one object.
    for index, own in enumerate(metadata, start_index):
        if id(own.specs) not in compared and own.specs != expected:
            raise SpecMismatchError(
                f"the specs of env {index} differ from those of {whose}, and all envs in a batch need the "
                f"same:\n{describe_differences(own.specs, expected)}"
            )
        compared.add(id(own.specs))
