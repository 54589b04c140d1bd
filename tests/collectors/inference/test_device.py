"""The path for a GPU. Its logic runs on the CPU too; the tests marked `cuda` need a card."""

from functools import partial

import graph_checks
import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from support import acts, assert_same, collect, make, python, script, take

from rollspec.collectors import Rollout
from rollspec.collectors.inference.staging import DeviceStaging
from rollspec.policies import actor_critic
from rollspec.specs import EnvRecipe
from rollspec.training import PPO

needs_card = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]


class Depths(toy_envs.Counter):
    def __init__(self):
        super().__init__()
        self.observation_space = gym.spaces.Box(0, 2**16 - 1, (2,), np.uint16)

    def observe(self):
        return np.array([self.t, 2**16 - 1 - self.episode], np.uint16)


ENVS = [
    partial(toy_envs.Pictures, 40),
    toy_envs.Masked,
    Depths,
    "MiniGrid-Empty-5x5-v0",
    EnvRecipe("toy_envs:counters", kwargs={"opaque": True}, batched=True),
    [toy_envs.Counter, partial(toy_envs.Faulty, at=9)],
]


@pytest.mark.filterwarnings("ignore:replacing a worker")
@pytest.mark.parametrize("env", ENVS)
def test_staging_gives_the_batch_that_the_cpu_path_does(env, monkeypatch):
    options = {
        "policy_factory": partial(actor_critic, recurrent="gru"),
        "num_workers": 2,
        "inference": "central",
        "max_restarts": 9,
    }
    expected = collect(env, batches=2, **options)
    monkeypatch.setattr("rollspec.collectors.rollouts.env_slice.staging_for", DeviceStaging)
    assert_same(collect(env, batches=2, **options), expected)


ON_A_STAND_IN = """
from functools import partial
import toy_envs
import graph_checks
from stand_in_device import DEVICE, Graph, uploads
from support import make, take
from rollspec.collectors import evaluate
from rollspec.policies import actor_critic, q_network, soft_actor_critic
from rollspec.training import DQN, PPO, SAC

few, pictures = {"learning_starts": 0, "updates_per_frame": 0.1}, partial(toy_envs.Pictures, 16)
for env, factory, algorithm in [
    (pictures, partial(actor_critic, recurrent="gru"), partial(PPO, epochs=1, normalize_rewards=True)),
    ("toy_agents:Shifts", partial(actor_critic, normalize_observations=True), partial(PPO, epochs=1)),
    (toy_envs.Masked, q_network, partial(DQN, **few)),
    ("Pendulum-v1", soft_actor_critic, partial(SAC, **few)),
]:
    with make(env, policy_factory=factory, num_workers=0, device=DEVICE) as collector:
        learner = algorithm(collector.policy, collector.specs)
        uploads.clear()
        batch = take(collector)
        assert all(value.device == DEVICE for value in batch.values(True, True))
        if env is pictures:  # each step's result, the batch's first observation, and two resets
            assert sum(uploads) // (3 * 16 * 16 * 3) == 12 + 1 + 2, uploads
        learner.update(batch, 0)
        collector.load_state_dict(collector.state_dict())
        print(evaluate(env, collector.policy, episodes=2, max_steps=3).lengths.sum())
for check in graph_checks.CHECKS:
    Graph.captures = Graph.replays = 0
    check(DEVICE)
    assert Graph.replays > 4 * Graph.captures > 0, (check, Graph.replays, Graph.captures)
graph_checks.check_failed_capture_under_an_old_torch(DEVICE)
"""


@pytest.mark.slow
def test_the_algorithms_and_graphs_run_on_a_stand_in_device_and_an_observation_goes_there_once():
    assert python(script(ON_A_STAND_IN), warm=True).stdout.split() == ["6"] * 4


def test_a_rollout_initialises_cuda_before_it_seeds(monkeypatch):
    events = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: events.append("init"))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: "init" in events)
    monkeypatch.setattr(torch.cuda, "get_rng_state_all", list)
    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda seed: events.append("seed"))
    Rollout(toy_envs.counters(2), seed=0, device="cuda")
    assert events[:2] == ["init", "seed"]


def test_graphs_are_refused_on_the_cpu():
    with pytest.raises(ValueError, match="needs the policy on a GPU"):
        make("CartPole-v1", cudagraph_policy=True)
    with make("CartPole-v1", num_workers=0) as collector, pytest.raises(ValueError, match="needs the loss on a GPU"):
        PPO(actor_critic(collector.specs), collector.specs, compile="graph")


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_card)])
class TestOnACard:
    @pytest.mark.parametrize("check", graph_checks.CHECKS)
    def test_graphs(self, device, check):
        check(device)

    @pytest.mark.parametrize("inference", ["central", "halves"])
    def test_the_batch_is_built_there_with_images_as_bytes(self, device, inference):
        policy = acts(lambda x: x[:, 0, 0, 0].long() % 2)
        batch = collect(ENVS[0], policy, batches=2, num_workers=2, device=device, inference=inference)
        assert all(value.is_cuda for value in batch.values(True, True)) and batch["observation"].dtype == torch.uint8
        assert_same(batch.cpu(), collect(ENVS[0], policy, batches=2, num_workers=0))

    def test_ppo_updates_and_the_collector_resumes(self, device):
        factory = partial(actor_critic, recurrent="lstm")
        with make("CartPole-v1", policy_factory=factory, num_workers=2, device=device) as collector:
            ppo = PPO(collector.policy, collector.specs, epochs=1, mixed_precision=True, normalize_rewards=True)
            assert abs(ppo.update(take(collector), 0)["kl_approx"]) < 0.01
            state, expected = collector.state_dict(), take(collector)
            collector.load_state_dict(state)
            assert_same(take(collector), expected)
