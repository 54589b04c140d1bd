"""Independent random streams from one seed, and keeping them apart from the user's."""

from __future__ import annotations

import secrets
from enum import IntEnum

import numpy as np

# Room is left below 2**31, since C++ vector envs add each env's index to a 32-bit seed.
_SEED_LIMIT = 2**31 - 2**20


class SeedPurpose(IntEnum):
    ENV = 0
    EPISODE = 1
    GLOBALS = 2
    FACTORY = 3
    ACTIONS = 4
    EVALUATION = 5
    LEARNER = 6


def draw_seed() -> int:
    return secrets.randbelow(_SEED_LIMIT)


def seed_sequence(seed: int, purpose: SeedPurpose, *path: int) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(int(purpose), *path))


def derive_seed(seed: int, purpose: SeedPurpose, *path: int) -> int:
    """Never 0, which some envs take for no seed."""
    return 1 + int(seed_sequence(seed, purpose, *path).generate_state(1, np.uint64)[0]) % (_SEED_LIMIT - 1)


def distinct_seeds(seed: int, count: int) -> tuple[int, ...]:
    """A longer list starts with the shorter one."""
    seeds: dict[int, None] = {}
    index = 0
    while len(seeds) < count:
        seeds[derive_seed(seed, SeedPurpose.EVALUATION, index)] = None
        index += 1
    return tuple(seeds)
