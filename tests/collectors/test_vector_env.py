"""`VectorEnv`, beside gymnasium's `SyncVectorEnv`."""

import copy
import inspect
import multiprocessing
import os
import signal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers
from support import COMPATIBILITY_PAGE, SAMPLES, assert_stands_in_for, python, script
from toy_spaces import LISTED

from rollspec.collectors import EnvError, VectorEnv
from rollspec.specs import EnvRecipe, SpecRegistry


class Optioned(toy_envs.Walk):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"options": dict(options or {}), "board": np.eye(2) * self.left}


ENVS = {
    "CartPole": partial(gym.make, "CartPole-v1", max_episode_steps=12),
    "Blackjack": partial(gym.make, "Blackjack-v1"),
    "float64": partial(gym.make, "Hopper-v5", max_episode_steps=9),
    "infos": Optioned,
    "reused arrays": partial(toy_envs.Counter, truncate=True),
}


def same(ours, theirs):
    assert data_equivalence(ours, theirs, exact=True), (ours, theirs)


def play_both(ours, theirs, steps=40):
    """Reset what has ended, if nothing else will."""
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    same(ours.reset(seed=3, options={"level": 2}), theirs.reset(seed=3, options={"level": 2}))
    theirs.action_space.seed(0)
    ends = 0
    for _ in range(steps):
        actions = theirs.action_space.sample()
        same(ours.step(actions), result := theirs.step(actions))
        ends += (done := result[2] | result[3]).sum()
        if done.any() and theirs.metadata["autoreset_mode"] is AutoresetMode.DISABLED:
            same(ours.reset(options={"reset_mask": done}), theirs.reset(options={"reset_mask": done}))
    assert ends


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("autoreset", AutoresetMode)
@pytest.mark.parametrize("name", ENVS)
def test_every_step_is_what_sync_vector_env_gives(name, autoreset, workers):
    with VectorEnv(ENVS[name], 3, num_workers=workers, autoreset_mode=autoreset) as ours:
        play_both(ours, SyncVectorEnv([ENVS[name]] * 3, autoreset_mode=autoreset))


@pytest.mark.parametrize("name", LISTED)
def test_every_space_keeps_its_own_dtypes(name):
    make = partial(toy_envs.Echo, LISTED[name])
    with VectorEnv(make, 3, num_workers=0) as ours:
        theirs = SyncVectorEnv([make] * 3)
        same(ours.reset(seed=1), theirs.reset(seed=1))
        for _ in range(3):
            actions = theirs.action_space.sample()
            same(ours.step(actions), theirs.step(actions))


def test_gymnasiums_vector_wrappers_run_on_it():
    def wrapped(envs):
        envs = wrappers.ClipAction(wrappers.NormalizeReward(wrappers.NormalizeObservation(envs)))
        return wrappers.DictInfoToList(envs)

    with VectorEnv(ENVS["float64"], 3, num_workers=2) as ours:
        play_both(wrapped(ours), wrapped(SyncVectorEnv([ENVS["float64"]] * 3)))
        recorded = wrappers.RecordEpisodeStatistics(ours)
        recorded.reset(seed=0)
        infos = [recorded.step(np.zeros((3, 3), np.float32))[4] for _ in range(9)]
        assert infos[-1]["episode"]["l"].tolist() == [9] * 3


def test_it_needs_no_torch():
    source = """
    import sys
    from rollspec.collectors import VectorEnv
    with VectorEnv("toy_envs:Counter", 2, num_workers=1) as envs:
        envs.reset(seed=0), envs.step([0, 1]), envs.load_state_dict(envs.state_dict())
        print(envs.call("has_torch"), "torch" in sys.modules)
    """
    assert python(script(source)).stdout == "(False, False) False\n"


@pytest.mark.parametrize("cached", [False, True])
def test_an_env_is_reset_only_when_asked(cached):
    recipe = EnvRecipe(toy_envs.Counter)
    if cached:
        SpecRegistry().get(recipe)
    with VectorEnv(recipe, 2, num_workers=0) as envs:
        assert envs.get_attr("episode") == (-1, -1)
        assert envs.reset(seed=[5, None])[0].tolist() == [[0], [0]] and envs.get_attr("seed") == (5, None)


def test_attributes_and_methods_reach_each_env():
    with VectorEnv(toy_envs.Counter, 3, num_workers=2) as envs:
        envs.reset()
        envs.set_attr("pay", [1.0, 2.0, 3.0])
        envs.step_async([0, 0, 0])
        with pytest.raises(RuntimeError, match="step_wait"):
            envs.call("pid")
        assert envs.step_wait()[1].tolist() == [1, 2, 3] and envs.call("divide", 6, by=3) == (2, 2, 2)
        with pytest.warns(UserWarning, match="no attribute 'pai'"):
            envs.set_attr("pai", 4)
        assert envs.get_attr("pai") == (4, 4, 4)


def test_reset_options_reach_automatic_resets_too():
    with VectorEnv(partial(Optioned, 1), 1, num_workers=0, reset_options={"level": 3, "side": 1}) as envs:
        assert envs.reset(options={"level": 4})[1]["options"]["level"] == 4
        envs.step([0])
        assert envs.step([0])[4]["options"]["level"] == 3


def test_misuse_is_named():
    with VectorEnv(partial(toy_envs.Counter, 1), 2, num_workers=0, autoreset_mode="Disabled") as envs:
        with pytest.raises(RuntimeError, match=r"call reset\(\) first"):
            envs.step([0, 0])
        envs.reset()
        for actions, message in [([0], "shape"), ([0, 2], "env 1 holds 2"), ([0.5, 1], "integer")]:
            with pytest.raises(ValueError, match=message):
                envs.step(actions)
        envs.step([0, 0])
        with pytest.raises(RuntimeError, match="reset_mask"):
            envs.step([0, 0])


def test_bad_data_is_an_error_that_names_the_env():
    with VectorEnv([toy_envs.Counter, partial(toy_envs.Faulty, "nan reward", at=1)], num_workers=0) as envs:
        envs.reset()
        with pytest.raises(EnvError, match=r"env 1 .*reward is nan"):
            envs.step([0, 0])


@pytest.mark.parametrize("autoreset", ["NextStep", "SameStep"])
def test_an_env_that_raises_has_its_episode_truncated(autoreset):
    make = partial(toy_envs.Faulty, once="once")
    with VectorEnv([toy_envs.Counter, make], num_workers=2, max_restarts=1, autoreset_mode=autoreset) as envs:
        envs.reset(seed=0), envs.step([0, 0]), envs.step([0, 0])
        with pytest.warns(RuntimeWarning, match="boom"):
            observations, _, _, truncated, infos = envs.step([0, 0])
        last = infos["final_obs"][1] if autoreset == "SameStep" else observations[1]
        assert truncated.tolist() == [False, True] and (observations[0], last) == (3, 2)
        assert envs.step([0, 0])[0][1] % 100 == (autoreset == "SameStep")


def test_a_killed_worker_leaves_no_trace():
    with VectorEnv(toy_envs.Pids, 3, num_workers=2, max_restarts=1) as ours:
        theirs = SyncVectorEnv([toy_envs.Pids] * 3)
        play_both(ours, theirs, 20)
        os.kill(ours.call("pid")[0], signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="SIGKILL"):
            for _ in range(20):
                same(ours.step([0, 1, 2]), theirs.step([0, 1, 2]))


@pytest.mark.parametrize("autoreset", ["NextStep", "SameStep"])
@pytest.mark.parametrize("steps", [3, 4, 5])
def test_a_state_goes_on_exactly(autoreset, steps):
    make = partial(VectorEnv, partial(toy_envs.Walk, 4), 3, autoreset_mode=autoreset)
    with make(num_workers=0) as envs, make(num_workers=0) as other:
        envs.reset(seed=0)
        last = [envs.step([0, 1, 2]) for _ in range(steps)][-1]
        torch.save(envs.state_dict(), "state.pt")
        observations, infos = other.load_state_dict(torch.load("state.pt", weights_only=True))
        assert infos["restored"].all() and (observations == last[0]).all()
        for _ in range(12):
            same(other.step([2, 1, 0]), envs.step([2, 1, 0]))


def test_a_stored_state_of_version_1_opens():
    with VectorEnv("CartPole-v1", 2, num_workers=0) as envs:
        observations, infos = envs.load_state_dict(torch.load(SAMPLES / "envs-v1.pt", weights_only=True))
        envs.reset(seed=0)
        assert infos["restored"].all() and (observations == [envs.step([0, 1])[0] for _ in range(3)][-1]).all()


def test_a_batched_recipe_steps_as_its_own_vector_env_does():
    theirs = gym.make_vec("CartPole-v1", 4)
    with VectorEnv(EnvRecipe("CartPole-v1", batched=True), 4, num_workers=0) as ours:
        same(ours.reset(seed=1)[0], theirs.reset(seed=1)[0])
        for _ in range(30):
            for one, other in zip(ours.step(np.ones(4, int))[:4], theirs.step(np.ones(4, int))[:4], strict=True):
                assert (one == other).all()


def test_an_env_that_has_just_ended_resets_when_its_neighbour_raises():
    makers = [partial(toy_envs.Counter, 2), partial(toy_envs.Faulty, once="once")]
    with VectorEnv(makers, num_workers=1, max_restarts=1) as envs:
        envs.reset(seed=0)
        envs.step([0, 0])
        assert envs.step([0, 0])[2].tolist() == [True, False]
        with pytest.warns(RuntimeWarning, match="boom"):
            observations, _, terminated, truncated, infos = envs.step([0, 0])
        assert (observations[:, 0] % 100).tolist() == [0, 2]
        assert not terminated.any() and truncated.tolist() == infos["interrupted"].tolist() == [False, True]
        assert (envs.step([0, 0])[0][:, 0] % 100).tolist() == [1, 0]


@pytest.mark.parametrize("kind", [SyncVectorEnv, partial(AsyncVectorEnv, context="fork")])
def test_it_has_or_refuses_each_public_name_of_gymnasiums(kind):
    theirs = kind([toy_envs.Counter])
    with VectorEnv([toy_envs.Counter], num_workers=0) as ours:
        assert_stands_in_for(ours, theirs)
    theirs.close()


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_it_takes_each_argument_of_gymnasiums_and_the_docs_list_it(kind):
    defaults = {name: parameter.default for name, parameter in inspect.signature(kind).parameters.items()}
    with VectorEnv(**defaults | {"env_fns": [toy_envs.Counter] * 2}, num_workers=0) as envs:
        assert envs.env_fns == [toy_envs.Counter] * 2
    page = COMPATIBILITY_PAGE.read_text()
    assert all(f"`{name}" in page for name in defaults)


def test_what_it_would_ignore_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="observation_mode"):
        VectorEnv(toy_envs.Counter, observation_mode="different")
    with pytest.raises(TypeError, match="num_worker"):
        VectorEnv(toy_envs.Counter, num_worker=1)
    envs = VectorEnv(toy_envs.Counter, num_workers=1)
    assert not hasattr(envs, "envs")
    with pytest.raises(NotImplementedError, match="timeout"):
        envs.step_wait(timeout=1)
    envs.close(terminate=True)
    assert envs.closed


def test_with_no_workers_the_envs_themselves_can_be_reached():
    with VectorEnv(toy_envs.Counter, 2, num_workers=0) as envs:
        envs.reset()
        envs.envs[1].pay = 5.0
        assert envs.step([0, 0])[1][1] == 5


def seeded_spaces(name):
    env = toy_envs.Echo(copy.deepcopy(LISTED[name]))
    env.action_space.seed(7)
    env.observation_space.seed(8)
    return env


@pytest.mark.parametrize(("name", "workers"), [*((name, 0) for name in LISTED), (next(iter(LISTED)), 2)])
def test_spaces_that_the_envs_function_has_seeded_sample_as_gymnasiums_do(name, workers):
    make = partial(seeded_spaces, name)
    theirs = SyncVectorEnv([make] * 2)
    for _ in ("the specs are not cached", "they may be"):
        with VectorEnv([make] * 2, num_workers=workers) as ours:
            for space in ("single_action_space", "action_space", "single_observation_space", "observation_space"):
                same(getattr(ours, space).sample(), copy.deepcopy(getattr(theirs, space)).sample())


def test_the_unseeded_spaces_of_two_vector_envs_sample_apart():
    registry = SpecRegistry()
    samples = set()
    for _ in range(3):
        with VectorEnv("Pendulum-v1", 2, num_workers=0, registry=registry) as envs:
            samples.add(envs.action_space.sample().tobytes())
    assert len(samples) == 3


def test_a_partial_reset_leaves_the_other_envs_episode_statistics_alone():
    with VectorEnv([partial(toy_envs.Counter, 2), partial(toy_envs.Counter, 3)], num_workers=0) as envs:
        recorded = wrappers.RecordEpisodeStatistics(envs)
        recorded.reset()
        recorded.step([0, 0])
        ended = recorded.step([0, 0])[2]
        recorded.reset(options={"reset_mask": ended})
        assert recorded.step([0, 0])[4]["episode"]["l"].tolist() == [0, 3]


def test_an_env_can_use_a_proxy_of_the_callers_manager():
    def make(log):
        log.append(os.getpid())
        return toy_envs.Counter()

    with multiprocessing.get_context("fork").Manager() as manager:
        log = manager.list()
        SpecRegistry().get(partial(make, log))
        with VectorEnv(partial(make, log), 2, num_workers=2) as envs:
            envs.reset()
        assert len(set(log)) == 3
