"""`rollspec.load`, and what a `Run` does."""

import shutil
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from support import SAMPLES, rows
from support import run as train
from torch.utils._pytree import tree_map

import rollspec
from rollspec.collectors import PolicyRunner, VectorEnv
from rollspec.policies import actor_critic

NO_EVALUATION = {"evaluation": {"episodes": 0, "final_episodes": 0}, "batches": 2}


def play(run, env, seed):
    observation, info = env.reset(seed=seed)
    run.reset()
    total, done = 0.0, False
    while not done:
        action = run.act(observation, action_mask=info.get("action_mask"))
        assert action in env.action_space
        observation, reward, terminated, truncated, info = env.step(action)
        total, done = total + reward, terminated or truncated
    return total


@pytest.mark.slow
@pytest.mark.parametrize("env_id", ["Pendulum-v1", "Blackjack-v1", "Taxi-v4"])
def test_acting_on_one_env_gives_the_returns_of_an_evaluation(env_id):
    train(env=env_id, factory=partial(actor_critic, recurrent="gru"), **NO_EVALUATION)
    run = rollspec.load("run")
    evaluation = run.evaluate(episodes=2, num_envs=1, seed=4)
    returns = [play(run, gym.make(env_id), seed) for seed in evaluation.seeds]
    np.testing.assert_allclose(returns, evaluation.returns, rtol=1e-5)


def test_a_run_opens_without_its_env(monkeypatch):
    summary = train(env=lambda: toy_envs.Walk(), **NO_EVALUATION)
    with monkeypatch.context() as patch:
        patch.setattr(toy_envs, "Walk", None)
        run = rollspec.load(Path("run"))
        assert run.act(run.specs.observation_space.sample()) in run.specs.action_space
    assert run.summary == summary and repr(run) == "Run('run', at 64 frames)"
    with pytest.raises(ValueError, match="env="):
        run.evaluate()
    assert len(run.evaluate(3, env=toy_envs.Walk).returns) == 3
    with pytest.raises(ValueError, match=r"one observation of shape \(2,\), not \(7, 2\)"):
        run.act(np.zeros((7, 2)))

    assert run.metrics["frames"].tolist() == [32, 64]
    assert run.episodes["return"].tolist() == [float(row["return"]) for row in rows("run/episodes.csv")]
    assert run.export("policy.pt2")["outputs"] == ["action"] and torch.export.load("policy.pt2")


def test_a_run_of_the_first_release_opens():
    shutil.copytree(SAMPLES / "run-v1", "run")
    run = rollspec.load("run")
    assert run.summary["frames"] == run.metrics["frames"][-1]
    assert run.act(run.specs.observation_space.sample()) in run.specs.action_space


def test_several_agents_act_on_the_keys_of_a_batch():
    train(env="toy_agents:Team", **NO_EVALUATION)
    run = rollspec.load("run")
    with VectorEnv("toy_agents:Team", 1, num_workers=0) as envs:
        observations, _ = envs.reset(seed=0)
        expected = PolicyRunner(run.policy, run.specs).act(observations)
    actions = run.act(tree_map(lambda array: array[0], observations))
    np.testing.assert_equal(actions, tree_map(lambda array: array[0], expected))
