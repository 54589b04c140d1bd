"""Central inference in halves gives the batches of central inference, while one half steps during the other's turn."""

import time
from functools import partial
from pathlib import Path

import pytest
import torch
import toy_envs
from support import assert_same, collect, counting_policy, make, take

from rollspec.collectors import Rollout
from rollspec.policies import actor_critic
from rollspec.specs import EnvRecipe

RECURRENT = {"policy_factory": partial(actor_critic, recurrent="lstm"), "exploration_type": "deterministic"}


@pytest.mark.filterwarnings("ignore:replacing a worker", "ignore:after replacing")
@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("CartPole-v1", {**RECURRENT, "init_random_frames": 1, "num_envs": 5, "num_workers": 3}),
        ("toy_agents:Shifts", RECURRENT),
        (toy_envs.Masked, {}),
        ("FrozenLake-v1", {"policy": counting_policy, "info_keys": ["prob"]}),
        (EnvRecipe("toy_envs:counters", kwargs={"opaque": True}, batched=True), {"policy": counting_policy}),
        ([toy_envs.Counter, partial(toy_envs.Faulty, at=9)], {"policy": counting_policy, "max_restarts": 9}),
        ([partial(toy_envs.Faulty, "kill", at=9), toy_envs.Counter], {"policy": counting_policy, "max_restarts": 9}),
    ],
)
def test_the_batches_and_episodes_are_those_of_central_inference(env, options):
    found = []
    for inference in ("halves", "central"):
        with make(env, inference=inference, **{"num_workers": 2} | options) as collector:
            found.append((take(collector, 2), [(e.traj_id, e.length) for e in collector.episodes]))
            assert collector.inference == inference
    (batch, episodes), (expected, expected_episodes) = found
    assert set(batch.keys(True, True)) == set(expected.keys(True, True)) and episodes == expected_episodes
    for key, value in expected.items(True, True):
        torch.testing.assert_close(batch[key], value, equal_nan=True)


class Meeting(toy_envs.Counter):
    """Its nth step ends only once the policy has been called for the other half."""

    steps = 0

    def step(self, action):
        self.steps, deadline = self.steps + 1, time.monotonic() + 20
        while not Path(f"call-{2 * self.steps}").exists():
            assert time.monotonic() < deadline, "the policy waited for this step"
            time.sleep(0.001)
        return super().step(action)


def test_the_policy_acts_for_one_half_while_the_other_steps():
    rows = []

    def policy(data):
        rows.append(len(data))
        Path(f"call-{len(rows)}").touch()
        return counting_policy(data)

    collect([Meeting, toy_envs.Counter, toy_envs.Counter], policy, num_workers=2, inference="halves", steps=5)
    assert rows == [2, 1] * 5


@pytest.mark.parametrize("overlap", [False, True])
def test_sampled_actions_resume_exactly(overlap):
    options = {"policy_factory": RECURRENT["policy_factory"], "num_workers": 2, "overlap": overlap}
    with make("CartPole-v1", inference="halves", **options) as collector:
        take(collector)
        state, expected = collector.state_dict(), take(collector, 2)
        collector.load_state_dict(state)
        assert_same(take(collector, 2), expected)


def test_ctrl_c_while_a_half_is_stepping_leaves_the_collector_usable():
    calls = []

    def policy(data):
        calls.append(None)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return counting_policy(data)

    with make(toy_envs.Counter, policy, num_workers=2, inference="halves") as collector:
        with pytest.raises(KeyboardInterrupt):
            take(collector)
        batch = take(collector)
    assert batch["is_init"][:, 0].all() and (batch["next", "observation"] - batch["observation"] == 1).all()


def test_what_cannot_be_halved_is_refused():
    class Own(Rollout):
        def choose_actions(self, data):
            return data

    with pytest.raises(ValueError, match="at least 2 workers"):
        make("CartPole-v1", inference="halves", num_workers=1)
    with pytest.raises(ValueError, match="a row for every env"):
        make("CartPole-v1", inference="halves", num_workers=2, rollout=Own)
