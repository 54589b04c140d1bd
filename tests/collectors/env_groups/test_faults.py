import os
import signal
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import psutil
import pytest
import torch
import toy_envs
from support import acts, assert_counts, collect, counting_policy, gone, make, take, wait_until
from toy_envs import Counter, Faulty

from rollspec.collectors import EnvError
from rollspec.policies import actor_critic
from rollspec.specs import EnvRecipe

CALLS = {
    "constructor": "constructor",
    "first reset": r"reset\(\)",
    "reset": r"reset\(\)",
    "step": r"step\(\)",
}


def fault_of(env, **options):
    """The error that the second of three envs causes; it shares its worker with the first."""
    with pytest.raises(EnvError) as caught:
        collect([Counter, env, Counter], **options)
    assert caught.value.env_index == 1
    return caught


@pytest.mark.parametrize("where", CALLS)
@pytest.mark.parametrize(("fault", "text"), [("raise", "RuntimeError: boom"), ("stubborn", "stubborn 1 2")])
def test_an_exception_arrives_with_its_env_call_and_traceback(mode, where, fault, text):
    fault_of(partial(Faulty, fault, where), **mode).match(rf"(?s)env 1 .*{CALLS[where]}.*{text}.*toy_envs.py.*in fail")


@pytest.mark.parametrize("where", ["constructor", "step"])
@pytest.mark.parametrize(("fault", "text"), [("exit", "code 3"), ("abort", "SIGABRT"), ("kill", "SIGKILL")])
def test_a_death_arrives_with_its_env_call_and_signal(process_mode, where, fault, text):
    fault_of(partial(Faulty, fault, where), **process_mode).match(rf"env 1 .*{CALLS[where]}.*{text}")


@pytest.mark.parametrize("fault", ["raise", "kill"])
def test_a_fault_does_not_wait_for_a_stuck_neighbour(process_mode, fault):
    with pytest.raises(EnvError, match="env 1"):
        collect([partial(Faulty, "hang"), partial(Faulty, fault, once="failed")], **process_mode)
    assert time.time() - Path("failed").stat().st_mtime < 5  # against a step_timeout of 300


@pytest.mark.parametrize(("where", "setting"), [("step", "step_timeout"), ("constructor", "startup_timeout")])
def test_a_hang_names_the_setting(process_mode, where, setting):
    collect(Counter, **process_mode)  # the template has finished importing
    fault_of(partial(Faulty, "hang", where), **{setting: 1}, **process_mode).match(f"after 1 s.*{setting}")
    (marker,) = Path().glob("fault-*")
    assert not psutil.pid_exists(int(marker.name.removeprefix("fault-")))


def test_the_step_timeout_is_for_a_step_and_not_a_batch(process_mode):
    class Slow(Counter):
        def step(self, action):
            time.sleep(0.15)
            return super().step(action)

    assert_counts(collect(Slow, num_envs=2, step_timeout=1, **process_mode))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("shape", r"observation has shape \(1,\), but its space says \(4,\)"),
        ("uint8", "observation holds 300.5, but its space holds uint8"),
        ("index", "observation holds 0, but its space goes from 1 to 3"),
        ("nan", "observation holds NaN"),
        ("nan reward", "reward is nan"),
        ("no reward", "reward is None"),
        ("two rewards", r"reward has shape \(2,\).*reward_space"),
        ("four", "returned 4 values"),
    ],
)
def test_bad_data_names_the_key_what_came_and_what_was_expected(mode, fault, message):
    with pytest.raises(EnvError, match=rf"env 1 .*step\(\).*{message}"):
        collect([partial(Faulty, fault, at=at) for at in (99, 3, 99)], **mode)


def test_info_that_is_not_a_number_is_refused(mode):
    with pytest.raises(EnvError, match=r"info\['word'\], named in info_keys, is 't1'"):
        collect(toy_envs.Chatty, info_keys=["word"], **mode)


@pytest.mark.parametrize(
    ("env", "choose", "message"),
    [
        ("CartPole-v1", lambda x: torch.eye(2, dtype=torch.long)[:1].expand(len(x), 2), "looks one-hot"),
        ("CartPole-v1", lambda x: x[:, :1].long(), r"shape \(\d, 1\)"),
        ("CartPole-v1", lambda x: x[:, 0], "should be an integer"),
        ("CartPole-v1", lambda x: x[:, 0].long() - 1, "holds -1"),
        ("CartPole-v1", lambda x: x[:, 0].long() + 2, "holds 2"),
        ("Pendulum-v1", lambda x: x[:, 0], "action spec says"),
        ("Pendulum-v1", lambda x: x[:, :1] * torch.nan, "action for env . holds nan"),
    ],
)
def test_an_action_that_does_not_fit_is_an_error_on_the_first_step(mode, env, choose, message):
    with pytest.raises(ValueError, match=message):
        collect(env, acts(choose), steps=1, **mode)


def test_a_policys_own_error_arrives_as_itself_and_restarts_nothing(mode):
    with make(Counter, acts(lambda x: 1 / 0), max_restarts=3, **mode) as collector:
        with pytest.raises(ZeroDivisionError):
            take(collector)
        assert collector.stats()["restarts"] == 0
    with pytest.raises(ValueError, match="did not write 'action'"):
        collect(Counter, acts(lambda x: x, out_keys=["acton"]), **mode)


def test_nan_weights_do_not_pass_as_valid_actions(mode):
    with (
        make(Counter, policy_factory=actor_critic, **mode) as collector,
        pytest.raises(ValueError, match="NaN"),
    ):
        next(collector.policy.parameters()).data.fill_(torch.nan)
        take(collector)


@pytest.mark.parametrize("fault", ["raise", "hang"])
def test_a_failed_worker_is_replaced_and_no_transition_joins_two_episodes(process_mode, fault):
    envs = [
        partial(Counter, 50),
        partial(Faulty, fault, at=16, once="failed", length=50),
        partial(Counter, 50),
    ]
    with make(envs, counting_policy, max_restarts=1, step_timeout=2, **process_mode) as collector:
        collector.set_env_attr("pay", 7.0)
        with pytest.warns(RuntimeWarning, match={"raise": "boom", "hang": "step_timeout"}[fault]):
            batch = take(collector, 3)
        take(collector, 3)
        episodes = collector.episodes
    assert_counts(batch)
    assert (batch["next", "reward"] == 7).all() and (batch["action"] == 1).all()
    assert torch.equal(batch["count"], batch["observation"][..., 0])
    # A worker that ran the policy takes its unfinished rows with it when it dies.
    row = 12 if process_mode["inference"] == "workers" and fault != "raise" else 15
    assert batch["is_init"][..., 0].nonzero().tolist() == [[0, 0], [0, row], [1, 0], [1, row], [2, 0]]
    assert batch["next", "truncated"][..., 0].nonzero().tolist() == ([[0, 14], [1, 14]] if row == 15 else [])
    assert torch.equal(batch["next", "done"], batch["next", "truncated"])
    assert [(episode.length, episode.return_) for episode in episodes] == [(50, 350)] * 2


@pytest.mark.filterwarnings("ignore:replacing a worker")
def test_past_max_restarts_it_raises(mode):
    with make([Counter, partial(Faulty, at=20)], max_restarts=2, **mode) as collector:
        assert_counts(take(collector, 4))
        with pytest.raises(EnvError, match=r"(?s)boom.*max_restarts=2"):
            take(collector)


@pytest.mark.filterwarnings("ignore:replacing a worker")
def test_a_replacement_does_not_replay_its_first_episodes(process_mode):
    with make(toy_envs.GlobalNoise, max_restarts=1, **process_mode) as collector:
        first = take(collector)
        victim = psutil.Process(collector.call_env("pid")[0])
        victim.kill()
        wait_until(lambda: gone(victim))
        assert collector.call_env("pay") == [1, 1, 1]
        second = take(collector)
    assert second["is_init"][:2, 0].all() and (second["observation"][:2, 0] != first["observation"][:2, 0]).all()


@pytest.mark.filterwarnings("ignore:replacing a worker")
def test_even_the_template_may_die():
    recipe = EnvRecipe("toy_envs:Counter", environ={"OWN": "1"})
    with make(recipe, num_workers=2, inference="central", max_restarts=2) as collector:
        take(collector)
        old = [psutil.Process(pid) for pid in collector.call_env("pid")]
        os.kill(old[0].ppid(), signal.SIGKILL)
        time.sleep(0.1)
        assert_counts(take(collector, 2))
    wait_until(lambda: all(map(gone, old)), 2)


def test_an_attribute_that_a_reset_makes_survives_a_restart(process_mode):
    with make(toy_envs.Levelled, max_restarts=1, **process_mode) as collector:
        collector.set_env_attr("level", 3.0)
        os.kill(collector.call_env("pid")[0], signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="SIGKILL"):
            assert (take(collector)["next", "reward"][0, 5:] == 3).all()  # from its next reset on


def test_a_reward_that_would_be_stored_as_infinite_is_refused():
    with make(Counter, num_workers=0) as collector, pytest.raises(EnvError, match="fits float32"):
        collector.set_env_attr("pay", 1e300)
        take(collector)


def test_a_vector_reward_that_a_wrapper_sums_unseen_names_its_mend():
    class Summed(gym.Wrapper):
        def __init__(self, mended):
            super().__init__(toy_envs.TwoGoals())
            vars(self).update({"reward_space": None} if mended else {})

        def step(self, action):
            observation, reward, *rest = self.env.step(action)
            return observation, sum(reward), *rest

    with pytest.raises(EnvError, match="reward_space to None"):
        collect(partial(Summed, False), num_workers=0)
    assert collect(partial(Summed, True), num_workers=0)["next", "reward"].shape == (3, 12, 1)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda collector: collector.call_env("reset"), "only the collector"),
        (lambda collector: collector.call_env("pid", indices=0), r"such as \[0\]"),
        (lambda collector: make(Counter, registry="cache"), "SpecRegistry"),
        (lambda collector: make(Counter, policy_factory=actor_critic(collector.specs)), "as policy="),
    ],
)
def test_a_mistaken_call_names_its_mend_and_changes_nothing(mistake, message):
    with make(Counter, num_workers=0) as collector:
        first = take(collector)
        with pytest.raises((TypeError, ValueError), match=message):
            mistake(collector)
        assert_counts(torch.cat([first, take(collector)], 1))
