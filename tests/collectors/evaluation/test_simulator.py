"""Evaluations in rounds, on one instance of a batched env."""

from functools import partial

import numpy as np
import pytest
import toy_envs
from support import acts
from toy_simulators import LONG, SHORT, TorchRLClocks, num_builds

from rollspec.collectors import BatchedSimulator, Replay, collect_episodes, evaluate, record_replays
from rollspec.specs import EnvRecipe

TORCHRL = EnvRecipe(TorchRLClocks, batched=True)
TENSORS = EnvRecipe("toy_simulators:TensorClocks", batched=True)
COUNTERS = [{"mode": mode} for mode in ("NextStep", "SameStep", "Disabled")] + [{"opaque": True}]


@pytest.mark.parametrize("env", [TorchRLClocks, TORCHRL, TENSORS])
def test_short_episodes_count_no_more_often_than_long_ones_and_the_env_is_built_once(env):
    with BatchedSimulator(env, 4) as simulator:
        for _ in range(2):
            result = evaluate(simulator, None, episodes=10)
            assert result.lengths.tolist() == result.returns.tolist() == [SHORT, LONG] * 5
    assert num_builds() == 1


@pytest.mark.parametrize("kwargs", COUNTERS)
def test_every_autoreset_mode_gives_whole_episodes_with_their_final_infos(kwargs):
    with BatchedSimulator(EnvRecipe("toy_envs:counters", kwargs=kwargs, batched=True), 2) as simulator:
        result = evaluate(simulator, None, episodes=3)
        assert result.returns.tolist() == [2, 5, 2] and result.infos == [{"t": 2}, {"t": 5}, {"t": 2}]
        with pytest.warns(UserWarning, match="1 of 3 episodes were cut off"):
            result = evaluate(simulator, None, episodes=3, max_steps=4)
        assert result.returns.tolist() == [2, 4, 2] and result.infos[1] == {"t": 4}


def test_a_seed_fixes_the_episodes_whatever_was_played_before():
    policy = acts(lambda x: (x[:, 2] > 0).long())
    with BatchedSimulator(EnvRecipe("CartPole-v1", batched=True), 4) as simulator:
        first, other, again = (evaluate(simulator, policy, episodes=8, seed=seed).returns for seed in (0, 1, 0))
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    assert not np.array_equal(first[:4], first[4:])


def test_members_that_take_their_own_seeds_play_the_episodes_of_plain_envs():
    policy = acts(lambda x: (x[:, 2] > 0).long())
    with BatchedSimulator(
        EnvRecipe("CartPole-v1", kwargs={"vectorization_mode": "sync"}, batched=True), 4
    ) as simulator:
        together = evaluate(simulator, policy, episodes=6)
    assert np.array_equal(together.returns, evaluate("CartPole-v1", policy, episodes=6).returns)


def test_an_attribute_holds_for_one_evaluation():
    with BatchedSimulator(TORCHRL, 2) as simulator:
        assert evaluate(simulator, None, episodes=1, env_attrs={"pay": 3.0}).returns == [3 * SHORT]
        assert evaluate(simulator, None, episodes=1).returns == [SHORT]


@pytest.mark.parametrize("env", [TorchRLClocks, TORCHRL])
def test_a_batched_torchrl_env_is_evaluated_and_collected_as_it_is(env):
    assert evaluate(env, None, episodes=6).lengths.tolist() == [SHORT, LONG] * 3
    with pytest.warns(UserWarning, match="cut off"):
        batch = collect_episodes(env, None, episodes=5, max_steps=4)
    assert batch["collector", "mask"].sum(1).tolist() == [SHORT, 4, SHORT, 4, SHORT]
    assert batch["next", "observation"][1, :, 0].tolist() == [1, 2, 3, 4] and batch["next", "truncated"][1, -1]


def test_a_batched_torchrl_env_is_refused_in_a_list():
    with pytest.raises(ValueError, match="cannot be listed with others"):
        evaluate([TorchRLClocks, partial(TorchRLClocks, 2)], None, episodes=2)


@pytest.mark.parametrize("env", [TORCHRL, TENSORS, EnvRecipe("CartPole-v1", batched=True)])
def test_an_episode_replay_verifies_though_all_members_draw_from_one_generator(env):
    with BatchedSimulator(env, 3) as simulator:
        paths = record_replays(simulator, None, "replays", episodes=2)
    assert len(paths) == 2
    for path in paths:
        Replay.read(path).verify()


def test_an_ordinary_env_is_no_simulator():
    with pytest.raises(Exception, match="neither a TorchRL env, nor a recipe with batched=True"):
        evaluate(BatchedSimulator(toy_envs.Counter), None, episodes=1)
