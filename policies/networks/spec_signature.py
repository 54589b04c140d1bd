"""Whether a built-in policy suits an env, which may not be the one that it was built for."""

from __future__ import annotations

from collections.abc import Iterable

from ...specs import EnvSpecs, SpecMismatchError
from ...specs.env_specs import leaves_of
from ...specs.leaves import MASK, Key, Leaf


class Fit:
    """What a network reads and writes. Bounds may differ, and an env may observe more than is read."""

    def __init__(self, specs: EnvSpecs, read: Iterable[Key], masked: bool) -> None:
        found = _forms(specs)
        keys = [*read, *(leaf.key for leaf in leaves_of(specs).action), *([MASK] if masked else [])]
        self._forms = {key: found.get(key, "absent") for key in keys}

    def check(self, specs: EnvSpecs) -> None:
        found = _forms(specs)
        differences = [
            f"{'.'.join(key)} was {form}, but here it is {live}"
            for key, form in self._forms.items()
            if (live := found.get(key, "absent")) != form
        ]
        if differences:
            raise SpecMismatchError(
                f"the policy was built for other specs: {'; '.join(differences)}. Build it from this env's specs."
            )


def _forms(specs: EnvSpecs) -> dict[Key, str]:
    return {leaf.key: _form(leaf) for role in ("observation", "action") for leaf in leaves_of(specs).by_role[role]}


def _form(leaf: Leaf) -> str:
    if leaf.kind == "text":
        return "text"
    if leaf.key != MASK and leaf.choices:
        return f"{'a one-hot' if leaf.kind == 'onehot' else 'a'} choice among {list(leaf.choices)}"
    return f"of shape {leaf.shape}"
