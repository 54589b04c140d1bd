"""Which leaves (arrays) of an env's specs a built-in policy reads and writes. The factories ask here."""

from __future__ import annotations

from collections.abc import Sequence

from ..common.keys import as_key
from ..specs import EnvSpecs
from ..specs.env_specs import leaves_of
from ..specs.leaves import MASK, PRESENT, Leaf


def only_action(specs: EnvSpecs) -> Leaf:
    """Return the action's leaf. Raises `ValueError` unless there is one agent, whose action has one part."""
    if specs.groups:
        raise ValueError("this env has several agents, and of the built-in policies only actor_critic is for those")
    leaves = leaves_of(specs).action
    if len(leaves) != 1:
        names = ", ".join(leaf.name for leaf in leaves)
        raise ValueError(
            f"the action has several parts ({names}), and the built-in policies write one. "
            "Join them with gymnasium.wrappers.TransformAction, or use a policy of your own."
        )
    return leaves[0]


def observation_leaves(specs: EnvSpecs, in_keys: Sequence[str | Sequence[str]] | None) -> list[Leaf]:
    """Return the leaves to encode, in the specs' order. Text and the action mask are never among them.

    A key in `in_keys` stands for all the leaves under it. With no `in_keys`, all leaves are read but a TorchRL env's
    counters of steps and rewards.
    """
    readable = [leaf for leaf in leaves_of(specs).observation if leaf.kind != "text" and leaf.key != MASK]
    if in_keys is None:
        counters = leaves_of(specs).counters
        return [leaf for leaf in readable if leaf.key not in counters]
    if isinstance(in_keys, str):
        in_keys = [in_keys]

    chosen = []
    for key in in_keys:
        name = ".".join(as_key(key))
        matches = [leaf for leaf in readable if leaf.name == name or leaf.name.startswith(f"{name}.")]
        if not matches:
            raise ValueError(f"in_keys names {name!r}, but the observation has {[leaf.name for leaf in readable]}")
        chosen += matches
    return [leaf for leaf in readable if leaf in chosen]


def central_leaves(specs: EnvSpecs) -> list[Leaf]:
    """Return what a central critic reads: the env's global `state`, or else the observations of all its agents."""
    observed = []
    for leaf in observation_leaves(specs, in_keys=None):
        is_mask_or_info = "action_mask" in leaf.key or "info" in leaf.key
        says_who_is_present = leaf.key[1:] == PRESENT
        if not is_mask_or_info and not says_who_is_present:
            observed.append(leaf)

    global_state = [leaf for leaf in observed if leaf.key[0] == "state"]
    if global_state:
        return global_state
    return observed
