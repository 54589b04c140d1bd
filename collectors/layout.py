"""The arrays that an env group and a rollout exchange, keyed as the batch is."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..specs import EnvSpecs
from ..specs.leaves import Array, Key, Leaf

IS_INIT: Key = ("is_init",)
TERMINATED: Key = ("next", "terminated")
TRUNCATED: Key = ("next", "truncated")
FILLER: Key = ("", "filler")  # the env will spend its coming step on a reset


class Field(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


Fields = Mapping[Key, Field]
Arrays = dict[Key, Array]
_FLAG = Field((1,), np.dtype(bool))


class Ended(NamedTuple):
    """A finished episode, as its group reports it."""

    env: int  # the global index
    return_: Any
    length: int
    info: dict[str, Any]
    seed: int | None


@dataclass(frozen=True)
class Layout:
    specs: EnvSpecs
    info_keys: tuple[Key, ...] = ()

    @property
    def observation(self) -> tuple[Leaf, ...]:
        return self.specs._leaves["observation"]

    @property
    def action(self) -> tuple[Leaf, ...]:
        return self.specs._leaves["action"]

    @property
    def reward(self) -> tuple[Leaf, ...]:
        return self.specs._leaves["reward"]

    @property
    def before(self) -> Fields:
        """What the policy acts on."""
        return {**{leaf.key: Field(leaf.shape, leaf.dtype) for leaf in self.observation}, IS_INIT: _FLAG}

    @property
    def after(self) -> Fields:
        """What a step gives."""
        leaves = {("next", *leaf.key): Field(leaf.shape, leaf.dtype) for leaf in self.observation + self.reward}
        # float32 would round counters and level seeds.
        infos = {("next", "info", *key): Field((), np.dtype(np.float64)) for key in self.info_keys}
        return {**leaves, **infos, TERMINATED: _FLAG, TRUNCATED: _FLAG}

    @property
    def row(self) -> Fields:
        return {**self.before, **self.after}

    @property
    def step(self) -> Fields:
        """A group's arrays. Actions are in the env's own terms here."""
        actions = {leaf.key: Field(leaf.shape, leaf.env_dtype) for leaf in self.action}
        return {**self.row, **actions, FILLER: Field((), _FLAG.dtype)}


def numeric(fields: Fields) -> Fields:
    """Text cannot live in shared memory, and travels in messages."""
    return {key: field for key, field in fields.items() if field.dtype != object}


def allocate(fields: Fields, *leading: int) -> Arrays:
    return {key: np.zeros((*leading, *field.shape), field.dtype) for key, field in fields.items()}


def size_in_bytes(fields: Iterable[Field], *leading: int) -> int:
    return math.prod(leading) * sum(math.prod(field.shape) * field.dtype.itemsize for field in fields)


def as_key(key: str | Iterable[str]) -> Key:
    return (key,) if isinstance(key, str) else tuple(key)
