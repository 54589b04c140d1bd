"""The flat arrays that envs, policies and batches exchange, keyed as the batch is."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from ...common.keys import Key
from ...specs import EnvSpecs
from ...specs.env_specs import leaves_of
from ...specs.leaves import Array
from ..processes.shared_memory import Field

IS_INIT: Key = ("is_init",)
TERMINATED: Key = ("next", "terminated")
TRUNCATED: Key = ("next", "truncated")
DONE: Key = ("next", "done")
TRAJ_IDS: Key = ("collector", "traj_ids")
ROOT_FLAGS: tuple[Key, ...] = (("done",), ("terminated",), ("truncated",))
# These never reach a batch.
REWARDS: Key = ("", "rewards")  # all components, as the env gave them
RETURNS: Key = ("", "returns")
NEEDS_RESET: Key = ("", "over")  # the episode has ended, and the env has yet to be reset
AUTORESET: Key = ("", "autoreset")  # what the coming step is to do about that
WITH_INFOS: Key = ("", "with infos")  # whether it is to report every info whole

Fields = Mapping[Key, Field]
Arrays = dict[Key, Array]
_FLAG = Field((1,), np.dtype(bool))


class Layout:
    def __init__(self, specs: EnvSpecs) -> None:
        self.specs = specs
        self.mask = leaves_of(specs).mask
        self.observation, self.action, self.reward = (
            leaves_of(specs).by_role[r] for r in ("observation", "action", "reward")
        )

    @cached_property
    def before(self) -> Fields:
        """What the policy acts on."""
        return {**{leaf.key: Field(leaf.shape, leaf.dtype) for leaf in self.observation}, IS_INIT: _FLAG}

    @cached_property
    def after(self) -> Fields:
        """What a step gives."""
        leaves = {("next", *leaf.key): Field(leaf.shape, leaf.dtype) for leaf in self.observation + self.reward}
        return {**leaves, TERMINATED: _FLAG, TRUNCATED: _FLAG}

    @cached_property
    def row(self) -> Fields:
        """All of a batch that the specs foretell."""
        flags = dict.fromkeys([DONE, ("next", *IS_INIT), *ROOT_FLAGS], _FLAG)
        return {**self.before, **self.after, **flags, TRAJ_IDS: Field((), np.dtype(np.int64))}

    @cached_property
    def taken(self) -> set[Key]:
        """The keys that a policy may not write."""
        return {key for key in self.row if key[0] in ("next", "collector")}

    @cached_property
    def step(self) -> Fields:
        """A group's arrays. Actions, and observations in a box, have the env's own dtypes here."""
        own = {leaf.key: Field(leaf.shape, leaf.env_dtype) for leaf in self.action}
        for leaf in (leaf for leaf in self.observation if leaf.kind == "box"):
            own[leaf.key] = own["next", *leaf.key] = Field(leaf.shape, leaf.env_dtype)
        totals = Field((sum(leaf.size for leaf in self.reward),), np.dtype(np.float64))
        flag, code = Field((), np.dtype(bool)), Field((), np.dtype(np.uint8))
        own |= {REWARDS: totals, RETURNS: totals, NEEDS_RESET: flag, AUTORESET: code, WITH_INFOS: flag}
        return {**self.before, **self.after, **own}


def numeric(fields: Fields) -> Fields:
    """Text cannot live in shared memory, and travels in messages."""
    return {key: field for key, field in fields.items() if field.dtype != object}


def allocate(fields: Fields, *leading: int) -> Arrays:
    return {key: np.zeros((*leading, *field.shape), field.dtype) for key, field in fields.items()}
