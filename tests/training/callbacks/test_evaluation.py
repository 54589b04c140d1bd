"""Which envs a run is evaluated on, and how often they are built."""

import json
import threading
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
import toy_envs
from support import make, rows, run
from toy_simulators import LONG, SHORT, TorchRLClocks, num_builds

import rollspec
from rollspec.cli import main
from rollspec.collectors import Episode, Replay
from rollspec.policies import actor_critic
from rollspec.specs import EnvRecipe, SpecMismatchError
from rollspec.training import PPO, train
from rollspec.training.callbacks.training_episodes import TrainingEpisodes

pytestmark = pytest.mark.filterwarnings("ignore:.*could not be restored")
EVEN = {"episodes": 2, "final_episodes": 6}
MEAN = (SHORT + LONG) / 2
BATCHED = [
    TorchRLClocks,
    EnvRecipe(TorchRLClocks, batched=True),
    EnvRecipe("toy_simulators:TensorClocks", batched=True),
]
QUICK = {
    "collector.num_workers": 0,
    "eval.episodes": 0,
    "eval.final_episodes": 2,
    "replays.count": 0,
    "progress": False,
}


@pytest.mark.parametrize("env", BATCHED)
@pytest.mark.filterwarnings("error:.*failed, and training goes on")
def test_a_batched_env_is_built_once_more_for_all_evaluations_and_replays_and_resumes(env):
    options = {"env": env, "evaluation": EVEN | {"key": "length"}, "replays": {"count": 1}}
    summary = run(batches=4, **options)
    assert num_builds() == 2
    assert summary["eval_return_mean"] == MEAN and Path("run/checkpoints/best.pt").exists()
    assert len(list(Path("run/replays").iterdir())) == 2
    Replay.read(next(Path("run/replays").iterdir())).verify(env)
    assert run(batches=5, resume=True, **options)["frames"] == 160
    assert run("warm", env, batches=1, init_from="run", evaluation=EVEN)["eval_return_mean"] == MEAN


def test_a_stored_run_is_evaluated_on_one_instance_too():
    run(env=BATCHED[2], batches=1, evaluation=EVEN)
    assert rollspec.load("run").evaluate(40).returns.mean() == MEAN
    main(["eval", "run", "--episodes", "4", "--replays", "replays"])
    assert num_builds() == 4


def test_vmas_given_as_a_function_is_evaluated():
    pytest.importorskip("vmas")
    from torchrl.envs import VmasEnv

    summary = run(env=partial(VmasEnv, "balance", num_envs=4, max_steps=3), batches=1, replays={"count": 1})
    assert summary["eval_length_mean"] == 3 and "eval_return_agents_mean" in summary
    Replay.read(next(Path("run/replays").iterdir())).verify(partial(VmasEnv, "balance", num_envs=4, max_steps=3))


@pytest.mark.parametrize("env", BATCHED[::2])
def test_judging_by_training_episodes_builds_nothing_and_the_summary_says_so(env):
    summary = run(env=env, evaluation=EVEN | {"env": "training"}, replays=None)
    assert num_builds() == 1
    assert (summary["eval_env"], summary["eval_episodes"], summary["eval_return_mean"]) == ("training", 8, MEAN)
    assert [float(row["eval_return_mean"]) for row in rows("run/metrics.csv") if row["eval_return_mean"]] == [MEAN] * 3
    assert Path("run/checkpoints/best.pt").exists()


def test_training_episodes_are_resumed_and_judged_by_a_key():
    options = {"evaluation": {"env": "training", "key": "score", "episodes": 4, "final_episodes": 12}}
    whole = run("whole", algorithm=partial(PPO, lr=0.0, epochs=1), **options)
    run(batches=5, algorithm=partial(PPO, lr=0.0, epochs=1), **options)
    resumed = run(resume=True, algorithm=partial(PPO, lr=0.0, epochs=1), **options)
    assert resumed["eval_score_mean"] == 6
    assert (resumed["eval_episodes"], resumed["eval_return_mean"]) == (12, whole["eval_return_mean"])
    with pytest.raises(ValueError, match="no number under 'scor'"):
        run("other", evaluation={"env": "training", "key": "scor"})


def test_training_episodes_count_equally_for_each_env():
    episodes = TrainingEpisodes(num_envs=2, max_episodes=4, key=None, groups=[])
    episodes.add([Episode(1.0, 1, 0, 0, {}, None)] * 9)
    assert episodes.num_envs_without_any() == 1
    episodes.add([Episode(9.0, 9, 1, 1, {}, None)])
    assert episodes.latest(4).returns.tolist() == [1, 9]


def test_a_summary_says_when_training_episodes_are_too_few():
    with pytest.warns(UserWarning, match="2 envs have finished no episode"):
        run(env=TorchRLClocks, batches=1, evaluation={"env": "training"})
    with pytest.warns(UserWarning, match="no training episode has ended"):
        summary = run("other", partial(toy_envs.Counter, 99), batches=1, evaluation={"env": "training"})
    assert "eval_return_mean" not in summary


@pytest.mark.parametrize("other", [toy_envs.Chatty, EnvRecipe("toy_envs:Counter", kwargs={"length": 4})])
def test_python_names_another_env_to_evaluate_on(other):
    overrides = QUICK | {"eval.env": other, "algo.epochs": 1}
    summary = rollspec.train(toy_envs.Counter, "ppo", "run", total_frames=256, overrides=overrides)
    assert (summary["return_mean"], summary["eval_return_mean"]) == (5, 4) and "eval_env" in summary
    assert rollspec.load("run").evaluate(2).returns.tolist() == [4, 4]


def test_the_command_names_another_env_and_its_replays_are_of_that():
    overrides = [f"{key}={value}" for key, value in (QUICK | {"replays.count": 1, "total_frames": 256}).items()]
    other = "eval.env={id:toy_simulators.TensorClocks,batched:true,kwargs:{pay:2}}"
    main(["train", "env.id=toy_simulators.TensorClocks", "env.batched=true", other, "hydra.run.dir=run", *overrides])
    assert json.loads(Path("run/summary.json").read_text())["eval_return_mean"] == 2 * MEAN
    assert num_builds() == 2
    assert sum(Replay.read(next(Path("run/replays").iterdir())).rewards) == 2 * SHORT


@pytest.mark.parametrize(
    ("env", "other", "error"),
    [
        ("toy_envs:Walk", "CartPole-v1", SpecMismatchError),
        ("toy_envs:Walk", "Missing-v0", ValueError),
        (TorchRLClocks, partial(TorchRLClocks, choices=3), SpecMismatchError),
    ],
)
def test_another_env_that_does_not_suit_the_policy_is_refused_before_the_first_batch(env, other, error):
    with pytest.raises(error, match="cannot be evaluated on"):
        run(env=env, evaluation={"env": other})
    assert not Path("run/run.json").exists()


def test_an_env_that_only_training_can_build_is_refused_before_the_first_batch():
    lock = threading.Lock()

    def build():
        with lock:
            return gym.make("CartPole-v1")

    with make(build, policy_factory=actor_critic, num_workers=0, total_frames=36) as collector:
        with pytest.raises(ValueError, match=r"eval\.env=training"):
            train(collector, PPO, "run")
        assert collector.stats()["frames"] == 0
