"""An env's specs, as a value."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from gymnasium import Space, spaces

from ..common.text import format_table
from .leaves import MASK, PRESENT, Array, Key, Leaf, binary_leaf, space_leaves
from .masks import ActionMask
from .space_json import MAX_ELEMENTS, decode_space, encode_space
from .spec_leaves import SpecLeaves

if TYPE_CHECKING:
    from torchrl.data import Composite, TensorSpec

ROLES = ("observation", "action", "reward")


@dataclass(frozen=True, eq=False)
class EnvSpecs:
    """What one env observes, accepts and pays. Equality is exact.

    The `*_space` fields are gymnasium's, and None for a TorchRL or a PettingZoo env. The `*_spec`
    properties are TorchRL's, unbatched and keyed as the batch is; torch is imported when one is first read.
    """

    observation_space: Space[Any] | None
    action_space: Space[Any] | None
    reward_space: Space[Any] | None = None
    _mask: tuple[Literal["observation", "info"], int] | None = field(default=None, repr=False)
    _torchrl: Mapping[str, tuple[Leaf, ...]] | None = field(default=None, repr=False)
    _counters: tuple[Key, ...] = field(default=(), repr=False)  # which built-in policies skip; no part of equality
    _groups: Mapping[str, tuple[str, ...]] = field(default_factory=dict, repr=False)  # nor is this

    @property
    def groups(self) -> dict[str, list[str]]:
        """The names of each group's agents. It is empty for an env with one agent."""
        return {group: list(agents) for group, agents in self._groups.items()}

    def of_agent(self, group: str) -> EnvSpecs:
        """What one agent of a group observes, accepts and is paid, keyed as within the group."""
        if group not in self._groups:
            raise ValueError(f"there is no group {group!r}; there are {list(self._groups)}")

        def one(leaf: Leaf) -> Leaf:
            low, high = (np.asarray(bound[0]) for bound in (leaf.low, leaf.high))
            return replace(leaf, key=leaf.key[1:], path=leaf.key[1:], shape=leaf.shape[1:], low=low, high=high)

        own = {
            role: tuple(one(x) for x in leaves if x.key[0] == group and x.shape)
            for role, leaves in self._leaves.by_role.items()
        }
        ignored = [key[1:] for key in self._counters if key[0] == group]
        ignored += [leaf.key for leaf in own["observation"] if leaf.key[:1] in (PRESENT, ("info",))]
        return EnvSpecs(None, None, _torchrl=own, _counters=tuple(ignored))

    @property
    def observation_spec(self) -> Composite:
        """Everything that a policy observes, the action mask included."""
        return self._composite("observation")

    @property
    def action_spec(self) -> TensorSpec:
        """A leaf, unless the action space is nested."""
        return self._spec_under("action")

    @property
    def reward_spec(self) -> TensorSpec:
        """Of shape `(1,)`, or `(k,)` for an env with a `reward_space`."""
        return self._spec_under("reward")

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
        if len(paid := self._leaves.returned_rewards) > 1:
            raise ValueError(
                f"this env has the rewards {', '.join(leaf.name for leaf in paid)}. Which is to be learned from? Name "
                "it 'reward', as with TorchRL's RenameTransform, or join them with LineariseRewards."
            )
        return paid[0].key

    def observation_size(self, key: str | None = None) -> int:
        """The numbers in the observation, or under a key such as `"observation.goal"`. An index counts as one-hot.

        With no key, text, action masks and a TorchRL env's counters are left out.
        """
        leaves = [leaf for leaf in self._leaves.observation if leaf.kind != "text"]
        return _size([x for x in leaves if key or not (MASK[0] in x.key or x.key in self._counters)], key)

    def action_size(self, key: str | None = None) -> int:
        """The outputs that a network needs: one for each option of a discrete action, or for each number of another."""
        return _size([leaf for leaf in self._leaves.action if leaf.kind != "text"], key)

    def _composite(self, role: str) -> Composite:
        from .torch_specs import to_composite

        return to_composite(self._leaves.by_role[role], self._groups)

    def _spec_under(self, role: str) -> TensorSpec:
        leaves, composite = self._leaves.by_role[role], self._composite(role)
        if self._torchrl is None:
            return composite[role]
        return composite[leaves[0].key] if len(leaves) == 1 else composite

    @cached_property
    def _leaves(self) -> SpecLeaves:
        if self._torchrl is not None:
            observation, action, reward = (self._torchrl[role] for role in ROLES)
            return SpecLeaves(observation, action, reward, None, self._groups, self._counters)
        assert self.observation_space is not None and self.action_space is not None
        observation = tuple(space_leaves(self.observation_space, ("observation",)))
        mask = None if self._mask is None else ActionMask(*self._mask)
        if mask is not None:
            observation += (binary_leaf(MASK, (mask.size,), bool),)
        action = tuple(space_leaves(self.action_space, ("action",)))
        (leaf,) = space_leaves(self.reward_space or spaces.Box(-np.inf, np.inf, (1,)), ("reward",))
        low, high = (bound.astype(np.float32).ravel() for bound in (leaf.low, leaf.high))
        reward = (replace(leaf, kind="box", shape=low.shape, dtype=low.dtype, low=low, high=high),)
        return SpecLeaves(observation, action, reward, mask, self._groups, self._counters)

    def to_dict(self) -> dict[str, Any]:
        """Return the specs as JSON data."""
        notes = {"counters": list(map(list, self._counters)), "groups": self.groups}
        return self._compared() | {name: note for name, note in notes.items() if note}

    def _compared(self) -> dict[str, Any]:
        if self._torchrl is not None:
            return {"torchrl": {role: [leaf.to_dict() for leaf in self._torchrl[role]] for role in ROLES}}
        data: dict[str, Any] = {}
        for role in ROLES:
            space = getattr(self, f"{role}_space")
            data[f"{role}_space"] = None if space is None else encode_space(space, role)
        return data | {"action_mask": self._mask and {"source": self._mask[0], "size": self._mask[1]}}

    @classmethod
    def from_torchrl(cls, env: Any) -> EnvSpecs:
        """Read those of a live TorchRL env; of one member, if it is batched."""
        from .torch_specs import counters_of, env_leaves, groups_of

        return cls(
            None, None, _torchrl=(leaves := env_leaves(env)), _counters=counters_of(env, leaves), _groups=groups_of(env)
        )

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> EnvSpecs:
        """Read `to_dict`'s data. Raises `ValueError` if it is anything else."""
        try:
            if _elements(data) > MAX_ELEMENTS:
                raise ValueError(f"they are past the size limit of {MAX_ELEMENTS} elements")
            if "torchrl" in data:
                leaves = {role: tuple(map(Leaf.from_dict, data["torchrl"][role])) for role in ROLES}
                groups = {group: tuple(map(str, agents)) for group, agents in dict(data.get("groups", {})).items()}
                return cls(None, None, None, None, leaves, tuple(map(tuple, data.get("counters", ()))), groups)
            mask, reward = data["action_mask"], data["reward_space"]
            return cls(
                decode_space(data["observation_space"]),
                decode_space(data["action_space"]),
                reward and decode_space(reward),
                mask and (mask["source"], int(mask["size"])),
            )
        except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"these are not valid specs: {type(error).__name__}: {error}") from None

    def __str__(self) -> str:
        """A table of the batch's keys."""
        rows: list[Sequence[Any]] = [("key", "kind", "shape", "dtype", "low", "high")]
        for leaf in (leaf for leaves in self._leaves.by_role.values() for leaf in leaves):
            numbers = ("", "", "") if leaf.kind == "text" else (leaf.dtype, _bound(leaf.low), _bound(leaf.high))
            kind = f"{leaf.kind} of {leaf.choices[0]}" if len(set(leaf.choices)) == 1 else leaf.kind
            rows.append((leaf.name, kind, leaf.shape, *numbers))
        return format_table(rows)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EnvSpecs) and self._compared() == other._compared()

    def __hash__(self) -> int:
        return hash(json.dumps(self._compared()))

    def __reduce__(self) -> tuple[Any, ...]:
        return EnvSpecs.from_dict, (self.to_dict(),)


def leaves_of(specs: EnvSpecs) -> SpecLeaves:
    """The flat view of the specs, for the rest of rollspec. A member of `EnvSpecs` would be promised to users."""
    return specs._leaves


def _size(leaves: Sequence[Leaf], key: str | None) -> int:
    if not (found := [leaf for leaf in leaves if key is None or f".{key}." in f".{leaf.name}."]):
        raise ValueError(f"these specs have no numbers under {key!r}; they have {[leaf.name for leaf in leaves]}")
    return sum(sum(leaf.choices) if leaf.kind == "index" else leaf.size for leaf in found)


def _bound(values: Array) -> str:
    if len(distinct := np.unique(values)) == 1:
        return f"{distinct[0]:.4g}"
    if 0 < values.size <= 6:
        return f"[{' '.join(f'{value:.4g}' for value in values.ravel())}]"
    return f"{distinct[0]:.4g} to {distinct[-1]:.4g}" if values.size else ""


def _elements(data: Any) -> float:
    """Count what decoding would allocate, before it does."""
    if isinstance(data, list):
        return sum(_elements(item) for item in data if isinstance(item, Mapping))
    if not isinstance(data, Mapping):
        return 0
    shape = data["n"] if data.get("type") == "MultiBinary" else data.get("shape", data.get("size", 0))
    return abs(float(np.prod(shape, dtype=float))) + sum(map(_elements, data.values()))
