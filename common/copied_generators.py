"""Warning of a random generator that an env's function has captured, and that several workers would each copy."""

from __future__ import annotations

import random
import sys
import warnings
from collections import Counter
from collections.abc import Sequence

import gymnasium as gym
import numpy as np

from .pickling import find_reachable


def warn_of_copied_generators(makers: Sequence[object]) -> None:
    """`makers` has what builds each env. No copy is seeded anew, since the envs may be meant to draw alike."""
    kinds: tuple[type[object], ...] = (np.random.Generator, np.random.RandomState, random.Random)
    if "torch" in sys.modules:
        kinds += (sys.modules["torch"].Generator,)

    num_envs = Counter(map(id, makers))
    num_copies: Counter[object] = Counter()
    for maker in {id(maker): maker for maker in makers}.values():
        # The generator of an env or of a space is that object's own, and its seed replaces it.
        for generator in find_reachable(maker, kinds, skip=(gym.Env, gym.Space)):
            num_copies[generator] += num_envs[id(maker)]
    for generator, count in num_copies.items():
        if count > 1:
            warnings.warn(
                f"the env's function refers to a {type(generator).__name__} of your process. Each worker gets a copy, "
                "and all will draw the same numbers. Draw from the env's own generator, such as self.np_random.",
                stacklevel=4,
            )
            return
