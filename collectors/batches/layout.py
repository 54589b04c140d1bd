"""The names, shapes and dtypes of the flat arrays that envs, policies and batches exchange.

Arrays are keyed as the batch is, by tuples such as `("next", "reward")`. Their first dimension is the env.
"""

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
INFO: Key = ("next", "info")  # The entries that `info_keys` names are under this.

# TorchRL expects these flags in a batch, where they are always False.
ROOT_FLAGS: tuple[Key, ...] = (("done",), ("terminated",), ("truncated",))
NEXT_IS_INIT: Key = ("next", "is_init")

# These arrays serve a step, and never reach a batch. No env can have a key that starts with the empty string.
REWARDS: Key = ("", "rewards")  # All components of the reward, in float64.
RETURNS: Key = ("", "returns")  # Their sums over the episode so far.
NEEDS_RESET: Key = ("", "over")  # The episode has ended, and the env has yet to be reset.
AUTORESET: Key = ("", "autoreset")  # The autoreset mode of the coming step, as an index into `AUTORESET_MODES`.
WITH_INFOS: Key = ("", "with infos")  # Whether the coming step is to report every info whole.

Fields = Mapping[Key, Field]
Arrays = dict[Key, Array]

_FLAG = Field((1,), np.dtype(bool))


class Layout:
    """The arrays for envs with these specs.

    Attributes:
        observation, action, reward: The leaves of each. The observation's include the flat action mask, if any.
        env_observation: The leaves of the observation as the env returns it, so without that mask.
        text_action: The leaves of the action that cannot be in shared memory.
        mask: Where a gymnasium env gives its action mask, if it has one.
        groups: The names of each group's agents. It is empty for an env with one agent.
    """

    def __init__(self, specs: EnvSpecs) -> None:
        leaves = leaves_of(specs)
        self.specs = specs
        self.observation = leaves.observation
        self.env_observation = leaves.env_observation
        self.action = leaves.action
        self.text_action = [leaf for leaf in leaves.action if leaf.kind == "text"]
        self.reward = leaves.reward
        self.mask = leaves.mask
        self.groups = leaves.groups

    @cached_property
    def before(self) -> Fields:
        """What the policy acts on, before a step."""
        fields = {leaf.key: Field(leaf.shape, leaf.dtype) for leaf in self.observation}
        fields[IS_INIT] = _FLAG
        return fields

    @cached_property
    def after(self) -> Fields:
        """What a step gives."""
        fields = {("next", *leaf.key): Field(leaf.shape, leaf.dtype) for leaf in self.observation + self.reward}
        fields[TERMINATED] = _FLAG
        fields[TRUNCATED] = _FLAG
        return fields

    @cached_property
    def row(self) -> Fields:
        """All of a batch's row that follows from the specs. The policy's outputs come on top."""
        fields = {**self.before, **self.after}
        for key in (DONE, NEXT_IS_INIT, *ROOT_FLAGS):
            fields[key] = _FLAG
        fields[TRAJ_IDS] = Field((), np.dtype(np.int64))
        return fields

    @cached_property
    def reserved_keys(self) -> set[Key]:
        """The keys that a policy may not write."""
        return {key for key in self.row if key[0] in ("next", "collector")}

    @cached_property
    def step(self) -> Fields:
        """The arrays that a step reads and writes. Actions, and observations in a box, have the env's own dtypes."""
        fields = {**self.before, **self.after}
        for leaf in self.action:
            fields[leaf.key] = Field(leaf.shape, leaf.env_dtype)
        for leaf in self.observation:
            if leaf.kind == "box":
                fields[leaf.key] = Field(leaf.shape, leaf.env_dtype)
                fields["next", *leaf.key] = Field(leaf.shape, leaf.env_dtype)

        reward_size = sum(leaf.size for leaf in self.reward)
        fields[REWARDS] = Field((reward_size,), np.dtype(np.float64))
        fields[RETURNS] = Field((reward_size,), np.dtype(np.float64))
        fields[NEEDS_RESET] = Field((), np.dtype(bool))
        fields[AUTORESET] = Field((), np.dtype(np.uint8))
        fields[WITH_INFOS] = Field((), np.dtype(bool))
        return fields


def numeric_fields(fields: Fields) -> Fields:
    """Those that can be in shared memory."""
    return {key: field for key, field in fields.items() if field.dtype != object}


def text_fields(fields: Fields) -> Fields:
    """Those that hold Python objects, and so travel in messages."""
    return {key: field for key, field in fields.items() if field.dtype == object}


def allocate(fields: Fields, *leading: int) -> Arrays:
    return {key: np.zeros((*leading, *field.shape), field.dtype) for key, field in fields.items()}


def take_rows(arrays: Arrays, rows: slice) -> Arrays:
    """Views of some envs' entries."""
    return {key: array[rows] for key, array in arrays.items()}
