"""A worker that is killed from outside leaves no trace."""

import os
import signal
import threading
from functools import partial

import pytest
import toy_envs
from support import assert_counts, assert_same, collect, make, take

from rollspec.policies import actor_critic

pytestmark = pytest.mark.filterwarnings("ignore:replacing a worker")


@pytest.mark.parametrize("factory", [None, partial(actor_critic, recurrent="gru")])
def test_the_batches_are_those_of_an_undisturbed_run(factory, process_mode):
    options = {"policy_factory": factory, "steps": 150, "max_restarts": 9, **process_mode}
    with make(toy_envs.Pids, **options) as disturbed, make(toy_envs.Pids, **options) as calm:
        for number, delay in enumerate([0, 0.001, 0.003, 0.006]):
            for collector in (disturbed, calm):
                collector.set_env_attr("drift", float(number)), collector.call_env("push", 1.0)
            pid = disturbed.call_env("pid")[number % 3]
            (killer := threading.Timer(delay, os.kill, [pid, signal.SIGKILL])).start()
            assert_same(take(disturbed), take(calm))
            killer.join()
            assert disturbed.episodes == calm.episodes
        assert_same(take(disturbed), take(calm))
        assert disturbed.stats()["restarts"] == 4


def test_an_env_that_kills_its_worker_again_at_the_same_step_is_interrupted(process_mode):
    class Deadly(toy_envs.Counter):
        def step(self, action):
            if self.t == 7 and not os.path.exists("twice"):
                open("twice" if os.path.exists("once") else "once", "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().step(action)

    with pytest.warns(RuntimeWarning, match="could not be restored"):
        batch = collect(
            [partial(toy_envs.Counter, 50), partial(Deadly, 50)], steps=5, batches=3, max_restarts=1, **process_mode
        )
    assert_counts(batch)
    assert batch["is_init"].sum((1, 2)).tolist() == [1, 2]


def test_descriptors_can_be_acknowledged_as_macos_needs(monkeypatch):
    monkeypatch.setattr("rollspec.collectors.processes.system.ACKNOWLEDGE", True)
    assert_counts(collect(toy_envs.Counter, num_workers=2, inference="central"))
