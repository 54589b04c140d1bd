"""`EnvSpecs`: the shapes, dtypes and bounds of an env's data, as a value that can be compared and stored."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gymnasium import Space

from .leaves import MASK_NAME, Key, Leaf
from .masks import ActionMask
from .space_json import check_total_size, decode_space, encode_space
from .spec_leaves import SpecLeaves
from .spec_table import spec_table

if TYPE_CHECKING:
    from torchrl.data import Composite, TensorSpec
    from torchrl.envs import EnvBase


@dataclass(frozen=True, eq=False)
class EnvSpecs:
    """The shapes, dtypes and bounds of what one env observes, accepts and pays.

    Two specs are equal if those are exactly the same. The agents' names, and which keys are a TorchRL env's counters,
    are not compared.

    The `*_space` fields are gymnasium's, and None for a TorchRL or a PettingZoo env. The `*_spec`
    properties are TorchRL's, unbatched and keyed as the batch is; torch is imported when one is first read.
    """

    # A gymnasium env is described by these four fields.
    observation_space: Space[Any] | None
    action_space: Space[Any] | None
    reward_space: Space[Any] | None = None
    _mask: ActionMask | None = field(default=None, repr=False)
    # Any other env has no spaces, and is described by this one.
    _given_leaves: SpecLeaves | None = field(default=None, repr=False)

    @property
    def groups(self) -> dict[str, list[str]]:
        """The names of each group's agents. It is empty for an env with one agent."""
        if self._given_leaves is None:
            return {}
        return {group: list(agents) for group, agents in self._given_leaves.groups.items()}

    def of_agent(self, group: str) -> EnvSpecs:
        """What one agent of a group observes, accepts and is paid, keyed as within the group."""
        if group not in self.groups:
            raise ValueError(f"there is no group {group!r}; there are {list(self.groups)}")
        return specs_from_leaves(self._leaves.of_agent(group))

    @property
    def observation_spec(self) -> Composite:
        """Everything that a policy observes, the action mask included."""
        return self._composite("observation")

    @property
    def action_spec(self) -> TensorSpec:
        """A leaf, unless the action space is nested."""
        return self._spec_without_key("action")

    @property
    def reward_spec(self) -> TensorSpec:
        """Of shape `(1,)`, or `(k,)` for an env with a `reward_space`."""
        return self._spec_without_key("reward")

    @property
    def full_action_spec(self) -> Composite:
        """The action under its keys in the batch."""
        return self._composite("action")

    @property
    def full_reward_spec(self) -> Composite:
        """The reward under its keys in the batch's `next`."""
        return self._composite("reward")

    @property
    def reward_key(self) -> Key:
        """Where the reward is in the batch's `next`. Raises `ValueError` if there are several, and none is `reward`."""
        rewards = self._leaves.returned_rewards
        if len(rewards) > 1:
            names = ", ".join(leaf.name for leaf in rewards)
            raise ValueError(
                f"this env has the rewards {names}. Which is to be learned from? Name "
                "it 'reward', as with TorchRL's RenameTransform, or join them with LineariseRewards."
            )
        return rewards[0].key

    def observation_size(self, key: str | None = None) -> int:
        """The numbers in the observation, or under a key such as `"observation.goal"`. An index counts as one-hot.

        With no key, text, action masks and a TorchRL env's counters are left out.
        """
        leaves: Sequence[Leaf] = self._leaves.observation
        if not key:
            counters = self._leaves.counters
            leaves = [leaf for leaf in leaves if MASK_NAME not in leaf.key and leaf.key not in counters]
        return _count_numbers(leaves, key)

    def action_size(self, key: str | None = None) -> int:
        """The outputs that a network needs: one for each option of a discrete action, or for each number of another."""
        return _count_numbers(self._leaves.action, key)

    def to_dict(self) -> dict[str, Any]:
        """Return the specs as JSON data."""
        if self._given_leaves is not None:
            return self._given_leaves.to_dict()
        mask = None
        if self._mask is not None:
            mask = {"source": self._mask.source, "size": self._mask.size}
        return {
            "observation_space": _encode_optional_space(self.observation_space, "observation"),
            "action_space": _encode_optional_space(self.action_space, "action"),
            "reward_space": _encode_optional_space(self.reward_space, "reward"),
            "action_mask": mask,
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> EnvSpecs:
        """Read `to_dict`'s data. Raises `ValueError` if it is anything else."""
        try:
            check_total_size(data)
            if "torchrl" in data:
                return cls(None, None, _given_leaves=SpecLeaves.from_dict(data))
            mask = data["action_mask"]
            reward = data["reward_space"]
            return cls(
                observation_space=decode_space(data["observation_space"]),
                action_space=decode_space(data["action_space"]),
                reward_space=decode_space(reward) if reward else None,
                _mask=ActionMask(mask["source"], int(mask["size"])) if mask else None,
            )
        except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"these are not valid specs: {type(error).__name__}: {error}") from None

    @classmethod
    def from_torchrl(cls, env: EnvBase) -> EnvSpecs:
        """Read the specs of a live TorchRL env. If it is batched, they are those of one member."""
        from .torch_specs import read_leaves  # This imports torch.

        return cls(None, None, _given_leaves=read_leaves(env))

    @cached_property
    def _leaves(self) -> SpecLeaves:
        if self._given_leaves is not None:
            return self._given_leaves
        assert self.observation_space is not None and self.action_space is not None
        return SpecLeaves.from_spaces(self.observation_space, self.action_space, self.reward_space, self._mask)

    def _composite(self, role: str) -> Composite:
        from .torch_specs import to_composite  # This imports torch.

        return to_composite(self._leaves.by_role[role], self._leaves.groups)

    def _spec_without_key(self, role: str) -> TensorSpec:
        """Take the action's or the reward's spec out of the composite, if it is all under one key there."""
        composite = self._composite(role)
        if self._given_leaves is None:
            return composite[role]
        leaves = self._given_leaves.by_role[role]
        if len(leaves) == 1:
            return composite[leaves[0].key]
        return composite

    def __str__(self) -> str:
        """A table of the batch's keys."""
        return spec_table(self._leaves)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EnvSpecs) and compared_fields(self) == compared_fields(other)

    def __hash__(self) -> int:
        return hash(json.dumps(compared_fields(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return EnvSpecs.from_dict, (self.to_dict(),)


# What follows is for the rest of rollspec. These are functions because a member of `EnvSpecs` is promised to users.


def leaves_of(specs: EnvSpecs) -> SpecLeaves:
    """Return the specs as flat lists of arrays."""
    return specs._leaves  # noqa: SLF001


def specs_from_spaces(
    observation_space: Space[Any], action_space: Space[Any], reward_space: Space[Any] | None, mask: ActionMask | None
) -> EnvSpecs:
    """Return the specs of a gymnasium env."""
    return EnvSpecs(observation_space, action_space, reward_space, _mask=mask)


def specs_from_leaves(leaves: SpecLeaves) -> EnvSpecs:
    """Return the specs of an env that has no spaces."""
    return EnvSpecs(None, None, _given_leaves=leaves)


def compared_fields(specs: EnvSpecs) -> dict[str, Any]:
    """Return the JSON data that decides equality. Counters and groups describe no array, so they are left out."""
    data = specs.to_dict()
    data.pop("counters", None)
    data.pop("groups", None)
    return data


def _encode_optional_space(space: Space[Any] | None, role: str) -> dict[str, Any] | None:
    return None if space is None else encode_space(space, role)


def _count_numbers(leaves: Sequence[Leaf], key: str | None) -> int:
    """Count the numbers in the leaves whose names hold the dotted `key`. An index counts as a one-hot vector."""
    numeric = [leaf for leaf in leaves if leaf.kind != "text"]
    selected = numeric
    if key is not None:
        selected = [leaf for leaf in numeric if f".{key}." in f".{leaf.name}."]
    if not selected:
        raise ValueError(f"these specs have no numbers under {key!r}; they have {[leaf.name for leaf in numeric]}")
    count = 0
    for leaf in selected:
        count += sum(leaf.choices) if leaf.kind == "index" else leaf.size
    return count
