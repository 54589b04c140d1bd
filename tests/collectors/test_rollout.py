"""`Rollout`, over every kind of env, and its subclasses in the collector."""

import os
import signal
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from support import acts, assert_counts, assert_same, collect, make, take
from torchrl.envs import GymEnv, PendulumEnv, SerialEnv, StepCounter, TransformedEnv

from rollspec.collectors import MultiSyncCollector, Rollout, VectorEnv, evaluate
from rollspec.policies import actor_critic
from rollspec.specs import EnvRecipe


@pytest.mark.parametrize("workers", [0, 2])
def test_central_mode_is_a_rollout_over_a_vector_env(workers):
    with VectorEnv(toy_envs.Walk, 3, num_workers=workers) as envs:
        rollout = Rollout(envs, policy := actor_critic(envs.specs, recurrent="gru"), seed=4)
        with make(toy_envs.Walk, policy, seed=4, num_workers=workers, inference="central") as collector:
            for _ in range(3):
                assert_same(rollout.collect(12), take(collector))
                assert rollout.episodes == collector.episodes != []


@pytest.mark.parametrize("opaque", [False, True])
@pytest.mark.parametrize("autoreset", ["NextStep", "SameStep"])
def test_anyones_vector_env_gives_only_real_transitions_and_stays_open(autoreset, opaque):
    envs = toy_envs.counters(4, autoreset, opaque)
    rollout = Rollout(envs, seed=0)
    assert_counts(torch.cat([rollout.collect(steps) for steps in (1, 7, 2, 11)], 1))
    assert {episode.length for episode in rollout.episodes} == {2, 5} and not envs.closed


@pytest.mark.parametrize("shared", [True, False])
def test_an_async_vector_env_gives_only_real_transitions(shared):
    envs = gym.vector.AsyncVectorEnv([toy_envs.Counter] * 2, shared_memory=shared, context="fork")
    assert_counts(Rollout(envs, seed=0).collect(40))
    envs.close()


def counted():
    return TransformedEnv(GymEnv("CartPole-v1", categorical_action_encoding=True), StepCounter(5))


@pytest.mark.parametrize("size", [None, 3])
def test_a_torchrl_env_keeps_its_keys(size):
    batch = Rollout(counted() if size is None else SerialEnv(size, counted), seed=0).collect(12)
    assert batch.shape == (size or 1, 12) and (batch["step_count"][..., 0] == torch.arange(12) % 5).all()
    assert (batch["next", "truncated"][..., 0] == (torch.arange(12) % 5 == 4)).all()


def test_a_torchrl_env_that_keeps_its_state_in_the_tensordict():
    batch = Rollout(TransformedEnv(PendulumEnv(), StepCounter(4)), seed=0).collect(8)
    assert (batch["th"][0, 1:] == batch["next", "th"][0, :-1]).tolist() == [True] * 3 + [False] + [True] * 3


@pytest.mark.parametrize(("options", "size"), [({"num_workers": 0}, 2), ({"num_workers": 0, "num_envs": 4}, 4)])
def test_the_collector_takes_a_function_that_returns_a_batched_torchrl_env(options, size):
    with MultiSyncCollector(lambda: SerialEnv(2, counted), frames_per_batch=24, **options) as collector:
        batch = take(collector)
    assert batch.shape == (size, 24 // size) and (batch["step_count"][..., 0] == torch.arange(24 // size) % 5).all()


def test_a_batched_torchrl_env_in_each_worker():
    with MultiSyncCollector(lambda: SerialEnv(2, counted), frames_per_batch=24, num_workers=2) as collector:
        assert len(take(collector)["observation"][:, 0].unique(dim=0)) == 4


@pytest.mark.slow
@pytest.mark.parametrize("steps", [1, 8, 128])
def test_a_vector_env_that_cannot_reset_singly_loses_under_a_thousandth_of_its_rows(steps):
    rollout = Rollout(gym.make_vec("CartPole-v1", 16), seed=0)
    batch = torch.cat([rollout.collect(steps) for _ in range(2048 // steps)], 1)
    assert (batch["next", "reward"] == 1).all() and batch["next", "truncated"].float().mean() < 0.001
    follows = (batch["observation"][:, 1:] == batch["next", "observation"][:, :-1]).all(-1)
    assert (follows == ~batch["is_init"][:, 1:, 0]).all()


def test_a_rollout_and_direct_steps_can_take_turns():
    with VectorEnv(partial(toy_envs.Counter, 50), 2, num_workers=0) as envs:
        rollout = Rollout(envs, seed=0)
        first = rollout.collect(3)
        with pytest.raises(RuntimeError, match="reset"):
            envs.step([0, 0])
        envs.reset(), envs.step([0, 0])
        assert_counts(batch := torch.cat([first, rollout.collect(3)], 1))
        assert batch["is_init"][:, 3].all()


def test_a_rollouts_state_goes_on_exactly():
    with VectorEnv(toy_envs.Walk, 3, num_workers=0) as envs:
        rollout = Rollout(envs, actor_critic(envs.specs, recurrent="lstm"))
        rollout.collect(5)
        state, expected = rollout.state_dict(), rollout.collect(20)
        (other := Rollout(envs, actor_critic(envs.specs, recurrent="lstm"))).load_state_dict(state)
        assert_same(other.collect(20), expected)


class Bonus(Rollout):
    """Pays for each batch that it has collected, and marks where it ran."""

    def __init__(self, *args, scale, **options):
        super().__init__(*args, **options)
        self.scale, self.batches = scale, 0

    def collect(self, steps):
        batch, self.batches = super().collect(steps), self.batches + 1
        batch["next", "reward"] += self.scale * self.batches
        return batch.set("pid", torch.full(batch.shape, os.getpid()))

    def get_extra_state(self):
        return self.batches

    def set_extra_state(self, state):
        self.batches = state


def test_a_subclass_runs_where_ours_would_with_current_weights_and_saved_state(mode):
    policy = acts(network := torch.nn.Linear(3, 1))
    with make("Pendulum-v1", policy, rollout=partial(Bonus, scale=100), steps=150, **mode) as collector:
        first, state = take(collector), collector.state_dict()
        network.weight.data.zero_(), network.bias.data.zero_()
        second = take(collector)
        assert len(collector.episodes) == 3 and first["action"].any() and not second["action"].any()
        collector.load_state_dict(state)
        bonuses = [(batch["next", "reward"] / 100).round().unique() for batch in (first, second, take(collector))]
    assert [bonus.tolist() for bonus in bonuses] == [[1], [2], [2]]
    assert (os.getpid() not in first["pid"]) == (mode.get("inference") == "workers")


class Repeat(Rollout):
    """Holds each action for three steps."""

    def choose_actions(self, data):
        held, age = data.get("held", None), data.get("age", torch.zeros(data.shape, dtype=torch.long))
        data = super().choose_actions(data)
        action = data["action"] if held is None else torch.where(age % 3 == 0, data["action"], held)
        return data.update({"action": action, ("next", "held"): action, ("next", "age"): age + 1})


@pytest.mark.parametrize("factory", [None, actor_critic])
def test_a_subclass_chooses_the_actions(factory, mode):
    batch = collect(partial(toy_envs.Walk, 6), policy_factory=factory, rollout=Repeat, steps=4, batches=6, **mode)
    actions = batch["action"].reshape(3, -1, 3)
    assert (actions == actions[..., :1]).all() and len(actions.unique()) == 3


class Levels(toy_envs.Counter):
    def reset(self, *, seed=None, options=None):
        self.pay = options.pop("level")
        return super().reset(seed=seed)

    def info(self):
        return {"place": np.array([self.t, -self.t]), "lives": 3}


def test_reset_options_reach_every_reset(mode):
    assert (collect(Levels, reset_options={"level": 3}, **mode)["next", "reward"] == 3).all()
    assert evaluate(Levels, None, episodes=3, num_envs=1, reset_options={"level": 2}).returns.tolist() == [10] * 3


def test_info_keys_may_name_arrays_and_one_never_seen_gets_a_warning(mode):
    with pytest.warns(UserWarning, match="'score', which no step.*lives, place"):
        batch = collect(Levels, reset_options={"level": 1}, info_keys=["place", "score"], **mode)
    assert (batch["next", "info", "place"][..., 1] == -(batch["next", "observation"][..., 0] % 100)).all()
    assert batch["next", "info", "score"].isnan().all()


def test_reset_options_are_refused_for_an_env_that_resets_itself():
    with pytest.raises(Exception, match="reset_options"):
        collect(EnvRecipe("CartPole-v1", batched=True), reset_options={"low": 0}, num_workers=0)


class Pausing(toy_envs.Counter):
    pause = 0

    def step(self, action):
        threading.Event().wait(self.pause)
        return super().step(action)


@pytest.mark.parametrize("pause", [0.05, 600])
def test_ctrl_c_leaves_the_collector_usable_with_its_episodes_interrupted(pause, mode):
    with make(partial(Pausing, 1000), steps=30, **mode) as collector:
        batches = iter(collector)
        first = next(batches)
        collector.set_env_attr("pause", pause)
        threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            next(batches)
        collector.set_env_attr("pause", 0)
        assert_counts(batch := torch.cat([first, next(batches)], 1))
        assert batch["is_init"][:, 30].all() and collector.stats()["frames"] == 180


@pytest.mark.parametrize("opaque", [False, True])
def test_two_rollouts_on_one_vector_env_each_get_true_transitions(opaque):
    envs = toy_envs.counters(2, opaque=opaque)
    rollouts = [Rollout(envs, seed=0), Rollout(envs, seed=0)]
    turns = [[rollout.collect(3) for rollout in rollouts] for _ in range(4)]
    for batches in zip(*turns, strict=True):
        assert_counts(torch.cat(batches, 1))
