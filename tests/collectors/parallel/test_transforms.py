"""Transforms that have state: networks follow the caller's, and statistics are shared, saved and frozen."""

import os
import signal
import warnings
from functools import partial

import pytest
import torch
import torchrl.envs as rl
import toy_envs
from support import make, run, take

from rollspec import compat
from rollspec.collectors import Replay, evaluate
from rollspec.policies import actor_critic
from rollspec.training import load_policy


class Encode(rl.Transform):
    def __init__(self, network):
        super().__init__(["observation"], ["observation"])
        self.network = network

    def _apply_transform(self, value):
        return self.network(value)

    def _reset(self, _, data):
        return self._call(data)


def encoded():
    network = torch.nn.Linear(1, 1)
    network.weight.data.zero_()
    return network, lambda: rl.TransformedEnv(rl.GymWrapper(toy_envs.Counter(50)), Encode(network))


@pytest.mark.filterwarnings("ignore:.*replacing a worker")
def test_a_network_in_a_transform_follows_the_callers_also_into_a_replacement(mode):
    network, env = encoded()
    with make(env, max_restarts=1, **mode) as collector:
        for bias in (1, 2, 3):
            network.bias.data.fill_(bias)
            assert (take(collector)["next", "observation"] == bias).all()
        if mode["num_workers"]:
            os.kill(collector.call_env("pid")[0], signal.SIGKILL)
            assert (take(collector)["next", "observation"] == 3).all()


@pytest.mark.parametrize("parallel", [False, True])
def test_a_network_follows_the_callers_in_compat_too(parallel):
    network, env = encoded()
    workers = {} if parallel else {"num_collectors": 2, "sync": True}
    collector = compat.Collector(compat.ParallelEnv(2, env) if parallel else env, frames_per_batch=8, **workers)
    for bias in (1, 2):
        network.bias.data.fill_(bias)
        assert (collector.next()["next", "observation"] == bias).all()
    collector.shutdown()


def normalized(decay=1.0):
    norm = rl.VecNormV2(["observation"], ["normal"], decay=decay)
    return rl.TransformedEnv(rl.GymWrapper(toy_envs.Walk(1000), categorical_action_encoding=True), norm)


def statistic(arrays, name):
    return torch.as_tensor(next(value for key, value in arrays.items() if key.startswith(name)))


@pytest.mark.parametrize("decay", [1.0, 0.999999])
def test_statistics_are_those_of_all_envs_and_are_saved(decay, mode):
    with make(partial(normalized, decay), policy_factory=actor_critic, **mode) as collector:
        batch, state = take(collector, 2), collector.state_dict()
        (arrays,) = collector.policy.env_statistics["normalizers"]
        following = take(collector)
    seen = torch.cat([batch["observation"][:, :1], batch["next", "observation"]], 1)
    assert statistic(arrays, "count") == 3 * 25
    mean = statistic(arrays, "loc") / (1 if decay == 1 else 1 - decay**75)
    torch.testing.assert_close(mean, seen.mean((0, 1)), rtol=1e-3, atol=0)
    with (
        make(partial(normalized, decay), policy_factory=actor_critic, **mode) as collector,
        warnings.catch_warnings(action="error", category=UserWarning),
    ):
        collector.load_state_dict(state)
        assert take(collector)["next", "normal"].equal(following["next", "normal"])


def test_an_evaluation_has_the_policys_statistics_frozen_and_warns_if_there_are_none():
    seen = []

    def policy(data):
        seen.append(data.select("observation", "normal")[0].clone())
        return data.set("action", torch.ones(data.shape, dtype=torch.long))

    with pytest.warns(UserWarning, match="blank statistics"), pytest.warns(UserWarning, match="cut off"):
        evaluate(normalized, policy, episodes=1, max_steps=2)
    with make(normalized, policy, num_workers=0) as collector:
        take(collector)
    seen.clear()
    with pytest.warns(UserWarning, match="cut off"):
        evaluate(normalized, policy, episodes=1, max_steps=9)
    steps, (arrays,) = torch.stack(seen), policy.env_statistics["normalizers"]
    mean, square = statistic(arrays, "loc"), statistic(arrays, "var")
    torch.testing.assert_close(steps["normal"], (steps["observation"] - mean) / (square - mean**2).sqrt())


@pytest.mark.filterwarnings("ignore:.*cut off", "error:.*blank statistics")
def test_a_run_keeps_its_statistics_for_its_policy_and_replays(tmp_path):
    summary = run(
        env=normalized, batches=2, evaluation={"episodes": 1, "final_episodes": 1, "max_steps": 5}, replays={"count": 1}
    )
    assert statistic(load_policy("run").env_statistics["normalizers"][0], "count") == 4 + summary["best_frames"]
    Replay.read(next(tmp_path.glob("run/replays/*.json"))).verify(normalized)


@pytest.mark.parametrize("parallel", [False, True])
def test_in_compat_an_env_creator_has_its_workers_statistics(parallel):
    creator = rl.EnvCreator(normalized)
    workers = {} if parallel else {"num_collectors": 2, "sync": True}
    collector = compat.Collector(
        compat.ParallelEnv(2, creator) if parallel else creator, frames_per_batch=34, **workers
    )
    collector.next()
    collector.shutdown()
    assert statistic(creator().transform.get_extra_state(), "count") >= 2 + 2 + 32
