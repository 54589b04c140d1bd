"""With `local_worker=True` the caller steps the last share of the envs, and no result changes."""

import os
import random
import signal
from functools import partial

import numpy as np
import pytest
import torch
import toy_envs
from gymnasium.utils.env_checker import data_equivalence
from support import assert_same, collect, make, take

from rollspec.collectors import EnvError, VectorEnv
from rollspec.policies import actor_critic
from rollspec.specs import EnvRecipe


class Noisy(toy_envs.GlobalNoise):
    def variable(self):
        return os.environ.get("LEVEL")

    def pid(self):
        return os.getpid()


def global_draws():
    return random.random(), np.random.random(), torch.rand(()).item()


def seed_globals():
    random.seed(1)
    np.random.seed(1)
    torch.manual_seed(1)


def test_a_vector_env_gives_the_same_steps_and_leaves_the_callers_generators_alone():
    def play(local_worker):
        with VectorEnv(Noisy, 3, num_workers=2, local_worker=local_worker) as envs:
            steps = [envs.reset(seed=0)] + [(envs.step(np.zeros(3, int)), global_draws()) for _ in range(12)]
            return steps, [pid == os.getpid() for pid in envs.call("pid")]

    seed_globals()
    expected, _ = play(local_worker=False)
    seed_globals()
    steps, are_here = play(local_worker=True)
    assert are_here == [False, False, True]
    assert data_equivalence(steps, expected, exact=True)


@pytest.mark.parametrize(
    ("env", "options"),
    [(Noisy, {}), (Noisy, {"num_workers": 1}), (Noisy, {"inference": "halves"}), (toy_envs.Worded, {})],
)
def test_a_collector_gives_the_same_batches(env, options):
    options = {"policy_factory": actor_critic, "num_workers": 2, "inference": "central", "batches": 2} | options
    ours, expected = (collect(env, local_worker=local_worker, **options) for local_worker in (True, False))
    assert ours.to_dict().keys() == expected.to_dict().keys()
    assert_same(ours, expected)


def test_a_state_goes_on_with_or_without_it():
    with make(toy_envs.Walk, policy_factory=actor_critic, num_workers=2, local_worker=True) as ours:
        take(ours)
        assert ours.inference == "central"
        with make(toy_envs.Walk, policy_factory=actor_critic, num_workers=2, inference="central") as other:
            other.load_state_dict(ours.state_dict())
            assert_same(take(other), take(ours))
            ours.load_state_dict(other.state_dict())
            assert_same(take(other), take(ours))


def test_a_recipes_variables_are_set_only_for_its_envs():
    with VectorEnv(EnvRecipe(f"{__name__}:Noisy", environ={"LEVEL": "3"}), 1, local_worker=True) as envs:
        assert envs.call("variable") == ("3",)
        assert "LEVEL" not in os.environ


def test_an_env_that_raises_in_the_caller_is_named_or_replaced():
    envs = [toy_envs.Counter, partial(toy_envs.Faulty, once="once")]
    with pytest.warns(RuntimeWarning) as caught:
        batch = collect(envs, num_workers=2, local_worker=True, max_restarts=1)
    assert "env 1" in str(caught[0].message)
    assert batch["next", "truncated"][1, 1]
    with pytest.raises(EnvError, match=r"(?s)env 1.*boom"):
        collect([toy_envs.Counter, toy_envs.Faulty], num_workers=2, local_worker=True)


def test_another_worker_that_is_killed_leaves_no_trace():
    options = {"num_workers": 2, "local_worker": True, "max_restarts": 1}
    expected = collect(toy_envs.Pids, batches=2, **options)
    with make(toy_envs.Pids, **options) as collector, pytest.warns(RuntimeWarning, match="replacing"):
        first = take(collector)
        os.kill(collector.call_env("pid")[0], signal.SIGKILL)
        assert_same(torch.cat([first, take(collector)], 1), expected)


def test_what_needs_other_processes_is_refused():
    tensor = torch.zeros(1)
    with pytest.raises(ValueError, match="its own"):
        VectorEnv(EnvRecipe("toy_envs:Counter", isolated=True), 2, local_worker=True)
    with pytest.raises(ValueError, match="its own"):
        VectorEnv(toy_envs.Counter, 2, num_workers="each", local_worker=True)
    with pytest.raises(ValueError, match="captured tensors"):
        VectorEnv(lambda: toy_envs.Counter(length=len(tensor)), 2, local_worker=True)
    with pytest.raises(ValueError, match="local_worker"):
        make(toy_envs.Counter, inference="workers", local_worker=True)
    with pytest.raises(TypeError, match="true or false"):
        make(toy_envs.Counter, local_worker="yes")
