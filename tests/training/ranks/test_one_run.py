"""Several ranks make one run. Each test's inner function runs on every rank."""

import os
import signal
import time
import warnings
from pathlib import Path

import psutil
import pytest
import torch
from launching import Cluster, hide, on_ranks
from support import python, rows, script
from torchrl.envs import GymWrapper, VecNormV2
from toy_envs import Walk

import rollspec
from rollspec.cli import main
from rollspec.common.transform_statistics import statistics_of
from rollspec.common.weights import weights_of
from rollspec.training import DQN, SelfPlay
from rollspec.training.runs.checkpoints import read_checkpoint

SMALL = {"collector.num_envs": 4, "collector.frames_per_batch": 32, "collector.num_workers": 0, "progress": False}
SMALL |= {"eval.episodes": 0, "eval.final_episodes": 0, "replays.count": 0, "checkpoint.every": 64}
SMALL |= {"algo.minibatch_size": 16, "algo.compile": False, "policy.hidden_sizes": [8]}
SMALL |= {"policy.normalize_observations": True}
OFF_POLICY = {"algo.learning_starts": 40, "algo.updates_per_frame": 0.1, "algo.buffer_size": 1000}
CASES = {
    "ppo": ("toy_envs:Walk", {"algo.epochs": 2, "algo.target_kl": 1e-4}),
    "dqn": ("toy_envs:Walk", OFF_POLICY | {"algo.n_steps": 3, "buffer": "prioritized"}),
    "sac": ("Pendulum-v1", OFF_POLICY),
    "td3": ("Pendulum-v1", OFF_POLICY),
}


def train(folder, algo="ppo", *callbacks, env=None, algorithm=None, seed=0, **overrides):
    """Return the summary, and the last `Progress` with the policy's and the loss's weights."""
    default_env, options = CASES[algo]
    keep = Keep()
    arguments = {"total_frames": 192, "seed": seed, "resume": "auto", "callbacks": [keep, *callbacks]}
    keep.summary = rollspec.train(
        env or default_env, algorithm or algo, folder, overrides=SMALL | options | overrides, **arguments
    )
    return keep


class Keep:
    def before_training(self, progress):
        self.progress, self.metrics = progress, []

    def after_update(self, progress, metrics):
        self.metrics.append(dict(metrics))

    @property
    def weights(self):
        weights = weights_of(self.progress.collector.policy) | weights_of(self.progress.algorithm.loss)
        return {name: tensor.detach().clone() for name, tensor in weights.items()}


class On:
    """Acts on one rank, after the batch that ends at these frames."""

    def __init__(self, rank, frames, action):
        self.where, self.action = (rank, frames), action

    def after_update(self, progress, metrics):
        if (progress.ranks.rank, progress.frames) == self.where:
            self.action(progress)


def send(number):
    return lambda progress: os.kill(os.getpid(), number)


def assert_equal(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def without_times(table):
    return [{name: value for name, value in row.items() if "seconds" not in name} for row in table]


def assert_same_run(one, other):
    assert_equal(*(read_checkpoint(Path(run, "checkpoints/000000000192.pt"))["policy"] for run in (one, other)))
    for table in ("metrics.csv", "episodes.csv"):
        assert without_times(rows(Path(one, table))) == without_times(rows(Path(other, table)))


@pytest.mark.slow
def test_each_algorithm_has_equal_weights_on_every_rank_and_resumes_exactly_after_a_signal_to_one():
    def each(rank):
        if rank:
            hide("runs")
        results = {}
        for algo in CASES:
            whole = train(f"runs/{algo}", algo)
            with pytest.raises(SystemExit, match=str(128 + signal.SIGUSR1)):
                train(f"runs/{algo}-broken", algo, On(1, 96, send(signal.SIGUSR1)))
            resumed = train(f"runs/{algo}-broken", algo)
            assert resumed.metrics[0]["frames"] == 128
            assert_equal(resumed.weights, whole.weights)
            results[algo] = (
                whole.weights,
                whole.metrics,
                whole.summary,
                getattr(whole.progress.algorithm, "num_updates", 0),
            )
        return results

    first, second = on_ranks(each)
    for algo in CASES:
        (weights, *reports), (other_weights, *other_reports) = first[algo], second[algo]
        assert_equal(weights, other_weights)
        assert reports == other_reports
        assert_same_run(f"runs/{algo}", f"runs/{algo}-broken")
        assert {int(count) for name, count in weights.items() if name.endswith(".count")} == {192}

    alone = train("alone", "dqn")
    assert first["dqn"][-1] == alone.progress.algorithm.num_updates > 0

    def first_episodes(run):
        return {row["env"]: (row["seed"], row["length"]) for row in rows(f"{run}/episodes.csv")[::-1]}

    assert first_episodes("runs/dqn") == first_episodes("alone") and len(first_episodes("alone")) == 4


def stored_transitions(keep):
    """Every row that the replay buffer can give."""
    [minibatch] = keep.progress.algorithm.replay_buffer.sample(1, 20_000, gamma=1.0)
    columns = [minibatch["observation",], minibatch["next", "observation"], minibatch["next", "reward"]]
    return set(map(tuple, torch.cat(columns, 1).tolist()))


@pytest.mark.slow
def test_another_number_of_ranks_resumes_with_new_episodes_and_all_transitions():
    def stop_at(frames):
        return On(0, frames, lambda progress: progress.stop())

    class Before:
        def before_training(self, progress):
            self.progress = progress
            self.transitions = stored_transitions(self)

        def after_update(self, progress, metrics):
            self.began_anew = getattr(self, "began_anew", progress.batch["is_init"][:, 0].all())

    def each(rank):
        train("ppo", "ppo", stop_at(64), **{"policy.recurrent": "gru", "algo.sequence_length": 4})
        before = Before()
        with pytest.warns(UserWarning, match="each begins a new episode: the number of ranks was 1, and is now 2"):
            resumed = train("sac", "sac", before, stop_at(128))
        assert before.began_anew
        return before.transitions, stored_transitions(resumed)

    at_first = stored_transitions(train("sac", "sac", stop_at(64)))
    (first_began, first_ended), (second_began, second_ended) = on_ranks(each)
    assert first_began | second_began == at_first and len(first_began) == len(second_began) == 32

    before = Before()
    with pytest.warns(UserWarning, match="ranks was 2, and is now 1|streams start afresh"):
        resumed = train("sac", "sac", before)
        assert train("ppo", **{"policy.recurrent": "gru", "algo.sequence_length": 4}).summary["frames"] == 192
    assert before.began_anew and before.transitions == first_ended | second_ended and len(before.transitions) == 128
    assert resumed.progress.algorithm.num_updates == 19 - 3


@pytest.mark.slow
def test_the_command_makes_one_folder_from_the_clock_with_a_drawn_seed_and_resumes_and_fine_tunes_from_it():
    arguments = [f"{key}={value}" for key, value in (SMALL | {"algo.epochs": 1}).items()]

    def each(rank):
        if rank:
            hide("runs")
        main(["train", *arguments, "total_frames=64", "seed=null"])
        [folder] = ["nothing that this rank sees"] if rank else list(Path("runs").iterdir())
        main(["train", f"resume={folder}", "total_frames=128"])
        main(["train", "-m", *arguments, "total_frames=32", f"init_from={folder}", "seed=1,2", "hydra.sweep.dir=sweep"])

    on_ranks(each)
    [folder] = Path("runs").iterdir()
    assert [row["frames"] for row in rows(folder / "metrics.csv")] == ["32", "64", "96", "128"]
    assert rollspec.load(folder).act([0.0] * 4) in (0, 1)
    assert [rollspec.load(f"sweep/{job}").summary["seed"] for job in (0, 1)] == [1, 2]


@pytest.mark.slow
def test_live_tuning_and_a_stop_hold_for_all_and_a_long_wait_for_rank_0_is_no_hang():
    def tune(progress):
        (progress.folder / "tuning.yaml").write_text("lr: 0.125\nenv.drift: 2.0\n")

    class Slow:
        def after_evaluation(self, progress, metrics):
            self.score = metrics["eval_return_mean"]

        def after_checkpoint(self, progress, path):
            self.path = path
            time.sleep(4)

        def after_update(self, progress, metrics):
            self.drifts = progress.collector.get_env_attr("drift")

    def each(rank):
        if rank:
            hide("run")
        slow, stop = Slow(), On(1, 96, lambda progress: progress.stop())
        options = {"eval.episodes": 2, "eval.num_envs": 2, "checkpoint.every": 192, "rank_timeout": 3}
        judged = train("judged", **{"eval.env": "training", "eval.episodes": 4, "eval.final_episodes": 8})
        assert judged.summary["eval_episodes"] == 8  # That is two of each env, and so of each rank's.
        kept = train("run", "ppo", On(0, 32, tune), stop, slow, **options)
        assert hasattr(slow, "path") == (rank == 0)
        return kept.summary["frames"], kept.progress.algorithm.settings["lr"], slow.drifts, slow.score

    first, second = on_ranks(each)
    logged_score = float(rows("run/metrics.csv")[-1]["eval_return_mean"])
    assert first == second == (96, 0.125, [2.0, 2.0], pytest.approx(logged_score))


@pytest.mark.slow
def test_a_transforms_statistics_and_self_plays_opponents_are_shared():
    def normalized():
        return GymWrapper(Walk(), categorical_action_encoding=True).append_transform(
            VecNormV2(["observation"], decay=1.0)
        )

    def statistics(rank):
        with warnings.catch_warnings(action="ignore"):
            kept = train(f"norm-{rank is None}", env=normalized, **{"collector.init_random_frames": 192})
        [state] = statistics_of(kept.progress.collector.policy)["normalizers"]
        return state

    def each(rank):
        last = On(rank, 192, lambda progress: opponents.extend(progress.collector.get_env_attr("opponents")))
        opponents = []
        train("game", "ppo", SelfPlay(every=96), last, env="connect_four")
        assert [len(each) for each in opponents] == [2, 2]
        return statistics(rank)

    first, second = on_ranks(each)
    assert_equal(first, second)
    torch.testing.assert_close(first, statistics(None), rtol=1e-4, atol=1e-5)


class Duck:
    def __init__(self, policy, specs, **options):
        self.update = self.state_dict = self.load_state_dict = dict


class OwnStep(DQN):
    def gradient_step(self, minibatch, settings):
        with torch.no_grad():
            next(self.loss.parameters()).add_(minibatch["next", "reward"].mean())


@pytest.mark.slow
def test_what_cannot_be_one_run_is_refused_by_name():
    def each(rank):
        refusals = {
            "num_envs=3 is a total, and does not divide among 2 ranks. Use 2 or 4": {"collector.num_envs": 3},
            "minibatch_size=15 is a total": {"algo.minibatch_size": 15},
            "minibatch_size=24 holds 3 sequences": {"algo.minibatch_size": 24, "policy.recurrent": "gru"},
            "collector.device=cuda:0 would put every rank on one GPU": {"collector.device": "cuda:0"},
            "rank_timeout must be": {"rank_timeout": 0},
            "gradients of Duck cannot be averaged": {"algorithm": Duck},
        }
        for message, options in refusals.items():
            with pytest.raises((ValueError, TypeError), match=message):
                train("run", **options)
        assert not Path("run/metrics.csv").exists()
        with pytest.raises((ValueError, ConnectionError), match="OwnStep must take every step" if rank else "lost"):
            train("run", "dqn", algorithm=OwnStep)

    on_ranks(each)


@pytest.mark.slow
def test_a_rank_that_dies_or_hangs_ends_the_others_and_a_restart_finishes_as_if_unbroken():
    cluster = Cluster()
    first, _, *others = cluster.run(lambda rank: train("four", "ppo", On(1, 96, send(signal.SIGKILL))), world_size=4)
    assert all(each.code == 1 and "has lost the other ranks" in each.stderr for each in (first, *others))
    assert len(read_checkpoint(Path("four/checkpoints/000000000064.pt"))["other_ranks"]) == 3

    frozen, other = cluster.start(lambda rank: train("run", "ppo", On(0, 160, send(signal.SIGSTOP)), rank_timeout=3))
    try:
        assert "has not answered within rank_timeout=3 seconds" in cluster.wait(other, 1).stderr
        assert frozen.status() == psutil.STATUS_STOPPED
    finally:
        frozen.kill()
        cluster.wait(frozen, 0)

    def finish(rank):
        train("whole")
        return train("run").metrics[0]["frames"]

    assert [each.result for each in cluster.run(finish)] == [160, 160]
    assert_same_run("run", "whole")


@pytest.mark.slow
def test_torchrun_restarts_a_killed_run_and_it_finishes_as_if_unbroken(monkeypatch):
    source = """
        import os
        class Die:
            def after_update(self, progress, metrics):
                if (progress.ranks.rank, progress.frames, os.environ.get("TORCHELASTIC_RESTART_COUNT")) == (1, 96, "0"):
                    os.kill(os.getpid(), 9)
        """
    script(source, "dying.py")
    arguments = [f"{key}={value}" for key, value in SMALL.items()]
    arguments += ["total_frames=192", "resume=auto", "+callbacks.die._target_=dying.Die"]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1"]
    torchrun.append(f"--master-port={Cluster().port}")
    output = python(*torchrun, "-m", "rollspec.cli", "train", *arguments, "hydra.run.dir=run", warm=True)
    assert output.stderr.count("Writing to") == 2 and output.stdout.count("best_frames") == 1
    on_ranks(lambda rank: main(["train", *arguments, "hydra.run.dir=whole"]))
    assert_same_run("run", "whole")
