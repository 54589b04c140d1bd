import io
import random
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import toy_envs
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SAMPLES, assert_counts, assert_same, make, python, script, take
from toy_spaces import LISTED

from rollspec.collectors.parallel import journal
from rollspec.policies import actor_critic
from rollspec.specs import EnvRecipe, SpecMismatchError

pytestmark = pytest.mark.filterwarnings("error:.*could not be restored")
RECURRENT = partial(actor_critic, recurrent="lstm", previous_action=True)
PONG = EnvRecipe("ALE/Pong-v5", kwargs={"repeat_action_probability": 0.0, "obs_type": "ram"})


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "env",
    [
        "CartPole-v1",
        "FrozenLake-v1",
        "Taxi-v4",
        "Hopper-v5",
        PONG,
        EnvRecipe("toy_envs:Walk", seed_each_episode=True),
    ],
    ids=str,
)
def test_a_new_collector_goes_on_exactly(mode, env):
    with make(env, policy_factory=RECURRENT, **mode) as collector:
        take(collector, 3)
        state, expected = stored(collector.state_dict()), take(collector, 3)
        episodes = [(e.return_, e.length, e.traj_id, e.seed) for e in collector.episodes]
    with make(env, policy_factory=RECURRENT, seed=None, **mode) as collector:
        collector.load_state_dict(state)
        first = take(collector)
        collector.load_state_dict(
            stored(collector.state_dict())
        )  # a restored collector can be saved, a used one loaded
        assert_same(torch.cat([first, take(collector, 2)], 1), expected)
        assert [(e.return_, e.length, e.traj_id, e.seed) for e in collector.episodes] == episodes


@pytest.mark.slow
def test_in_a_new_process():
    with make("HalfCheetah-v5", policy_factory=actor_critic, num_workers=2) as collector:
        take(collector, 2)
        torch.save(collector.state_dict(), "state.pt")
        torch.save(take(collector).to_dict(), "expected.pt")
    source = """
    import torch, support
    from rollspec.policies import actor_critic
    with support.make("HalfCheetah-v5", policy_factory=actor_critic, num_workers=2) as collector:
        collector.load_state_dict(torch.load("state.pt", weights_only=True))
        torch.testing.assert_close(support.take(collector).to_dict(), torch.load("expected.pt"), rtol=0, atol=0)
    print("same")
    """
    assert python(script(source), warm=True).stdout.endswith("same\n")


EVENTS = {
    "batch": lambda collector, n: take(collector),
    "set": lambda collector, n: collector.set_env_attr("drift", np.full(2, n), indices=[n % 3]),
    "call": lambda collector, n: collector.call_env("push", np.float32(n)),
}


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.sampled_from([*EVENTS, "batch"]), st.integers(1, 5)), max_size=12),
    st.integers(1, 90),
)
def test_attribute_changes_and_calls_are_replayed_where_they_happened(events, steps):
    with (
        make(toy_envs.Walk, steps=steps, num_workers=0) as one,
        make(toy_envs.Walk, steps=steps, num_workers=0) as other,
    ):
        for name, number in events:
            EVENTS[name](one, number)
        other.load_state_dict(stored(one.state_dict()))
        assert_same(take(one, 2), take(other, 2))


@pytest.mark.parametrize("kind", [np.random.default_rng, np.random.RandomState, random.Random])
def test_an_envs_own_generator_and_a_call_from_long_ago_are_restored(kind, monkeypatch):
    class Own(toy_envs.Walk):
        def reset(self, *, seed=None, options=None):
            self.own = self.own if seed is None else kind(seed)
            self.drift = self.own.random()
            return super().reset(seed=seed)

        def set_length(self, path):
            self.length = int(path.name)

    monkeypatch.setattr(journal, "MAX_CALLS", 3)
    with make(Own, num_workers=0) as one, make(Own, num_workers=0) as other:
        one.call_env("set_length", Path("20"))
        for _ in range(6):
            one.call_env("push", 1.0), take(one)
        other.load_state_dict(stored(one.state_dict()))
        assert_same(take(one, 4), take(other, 4))


def test_text_and_nested_actions_resume(mode):
    env = partial(toy_envs.Echo, LISTED["text"])
    with make(env, steps=2, **mode) as one, make(env, steps=2, **mode) as other:
        take(one)
        other.load_state_dict(stored(one.state_dict()))
        assert take(one)["observation", "word"][0][0] == take(other)["observation", "word"][0][0]


@pytest.mark.parametrize(
    ("env", "reason"),
    [(toy_envs.Counter, "another observation"), (EnvRecipe("toy_envs:counters", batched=True), "batched")],
)
def test_an_env_that_cannot_be_restored_begins_a_new_episode_and_says_so(mode, env, reason):
    with make(env, steps=13, **mode) as one, make(env, steps=13, **mode) as other:
        one.set_env_attr("pay", 3.0)
        before = take(one)
        with pytest.warns(UserWarning, match=rf"envs \[0, 1, 2\] could not be restored.*{reason}"):
            other.load_state_dict(stored(one.state_dict()))
        after = take(other)
    assert_counts(torch.cat([before, after], 1))
    assert after["is_init"][:, 0].all() and (after["next", "reward"] == 3).all()


def test_a_value_that_cannot_be_stored_is_named():
    with make(toy_envs.Walk, num_workers=0) as collector:
        collector.set_env_attr("render_mode", object())
        with pytest.warns(UserWarning, match="set render_mode again"):
            collector.load_state_dict(stored(collector.state_dict()))


def test_an_endless_episode_keeps_memory_bounded_and_is_not_replayed(monkeypatch):
    monkeypatch.setattr(journal, "MAX_STEPS", 600)
    with make([partial(toy_envs.Walk, 10**9), toy_envs.Walk], steps=500, num_workers=0) as collector:
        take(collector)
        collector.load_state_dict(collector.state_dict())
        take(collector, 6)
        assert len(collector._envs._step_arrays._journals[0]._actions) <= 512
        with pytest.warns(UserWarning, match=r"envs \[0\].*limit of 600 steps"):
            collector.load_state_dict(collector.state_dict())


def test_an_episode_with_too_many_calls_is_given_up_and_the_next_is_not(monkeypatch):
    monkeypatch.setattr(journal, "MAX_STEPS", 30)
    with make(partial(toy_envs.Walk, 10), num_envs=1, steps=4, num_workers=0) as collector:
        take(collector)
        for _ in range(31):
            collector.call_env("push", 0.0)
        given_up = collector.state_dict()

        take(collector, 2)
        state = collector.state_dict()
        expected = take(collector)
        collector.load_state_dict(state)
        assert_same(take(collector), expected)

        with pytest.warns(UserWarning, match=r"envs \[0\].*30 calls"):
            collector.load_state_dict(given_up)


def test_other_workers_restore_the_envs_and_warn_of_the_streams():
    with make("CartPole-v1", num_workers=2) as one, make("CartPole-v1", num_workers=0) as other:
        take(one)
        with pytest.warns(UserWarning, match="random streams start afresh"):
            other.load_state_dict(one.state_dict())
        assert_same(take(one), take(other))


def test_a_state_that_does_not_fit_is_refused():
    with make("CartPole-v1", num_workers=0) as collector, make("Acrobot-v1", num_workers=0) as other:
        state = collector.state_dict()
        with pytest.raises(SpecMismatchError, match="another env"):
            other.load_state_dict(state)
        for change, message in [({"version": 2}, "newer"), ({"envs": state["envs"][:2]}, "2 envs")]:
            with pytest.raises(ValueError, match=message):
                collector.load_state_dict(state | change)


def test_a_version_1_state_loads():
    sample = torch.load(SAMPLES / "collector-v1.pt", weights_only=True)
    with make("FrozenLake-v1", num_workers=0) as collector:
        collector.load_state_dict(sample["state"])
        torch.testing.assert_close(take(collector).to_dict(), sample["next_batch"])


def test_saved_weights_are_not_dropped_for_want_of_a_policy():
    with make("CartPole-v1", policy_factory=actor_critic, num_workers=0) as collector:
        state, expected = stored(collector.state_dict()), take(collector)
    with make("CartPole-v1", num_workers=0) as collector:
        with pytest.raises(ValueError, match="set_policy before"):
            collector.load_state_dict(state)
        collector.set_policy(actor_critic(collector.specs))
        collector.load_state_dict(state)
        assert_same(take(collector), expected)


class Loading(toy_envs.Walk):
    table = b""

    def load(self, data):
        self.drift = float(data[0])


def test_large_calls_keep_memory_bounded_and_give_up_the_exact_resume():
    with make(Loading, num_workers=0) as collector:
        tracemalloc.start()
        for number in range(60):
            collector.call_env("load", bytes([number]) * 2**20)
            take(collector)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 2 * journal.MAX_COMMAND_BYTES
        with pytest.warns(UserWarning, match=r"envs \[0, 1, 2\].*limit of 16 MB"):
            collector.load_state_dict(collector.state_dict())


def test_large_values_of_an_attribute_cost_no_exact_resume():
    with make(Loading, num_envs=1, steps=20, num_workers=0) as collector:
        for number in range(3):
            collector.set_env_attr("table", bytes([number]) * 10 * 2**20)
            take(collector)
        state, expected = collector.state_dict(), take(collector)
        collector.load_state_dict(state)
        assert_same(take(collector), expected)


def test_a_refused_state_leaves_the_collector_as_it_was():
    with make(toy_envs.Counter, policy_factory=actor_critic, num_envs=2, num_workers=1) as other:
        state = other.state_dict()
    with make(toy_envs.Counter, policy_factory=actor_critic, steps=1, num_workers=1) as collector:
        assert (state["inference"], collector.inference) == ("workers", "central")
        take(collector)
        with pytest.raises(ValueError, match="num_envs is 3"):
            collector.load_state_dict(state)
        assert collector.stats()["frames"] == 3 and not take(collector)["is_init"].any()


def test_weights_that_a_function_cannot_take_are_named():
    with make(toy_envs.Counter, policy_factory=actor_critic, num_workers=0) as other:
        state = other.state_dict()
    collector = make(toy_envs.Counter, lambda data: data, num_workers=0)
    with collector, pytest.warns(UserWarning, match="weights are not loaded"):
        collector.load_state_dict(state)
