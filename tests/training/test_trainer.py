"""The run folder, checkpoints and resuming."""

import json
import os
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
import toy_envs
from support import SAMPLES, At, make, python, rows, run, script

from rollspec.collectors import Replay, evaluate
from rollspec.policies import actor_critic, q_network, soft_actor_critic
from rollspec.specs import EnvRecipe
from rollspec.training import DQN, PPO, SAC, load_policy, train
from rollspec.training.callbacks.evaluator import EvalOptions, Evaluator

RUNS = {
    "ppo": {
        "factory": partial(actor_critic, recurrent="gru", normalize_observations=True),
        "algorithm": partial(PPO, epochs=2, minibatch_size=16, normalize_rewards=True, schedules={"lr": "linear"}),
        "workers": 2,
    },
    "dqn": {
        "factory": q_network,
        "algorithm": partial(DQN, buffer_size=50, learning_starts=0, updates_per_frame=0.2, target_update_every=5),
    },
    "sac": {
        "env": "Pendulum-v1",
        "factory": partial(soft_actor_critic, hidden_sizes=[8]),
        "algorithm": partial(SAC, learning_starts=0, updates_per_frame=0.1),
    },
}


def untimed(path):
    return [{key: value for key, value in row.items() if "seconds" not in key} for row in rows(path)]


def crash():
    raise ZeroDivisionError


def test_what_a_run_leaves():
    summary = run(batches=10, keep_checkpoints=2)
    assert json.loads(Path("run/summary.json").read_text()).items() >= summary.items()
    assert summary["frames"] == 320 and summary["seconds"] > 0 and summary["eval_episodes"] == 3
    assert sorted(os.listdir("run/checkpoints")) == ["000000000256.pt", "000000000320.pt", "best.pt"]
    metrics = rows("run/metrics.csv")
    assert [int(row["frames"]) for row in metrics] == list(range(32, 321, 32))
    assert all(float(row[key]) > 0 for row in metrics for key in ("collect_seconds", "learn_seconds", "loss_critic"))
    scores = {int(row["frames"]): float(row["eval_return_mean"]) for row in metrics if row["eval_return_mean"]}
    assert len(scores) == 5 and scores[summary["best_frames"]] == max(scores.values())
    assert torch.load("run/checkpoints/best.pt", weights_only=True)["frames"] == summary["best_frames"]
    with pytest.raises(ValueError, match="already holds a run"):
        run()


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_crashed_run_resumes_to_the_same_weights_and_metrics(name):
    run("whole", **RUNS[name])
    with pytest.raises(ZeroDivisionError):
        run("parts", callbacks=[At(192, crash)], **RUNS[name])
    with open("parts/metrics.csv", "a") as file:
        file.write("19")  # killed in mid-row
    run("parts", resume=True, **RUNS[name])
    torch.testing.assert_close(*(load_policy(f, "latest").state_dict() for f in ("whole", "parts")), rtol=0, atol=0)
    for table in ("metrics.csv", "episodes.csv"):
        assert untimed(f"parts/{table}") == untimed(f"whole/{table}")


@pytest.mark.parametrize(("number", "kind"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_after_the_batch(number, kind):
    handler = signal.getsignal(number)
    with pytest.raises(kind):
        run(callbacks=[At(96, partial(signal.raise_signal, number))])
    assert Path("run/checkpoints/000000000096.pt").exists() and not Path("run/summary.json").exists()
    assert signal.getsignal(number) == handler


def test_sigusr1_to_every_process_of_a_job_saves_and_ends_no_worker():
    source = """
    import signal, psutil, support
    class Warn:
        def before_training(self, progress):
            self.processes = psutil.Process().children(recursive=True)
        def after_update(self, progress, metrics):
            if progress.frames == 32:
                for process in self.processes:
                    process.send_signal(signal.SIGUSR1)
            if progress.frames == 96:
                signal.raise_signal(signal.SIGUSR1)
    with support.make("toy_envs:Walk", policy_factory=support.actor_critic, steps=8, num_envs=4, num_workers=1,
                      total_frames=192, inference="central") as collector:
        support.train(collector, support.PPO, "run", callbacks=[Warn()], checkpoint_every=192, replays={"count": 0})
    """
    python(script(source), warm=True, code=128 + signal.SIGUSR1)
    assert Path("run/checkpoints/000000000096.pt").exists()


def test_a_program_keeps_its_own_handler_of_sigusr1():
    received = []
    previous = signal.signal(signal.SIGUSR1, lambda number, _: received.append(number))
    try:
        summary = run(batches=2, callbacks=[At(32, partial(signal.raise_signal, signal.SIGUSR1))])
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert summary["frames"] == 64 and received == [signal.SIGUSR1]


@pytest.mark.parametrize("fault", ["full disk", "kill"])
def test_a_fault_in_mid_write_leaves_the_previous_checkpoint(fault):
    source = f"""
    import resource, signal, support
    def limit():
        signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if fault == "kill" else "SIG_IGN"})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    support.run(callbacks=[support.At(128, limit)], evaluation={{"episodes": 0}})
    """
    result = python(script(source), warm=True, code=-signal.SIGXFSZ if fault == "kill" else 1)
    assert fault == "kill" or "File too large. The earlier checkpoints are intact" in result.stderr
    assert torch.load("run/checkpoints/000000000064.pt", weights_only=True)["frames"] == 64
    assert run(resume=True)["frames"] == 192 and not list(Path("run/checkpoints").glob(".*"))


def test_an_evaluation_that_fails_costs_no_checkpoint_and_wrong_options_fail_at_once():
    with pytest.warns(UserWarning, match="evaluating at 64 frames failed"):
        assert run(batches=2, evaluation={"key": "absent", "final_episodes": 0})["best_frames"] == 64
    for options in ({"num_envs": 0}, {"env_attrs": {"drif": 1}}, {"greedy": "no"}):
        with pytest.raises(ValueError, match=next(iter(options))):
            run("other", evaluation=options)
        assert not Path("other/run.json").exists()


@pytest.mark.parametrize("episodes", [0, 2])
def test_a_key_that_the_final_evaluation_would_fail_on_is_refused_before_training(episodes):
    with pytest.raises(ValueError, match=r"evaluation's key.*'scor'.*'score'"):
        run(evaluation={"key": "scor", "episodes": episodes})
    assert not Path("run/run.json").exists()


class ScoredAtTheEnd(toy_envs.Counter):
    def info(self):
        return {"score": 1.0} if self.t == self.length else {}


def test_an_episode_that_was_cut_off_does_not_count_against_a_key():
    with make(ScoredAtTheEnd, policy_factory=actor_critic, num_workers=0) as collector:
        Evaluator(collector, EvalOptions(key="score", max_steps=2)).check_key(collector.policy)


def test_the_best_checkpoint_can_be_chosen_by_length():
    summary = run(env="CartPole-v1", batches=4, evaluation={"key": "length", "episodes": 2, "final_episodes": 2})
    lengths = [float(row["eval_length_mean"]) for row in rows("run/metrics.csv") if row["eval_length_mean"]]
    assert torch.load("run/checkpoints/best.pt")["best"]["score"] == max(lengths) and len(lengths) == 2
    assert summary["eval_length_standard_error"] == summary["eval_return_standard_error"]


class Unpaid(toy_envs.Counter):
    """It has no attribute `pay`, and pays 1 in all."""

    def __init__(self):
        super().__init__()
        del self.pay

    def step(self, action):
        self.t += 1
        return self.observe(), 1.0, True, False, {}


@pytest.mark.filterwarnings("error:.*failed")
@pytest.mark.parametrize(
    ("other_env", "its_return"), [(EnvRecipe("toy_envs:Counter", kwargs={"length": 2}), 2), (Unpaid, 1)]
)
def test_each_env_is_evaluated_with_its_own_attributes(other_env, its_return):
    class Pay:
        def before_training(self, progress):
            progress.collector.set_env_attr("pay", 10.0, indices=[0])

    evaluation = {"episodes": 1, "final_episodes": 3}
    summary = run(
        env=["toy_envs:Counter", other_env], batches=1, callbacks=[Pay()], evaluation=evaluation, replays={"count": 2}
    )
    assert summary["eval_return_mean"] == pytest.approx((50 + its_return + 50) / 3)
    returns = [sum(Replay.read(path).rewards).item() for path in Path("run/replays").iterdir()]
    assert sorted(returns) == [its_return, 50]


def test_resuming_with_other_settings():
    run(batches=2, evaluation={"key": "score"})
    with pytest.raises(ValueError, match="keeps its policy"):
        run(resume=True, factory=partial(actor_critic, activation="relu"))
    with make(
        "toy_envs:Walk", policy_factory=actor_critic, num_envs=4, steps=12, total_frames=96, num_workers=0
    ) as collector:
        options = {"evaluation": {"key": "lines", "final_episodes": 0}, "replays": {"count": 0}, "progress": False}
        summary = train(collector, PPO, "run", resume=True, checkpoint_every=1000, **options)
    assert summary["frames"] == summary["best_frames"] == 112  # though 3 lines are fewer than a score of 6


def test_a_collector_that_was_looked_at_trains_for_what_is_left():
    with make("toy_envs:Walk", policy_factory=actor_critic, total_frames=72, num_workers=0) as collector:
        next(iter(collector))
        assert train(collector, PPO, "run", replays={"count": 0}, progress=False)["frames"] == 72


def test_two_processes_cannot_write_one_run():
    with pytest.raises(ValueError, match="another process is training"):
        run(callbacks=[At(64, partial(run, resume=True))])


def test_a_callback_adds_metrics_and_keeps_its_state():
    class Count:
        count = 0

        def after_update(self, progress, metrics):
            self.count = metrics["=count"] = self.count + 1

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    run(batches=2, callbacks=[Count()])
    run(batches=4, callbacks=[Count()], resume=True)
    assert [row["'=count"] for row in rows("run/metrics.csv")] == ["1", "2", "3", "4"]


def test_a_policy_loads_from_its_stored_specs_with_no_env(monkeypatch):
    summary = run(factory=partial(actor_critic, hidden_sizes=[7]), env=toy_envs.Walk)
    shutil.rmtree("cache", ignore_errors=True)
    monkeypatch.setattr(toy_envs.Walk, "__init__", None)
    saved = torch.load(f"run/checkpoints/{summary['best_frames']:012d}.pt", weights_only=True)["policy"]
    torch.testing.assert_close(load_policy("run").state_dict(), saved)
    assert load_policy("run", 128) and load_policy("run/checkpoints/best.pt")
    with pytest.raises(ValueError, match="It has: best, latest, 64, 128, 192"):
        load_policy("run", 5)


def test_a_closures_policy_needs_its_factory():
    run(factory=lambda specs: actor_critic(specs), batches=1)
    with pytest.raises(ValueError, match="Pass factory="):
        load_policy("run")
    assert load_policy("run", factory=actor_critic).actor


class Bomb:
    def __reduce__(self):
        return Path("exploded").touch, ()


def test_a_checkpoint_is_never_unpickled_blindly():
    run(batches=1)
    state = torch.load(path := "run/checkpoints/best.pt")
    for content, message in [
        (state | {"extra": Bomb()}, "more than plain data"),
        (state | {"version": 2}, "newer"),
    ]:
        torch.save(content, path)
        with pytest.raises(ValueError, match=message):
            load_policy("run")
    Path(path).write_bytes(Path(path).read_bytes()[:1000])
    with pytest.raises(ValueError, match="damaged"):
        load_policy("run")
    assert not Path("exploded").exists()


def test_a_version_1_run_loads_and_resumes():
    shutil.copytree(SAMPLES / "run-v1", "run")
    assert evaluate("CartPole-v1", load_policy("run"), episodes=3).lengths.min() > 5
    python("-m", "rollspec.cli", "train", "resume=run", "total_frames=96", warm=True)
    assert [row["frames"] for row in rows("run/metrics.csv")] == ["32", "64", "96"]


def test_a_run_with_only_its_best_checkpoint_left_is_not_begun_again():
    run(batches=2)
    Path("run/checkpoints/000000000064.pt").unlink()  # as if killed just before writing it
    run(batches=3, resume=True, evaluation={"episodes": 0, "final_episodes": 0})
    assert rows("run/metrics.csv")[1]["eval_return_mean"]  # the first run's row
    for path in Path("run/checkpoints").glob("0*.pt"):
        path.unlink()
    Path("run/checkpoints/previous-best.pt").rename("run/checkpoints/best.pt")
    with pytest.raises(ValueError, match=r"only best.pt left.*000000000064.pt"):
        run(resume=True)
    assert len(rows("run/metrics.csv")) == 3


def test_a_mistyped_key_on_resuming_does_not_lose_the_best_checkpoint():
    run(batches=2)
    best = Path("run/checkpoints/best.pt").read_bytes()
    with pytest.warns(UserWarning, match="failed"):
        run(resume=True, evaluation={"key": "scor", "final_episodes": 0}, keep_checkpoints=1)
    assert Path("run/checkpoints/previous-best.pt").read_bytes() == best


def test_a_mistyped_episode_key_is_reported():
    with pytest.warns(UserWarning, match=r"episode_keys \['scor'\]"):
        run(batches=2, episode_keys=["score", "scor"])
