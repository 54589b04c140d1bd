"""Deriving many independent seeds from the one that the user gives.

Each use of randomness names its purpose and a path, such as an env's index. What it draws therefore does not depend on
how many workers there are, or on what else has drawn before.
"""

from __future__ import annotations

import secrets
from enum import IntEnum

import numpy as np

# Room is left below 2**31, since C++ vector envs add each env's index to a 32-bit seed.
_SEED_LIMIT = 2**31 - 2**20


class SeedPurpose(IntEnum):
    """What a derived seed is for. Stored runs depend on these values, so they must never change."""

    ENV = 0  # an env's first reset
    EPISODE = 1  # the reset that begins one of an env's later episodes
    GLOBALS = 2  # the global generators, while envs or a policy run
    FACTORY = 3  # the global generators, while a policy is built
    ACTIONS = 4  # random actions
    EVALUATION = 5  # the episodes of an evaluation
    LEARNER = 6  # the global generators, while an algorithm is built and trains


def draw_seed() -> int:
    """Return a seed from the operating system, for a user who gave none."""
    return secrets.randbelow(_SEED_LIMIT)


def seed_sequence(seed: int, purpose: SeedPurpose, *path: int) -> np.random.SeedSequence:
    """Return what `np.random.default_rng` needs to make the generator for this purpose and path."""
    return np.random.SeedSequence(seed, spawn_key=(int(purpose), *path))


def derive_seed(seed: int, purpose: SeedPurpose, *path: int) -> int:
    """Return the seed for this purpose and path. It is never 0, which some envs take to mean no seed."""
    (random_bits,) = seed_sequence(seed, purpose, *path).generate_state(1, np.uint64).tolist()
    return 1 + int(random_bits) % (_SEED_LIMIT - 1)


def distinct_seeds(seed: int, count: int) -> tuple[int, ...]:
    """Return a different seed for each of `count` evaluation episodes. A larger count only adds seeds at the end."""
    seeds: list[int] = []
    taken: set[int] = set()
    index = 0
    while len(seeds) < count:
        candidate = derive_seed(seed, SeedPurpose.EVALUATION, index)
        index += 1
        if candidate not in taken:
            seeds.append(candidate)
            taken.add(candidate)
    return tuple(seeds)
