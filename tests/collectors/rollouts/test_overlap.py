"""`overlap=True`: the next batch is collected while the caller learns."""

import os
import signal
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
import toy_envs
from support import acts, assert_counts, assert_same, collect, make, take, wait_until

from rollspec.policies import actor_critic


def test_weights_are_exactly_one_batch_old_and_nothing_is_collected_past_the_end(mode):
    policy = acts(network := torch.nn.Linear(3, 1))
    network.weight.data.zero_(), network.bias.data.zero_()
    with make("Pendulum-v1", policy, overlap=True, total_frames=144, **mode) as collector:
        seen = []
        for batch in collector:
            seen += batch["action"].unique().tolist()
            network.bias.data += 0.25
        assert seen == [0, 0, 0.25, 0.5] and collector.call_env("_elapsed_steps") == [48] * 3


def test_the_next_batch_is_collected_while_the_caller_is_away():
    class Noting(toy_envs.Counter):
        def step(self, action):
            Path(f"step-{self.t}").touch()
            return super().step(action)

    with make(partial(Noting, 99), overlap=True, num_workers=1) as collector:
        take(collector)
        wait_until(Path("step-23").exists)
        assert collector.stats()["frames"] == 36


def test_with_fixed_weights_the_batches_are_those_without_it(mode):
    options = {"policy_factory": partial(actor_critic, recurrent="gru"), "batches": 3, **mode}
    assert_same(collect(toy_envs.Walk, overlap=True, **options), collect(toy_envs.Walk, **options))


def test_attributes_and_an_exact_resume(mode):
    def learning(collector):
        for _ in range(3):
            yield take(collector).set("episodes", torch.full((3, 12), len(collector.episodes)))
            next(collector.policy.parameters()).data += 0.3

    options = {"policy_factory": partial(actor_critic, recurrent="gru"), "overlap": True, "info_keys": "drift", **mode}
    with make(toy_envs.Walk, **options) as collector, make(toy_envs.Walk, **options) as other:
        list(learning(collector))
        collector.set_env_attr("drift", 2.0)
        torch.save(collector.state_dict(), "state.pt")
        other.load_state_dict(torch.load("state.pt", weights_only=True))
        assert_same(batch := torch.cat(list(learning(other)), 1), torch.cat(list(learning(collector)), 1))
    assert batch["next", "info", "drift"][0, ::12].tolist() == [0, 2, 2]


def test_another_policy_is_used_at_once():
    with make(toy_envs.Counter, overlap=True, num_workers=2) as collector:
        first = take(collector)
        collector.set_policy(actor_critic(collector.specs))
        second = take(collector)
        assert_counts(torch.cat([first, second.select(*first.keys())], 1))
        assert "action_log_prob" in second


@pytest.mark.filterwarnings("ignore:replacing a worker")
def test_a_kill_leaves_no_trace_and_ctrl_c_leaves_it_usable():
    class Pausing(toy_envs.Counter):
        pause = 0

        def step(self, action):
            threading.Event().wait(self.pause)
            return super().step(action)

    with make(partial(Pausing, 999), overlap=True, num_workers=2, max_restarts=1) as collector:
        pid, batches = collector.call_env("pid")[0], [take(collector)]
        os.kill(pid, signal.SIGKILL)
        collector.set_env_attr("pause", 0.1)
        batches.append(take(collector))
        threading.Timer(0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            take(collector)
        collector.set_env_attr("pause", 0)
        assert_counts(batch := torch.cat([*batches, take(collector)], 1))
    assert batch["is_init"][0, :, 0].nonzero().tolist() == [[0], [24]]
