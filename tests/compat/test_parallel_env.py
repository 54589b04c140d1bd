"""`ParallelEnv`, beside TorchRL's `SerialEnv`, whose results are those of its `ParallelEnv`."""

import inspect
import os
from functools import partial
from pathlib import Path

import pytest
import torch
import torchrl.envs as rl
import toy_envs
from support import assert_same
from tensordict import TensorDict
from torchrl.data import Composite, NonTensor, Unbounded
from torchrl.modules import GRUModule

from rollspec.collectors import EnvError
from rollspec.compat import Collector, ParallelEnv

ENVS = {
    "one-hot": partial(rl.GymEnv, "CartPole-v1"),
    "categorical": partial(rl.GymEnv, "CartPole-v1", categorical_action_encoding=True),
    "float64": partial(rl.GymEnv, "Hopper-v5"),
    "discrete observations": partial(rl.GymEnv, "FrozenLake-v1"),
    "transformed": lambda: rl.TransformedEnv(
        rl.GymEnv("CartPole-v1"), rl.Compose(rl.StepCounter(9), rl.CatFrames(2, -1, ["observation"]))
    ),
    "batched": lambda: rl.SerialEnv(2, partial(rl.GymEnv, "CartPole-v1")),
}


def rollout(env, **options):
    following = env.set_seed(3)
    torch.manual_seed(0)
    actions = iter(env.full_action_spec.rand([40]))
    return following, env.rollout(40, lambda td: td.update(next(actions)), trust_policy=True, **options)


@pytest.mark.parametrize("name", ENVS)
def test_it_gives_torchrls_specs_seeds_and_steps_also_under_transforms(name):
    ours, theirs = (
        rl.TransformedEnv(kind(2, ENVS[name]), rl.Compose(rl.InitTracker(), rl.RewardSum()))
        for kind in (ParallelEnv, rl.SerialEnv)
    )
    assert ours.specs == theirs.specs and ours.base_env.is_gym == (name in ("one-hot", "categorical", "float64"))
    for options in [{"break_when_any_done": False}, {}]:
        (seed, one) = rollout(ours, **options)
        (expected, other) = rollout(theirs, **options)
        assert seed == expected
        assert_same(one, other)
    rl.check_env_specs(ours.base_env)
    rl.check_env_specs(ours)
    ours.close()


def test_it_has_the_signature_and_refuses_what_it_would_ignore():
    assert inspect.signature(ParallelEnv.__init__) == inspect.signature(rl.ParallelEnv.__init__)
    with pytest.raises(NotImplementedError, match="memmap"):
        ParallelEnv(1, ENVS["one-hot"], memmap=True)


def counter(**options):
    return rl.GymWrapper(toy_envs.Counter(**options))


def test_each_env_is_built_once_with_its_own_arguments_and_can_be_reached():
    env = ParallelEnv(2, counter, create_env_kwargs=[{"length": length, "log": "log"} for length in (2, 4)])
    assert len(set(Path("log").read_text().split())) == len(Path("log").read_text().split()) == 2
    assert env.length == [2, 4] and env.divide(6, by=2) == [3, 3] and not hasattr(env, "nothing")
    steps = env.rollout(9, break_when_any_done=False, break_when_all_done=True)
    assert steps.shape == (2, 4) and env.t == [2, 4]
    env.close()
    assert env.rollout(2).shape == (2, 2)
    env.close()


def test_an_env_that_keeps_its_state_in_the_tensordict():
    env = ParallelEnv(2, rl.PendulumEnv)
    rl.check_env_specs(env)
    _, steps = rollout(env)
    _, again = rollout(env)
    assert_same(steps, again)
    assert (steps["th"][:, 1:] == steps["next", "th"][:, :-1]).all() and steps["th"][0, 0] != steps["th"][1, 0]
    env.close()


def test_a_primer_inside_the_workers_carries_the_policys_state():
    gru = GRUModule(4, 3, in_key="observation", out_key="features")

    def make():
        return rl.TransformedEnv(ENVS["one-hot"](), rl.Compose(rl.InitTracker(), gru.make_tensordict_primer()))

    env = ParallelEnv(2, make)
    steps = env.rollout(5, lambda td: env.rand_action(gru(td)), trust_policy=True)
    assert (
        steps["recurrent_state"][:, 1:].equal(steps["next", "recurrent_state"][:, :-1])
        and steps["recurrent_state"].any()
    )
    env.close()


def test_text_observations_arrive():
    env = ParallelEnv(2, lambda: rl.GymWrapper(toy_envs.Worded()))
    assert env.rollout(3)["next", "word"] == [["t1", "t2", "t3"]] * 2
    env.close()


class Labelled(rl.EnvBase):
    def __init__(self, length, device):
        super().__init__(device=device)
        self.length = length
        self.observation_spec = Composite(count=Unbounded((1,)), label=NonTensor())
        self.action_spec = Unbounded((1,))

    def _reset(self, data):
        return TensorDict(count=torch.zeros(1), label="first")

    def _step(self, data):
        count = data["count"] + 1
        return TensorDict(count=count, label=f"step {int(count)}", reward=torch.zeros(1), done=count >= self.length)

    def _set_seed(self, seed):
        pass


@pytest.mark.parametrize("device", [None, "cpu"])
def test_text_observations_arrive_when_one_env_ends_first(device):
    env = ParallelEnv(2, [partial(Labelled, length, device) for length in (2, 3)])
    steps = env.rollout(4, break_when_any_done=False)
    assert steps["label"] == [["first", "step 1"] * 2, ["first", "step 1", "step 2", "first"]]
    assert steps["next", "label"] == [["step 1", "step 2"] * 2, ["step 1", "step 2", "step 3", "step 1"]]
    env.close()


@pytest.mark.slow
def test_it_can_be_sent_to_a_collectors_worker():
    env = ParallelEnv(2, counter)
    collector = Collector(env, frames_per_batch=8, num_collectors=1, sync=True)
    assert collector.next().shape == (1, 2, 4)
    collector.shutdown()
    env.close()


@pytest.mark.parametrize(("fault", "message"), [("kill", "SIGKILL"), ("nan", "NaN"), ("raise", "boom")])
def test_a_fault_names_its_env(fault, message):
    env = ParallelEnv(
        2, [lambda: rl.GymWrapper(toy_envs.Faulty(fault, at=99)), lambda: rl.GymWrapper(toy_envs.Faulty(fault))]
    )
    with pytest.raises(EnvError, match=f"(?s)env 1 .*{message}"):
        env.rollout(5)


@pytest.mark.parametrize(("make", "processes"), [(counter, 5), (ENVS["one-hot"], 3)])
def test_only_envs_that_are_known_to_share_nothing_share_a_process(make, processes, monkeypatch):
    monkeypatch.setattr("rollspec.collectors.parallel.env_workers.usable_cores", lambda: 2)
    env = ParallelEnv(5, make)
    assert len(set(env._envs.apply(lambda _: os.getpid()))) == processes
    assert_same(*(rollout(each, break_when_any_done=False)[1] for each in (env, rl.SerialEnv(5, make))))
    env.close()
