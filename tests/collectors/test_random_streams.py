"""No two processes, and no process and its replacement, ever draw the same numbers."""

import os
import random
import signal
import sys
from functools import partial

import numpy as np
import pytest
import torch
import toy_envs
from support import acts, collect

from rollspec.collectors import VectorEnv, WorkerPool


def draw():
    """Importing torch would take a worker seconds, so only one that has it draws from it."""
    numbers = [random.random(), np.random.random()]
    if "torch" in sys.modules:
        numbers.append(sys.modules["torch"].rand((), dtype=float).item())
    return numbers


class Drawing(toy_envs.Pids):
    """Its draws leave no mark on its observations, so it can be restored."""

    def draw(self):
        return draw()

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"noise": np.random.random(), "draws": draw()}


def assert_distinct(draws):
    numbers = np.ravel(draws)
    assert len(set(numbers)) == len(numbers) > 1


def test_the_workers_of_two_pools_each_draw_their_own():
    builders = [lambda tick: Drawing()] * 2
    draws = []
    with WorkerPool(builders) as one, WorkerPool(builders) as other:
        for pool in (one, other):
            for index in range(2):
                pool.submit(index, "draw")
                draws.append(pool.result()[1])
    assert_distinct(draws)


def test_two_unseeded_vector_envs_each_draw_their_own():
    with VectorEnv(Drawing, 2, num_workers=2) as one, VectorEnv(Drawing, 2, num_workers=2) as other:
        assert_distinct([one.call("draw"), other.call("draw")])


def test_a_worker_that_is_restored_twice_never_repeats_itself():
    with VectorEnv(Drawing, 1, num_workers=1, max_restarts=2) as envs:
        envs.reset(seed=0)
        draws = [envs.step([0])[4]["draws"][0]]
        for _ in range(2):
            envs.reset()
            os.kill(envs.call("pid")[0], signal.SIGKILL)
            with pytest.warns(RuntimeWarning, match="SIGKILL"):
                draws.append(envs.step([0])[4]["draws"][0])
    assert_distinct(draws)


def test_the_policy_and_the_envs_never_draw_the_same_numbers(mode):
    def noisy(observation):
        return torch.zeros(len(observation), dtype=torch.long), torch.tensor(np.random.random(len(observation))).float()

    batch = collect(Drawing, acts(noisy, out_keys=["action", "noise"]), steps=8, info_keys=["noise"], **mode)
    assert_distinct([batch["noise"].flatten(), batch["next", "info", "noise"].flatten()])


def test_a_function_of_a_global_generator_draws_from_the_workers_own():
    functions = [random.random, np.random.random, partial(torch.rand, (), generator=torch.default_generator)]

    class Imported(toy_envs.Counter):
        def draw(self):
            return [float(function()) for function in functions]

    with WorkerPool([lambda tick: Imported()] * 2) as pool:
        for index in range(2):
            pool.submit(index, "draw")
        assert_distinct([pool.result()[1] for _ in range(2)])


def test_a_generator_that_each_worker_would_copy_is_warned_of(recwarn):
    def make(generator):
        return toy_envs.Counter()

    VectorEnv([partial(make, np.random.default_rng()) for _ in range(2)], num_workers=2).close()
    assert not recwarn
    with pytest.warns(UserWarning, match="Generator of your process"):
        VectorEnv(partial(make, np.random.default_rng()), 2, num_workers=2).close()
