"""`PolicyRunner`: a policy as a function of arrays."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from support import acts, counting_policy
from toy_spaces import LISTED

from rollspec.collectors import PolicyRunner, Rollout, VectorEnv
from rollspec.policies import actor_critic
from rollspec.specs import SpecMismatchError


def specs_of(env):
    with VectorEnv(env, 1, num_workers=0) as envs:
        return envs.specs


@pytest.mark.parametrize("recurrent", [None, "lstm"])
def test_it_takes_the_actions_that_a_rollout_does(recurrent):
    with VectorEnv(toy_envs.Walk, 3, num_workers=0) as envs:
        policy = actor_critic(envs.specs, recurrent=recurrent)
        batch = Rollout(envs, policy, exploration_type="deterministic").collect(30)
    runner = PolicyRunner(policy, envs.specs)
    actions = [runner.act(row["observation"].numpy(), is_init=row["is_init"]) for row in batch.unbind(1)]
    assert np.array_equal(np.stack(actions, 1), batch["action"]) and len(np.unique(actions)) > 1


@pytest.mark.parametrize("name", LISTED)
def test_with_no_policy_every_space_gets_legal_actions(name):
    with VectorEnv(partial(toy_envs.Echo, LISTED[name]), 2, num_workers=0) as envs:
        actions = PolicyRunner(None, envs.specs, seed=0).act(envs.reset(seed=0)[0])
        assert envs.action_space.contains(actions)
        envs.step(actions)


def test_state_is_carried_and_zeroed_by_row():
    def policy(data):
        return counting_policy(data).set("action", data["next", "count"].long().clamp(max=2))

    runner, rows = PolicyRunner(policy, specs_of(toy_envs.Walk)), np.zeros((2, 2))
    assert runner.act(rows).tolist() == [1, 1]
    assert runner.act(rows, is_init=[True, False]).tolist() == [1, 2]
    with pytest.raises(ValueError, match="reset"):
        runner.act(rows[:1])
    runner.reset()
    assert runner.act(rows[:1]).tolist() == [1]


def test_each_call_uses_the_current_weights_and_clips():
    network = torch.nn.Linear(3, 1, bias=False)
    runner = PolicyRunner(acts(network), specs_of("Pendulum-v1"))
    for weight, expected in [(0.25, 0.75), (10, 2)]:
        network.weight.data.fill_(weight)
        assert runner.act(np.ones((1, 3))).tolist() == [[expected]]


def test_a_seed_fixes_the_samples_and_leaves_the_global_stream_alone():
    specs = specs_of("Pendulum-v1")
    policy = actor_critic(specs)
    before = torch.get_rng_state()
    one, same, other = (
        PolicyRunner(policy, specs, seed=seed, exploration_type="random").act(np.ones((4, 3))) for seed in (1, 1, 2)
    )
    assert (one == same).all() and (one != other).any() and torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("source", ["info", "observation"])
def test_masks_are_obeyed(source):
    with VectorEnv(partial(toy_envs.Masked, source), 8, num_workers=0, autoreset_mode="SameStep") as envs:
        runner = PolicyRunner(actor_critic(envs.specs), envs.specs, exploration_type="random")
        observations, infos = envs.reset(seed=0)
        for _ in range(10):
            actions = runner.act(observations, action_mask=infos.get("action_mask"))
            assert (infos if source == "info" else observations)["action_mask"][range(8), actions].all()
            observations, *_, infos = envs.step(actions)
        if source == "info":
            with pytest.raises(ValueError, match="action_mask=infos"):
                runner.act(observations)


@pytest.mark.parametrize("has_policy", [False, True])
def test_a_last_observation_that_allows_nothing_still_gets_an_action(has_policy):
    specs = specs_of(toy_envs.Masked)
    runner = PolicyRunner(actor_critic(specs) if has_policy else None, specs)
    envs = gym.vector.SyncVectorEnv([toy_envs.Masked] * 2)
    observations, infos = envs.reset(seed=0)
    allows_something = []
    for _ in range(6):
        allows_something.append(infos["action_mask"].any())
        observations, *_, infos = envs.step(runner.act(observations, action_mask=infos["action_mask"]))
    assert allows_something == [True, True, True, True, False, True]


def test_what_does_not_fit_is_named():
    policy = actor_critic(specs := specs_of("CartPole-v1"))
    with pytest.raises(ValueError, match="For a single observation"):
        PolicyRunner(policy, specs).act(np.zeros(4))
    with pytest.raises(SpecMismatchError):
        PolicyRunner(policy, specs_of("Acrobot-v1"))
