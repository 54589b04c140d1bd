import contextlib
import os
from pathlib import Path

import pytest
import torch
import toy_envs
from support import At, run

from rollspec.collectors import EnvError, ReplayRecorder, record_replays
from rollspec.collectors.evaluation import replay_recorder
from rollspec.policies import actor_critic
from rollspec.specs import SpecRegistry


@pytest.fixture(autouse=True)
def spare_core(monkeypatch):
    monkeypatch.setattr(replay_recorder, "cores_per_rank", lambda: 2)


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*")}


def test_the_background_writes_the_same_files_from_the_weights_at_the_start_and_outlives_failures():
    class Crashes(toy_envs.Walk):
        def step(self, action):
            os._exit(9)

    with contextlib.closing(ReplayRecorder()) as recorder:
        recorder.start(Crashes, actor_critic(SpecRegistry().get(toy_envs.Walk)), "never", episodes=1)
        with pytest.raises(EnvError, match="code 9"):
            recorder.finish()

        for env, greedy in [("Pendulum-v1", True), (toy_envs.GlobalNoise, False)]:
            policy = actor_critic(SpecRegistry().get(env))
            options = {"episodes": 2, "greedy": greedy, "max_steps": 20}
            record_replays(env, policy, f"here-{greedy}", **options)
            recorder.start(env, policy, f"background-{greedy}", **options)
            assert not files_in(f"background-{greedy}")
            for parameter in policy.parameters():
                torch.nn.init.zeros_(parameter)
            assert len(recorder.finish()) == 2 and not recorder.busy
            assert files_in(f"background-{greedy}") == files_in(f"here-{greedy}")


@pytest.mark.slow
def test_the_background_follows_a_change_to_the_environment_variables(monkeypatch):
    class Paid(toy_envs.Walk):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, float(os.environ["PAY"]), *rest

    policy = actor_critic(SpecRegistry().get(toy_envs.Walk))
    with contextlib.closing(ReplayRecorder()) as recorder:
        for pay in ("1", "2"):
            monkeypatch.setenv("PAY", pay)
            record_replays(Paid, policy, f"here-{pay}", episodes=1, max_steps=3)
            recorder.start(Paid, policy, f"background-{pay}", episodes=1, max_steps=3)
            recorder.finish()
            assert files_in(f"background-{pay}") == files_in(f"here-{pay}")
    assert files_in("here-1") != files_in("here-2")


def test_a_policy_with_a_hook_plays_in_this_process():
    policy, calls = actor_critic(SpecRegistry().get("Pendulum-v1")), []
    policy.register_forward_hook(lambda *_: calls.append(1))
    with contextlib.closing(ReplayRecorder()) as recorder:
        recorder.start("Pendulum-v1", policy, "replays", episodes=1, max_steps=3)
        assert len(calls) == 3 and recorder.finish() == list(Path("replays").iterdir())


def test_a_run_has_its_episodes_before_the_next_checkpoint_and_after_an_error():
    counts = []

    class Counts:
        def after_checkpoint(self, progress, path):
            counts.append(len(files_in("run/replays")))

    with pytest.raises(ZeroDivisionError):
        run(workers=1, replays={"count": 2}, callbacks=[Counts(), At(160, lambda: 1 / 0)])
    assert counts == [0, 2] and len(files_in("run/replays")) == 4
