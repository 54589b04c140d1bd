"""The check that a built-in policy suits an env, which may not be the one that it was built for."""

from __future__ import annotations

from collections.abc import Iterable

from ...common.keys import Key
from ...specs import EnvSpecs, SpecMismatchError
from ...specs.env_specs import leaves_of
from ...specs.leaves import MASK, Leaf

_ABSENT = "absent"


class SpecSignature:
    """The shapes and numbers of options of all that a network reads and writes.

    Other specs suit the network if they agree in those. Their bounds may differ, and they may observe more.
    """

    def __init__(self, specs: EnvSpecs, observation_keys: Iterable[Key], obeys_mask: bool = False) -> None:
        """With `obeys_mask`, the action mask must agree too. If these specs have none, others must have none."""
        keys = list(observation_keys)
        keys += [leaf.key for leaf in leaves_of(specs).action]
        if obeys_mask:
            keys.append(MASK)
        descriptions = _describe_leaves(specs)
        self._expected = {key: descriptions.get(key, _ABSENT) for key in keys}

    def check(self, specs: EnvSpecs) -> None:
        """Raise `SpecMismatchError`, with every difference, unless the specs suit the network."""
        descriptions = _describe_leaves(specs)
        differences = []
        for key, expected in self._expected.items():
            found = descriptions.get(key, _ABSENT)
            if found != expected:
                differences.append(f"{'.'.join(key)} was {expected}, but here it is {found}")
        if differences:
            raise SpecMismatchError(
                f"the policy was built for other specs: {'; '.join(differences)}. This env needs a policy of its own."
            )


def _describe_leaves(specs: EnvSpecs) -> dict[Key, str]:
    leaves = leaves_of(specs)
    return {leaf.key: _describe(leaf) for leaf in (*leaves.observation, *leaves.action)}


def _describe(leaf: Leaf) -> str:
    """Say what a network depends on in the leaf, in words that are both compared and shown in the error."""
    if leaf.kind == "text":
        return "text"
    if leaf.key == MASK or not leaf.choices:
        return f"of shape {leaf.shape}"
    if leaf.kind == "onehot":
        return f"a one-hot choice among {list(leaf.choices)}"
    return f"a choice among {list(leaf.choices)}"
