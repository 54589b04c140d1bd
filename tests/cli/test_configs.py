"""Configs as people really write them, sweeps, and what a job leaves behind."""

import json
import logging
import os
import shutil
import sys
import warnings
from pathlib import Path

import pytest
import torch
from support import SAMPLES, rows, script

from rollspec.cli import main
from rollspec.training import load_policy

SHORT = ["total_frames=256", "algo.epochs=1", "eval.episodes=0", "eval.final_episodes=0", "replays.count=0"]
SHORT += ["collector.num_workers=0", "progress=false"]


def train(*arguments, flags=()):
    main(["train", *flags, *SHORT, *arguments])


def refused(*arguments, flags=(), capfd):
    with pytest.raises(SystemExit) as caught:
        train(*arguments, flags=flags)
    said = capfd.readouterr().err + str(caught.value.code)
    assert caught.value.code and "Traceback" not in said
    return said


def experiment(data, name="mine"):
    Path("mine/experiment").mkdir(parents=True, exist_ok=True)
    Path(f"mine/experiment/{name}.yaml").write_bytes(data)


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


BODY = "env: {id: Acrobot-v1}\n"


@pytest.mark.parametrize(
    "data",
    [
        f"# My experiment\n# @package _global_\n{BODY}".encode(),
        BODY.encode(),
        f"# @package _global_\r\n{BODY}".encode("utf-8-sig"),
        f"---\n#@package _global_  # everything\n{BODY}".encode("utf-16"),
    ],
)
def test_an_experiment_is_used_however_it_was_saved(data, capsys):
    experiment(data)
    train("experiment=mine", flags=["-cd", "mine", "--cfg", "job"])
    said = capsys.readouterr().out
    assert "Acrobot-v1" in said and "CartPole" not in said


@pytest.mark.parametrize(
    ("data", "name", "message"),
    [
        (b"algo:\n\tlr: 1\n", "mine", "mine.yaml, line 2: found character"),
        (b"seed: 1\nseed: 2\n", "mine", "line 2: found duplicate key seed"),
        (b"lr: 0.1\n", "mine", "Did you mean algo.lr"),
        (BODY.encode(), "ppo_cartpole", "Rename it"),
    ],
)
def test_no_setting_is_dropped_in_silence(data, name, message, capfd):
    experiment(data, name)
    assert message in refused(f"experiment={name}", flags=["-cd", "mine"], capfd=capfd)


def test_a_key_of_the_users_own_is_quiet_only_if_it_is_read():
    with pytest.warns(UserWarning, match="nothing reads") as caught:
        train("+rate=0.1", "+note=x", "algo.lr=${rate}")
    assert ["'note'" in str(w.message) for w in caught if "nothing reads" in str(w.message)] == [True]


@pytest.mark.slow
def test_a_sweep_works_without_evaluations_and_a_wrong_objective_fails_before_training(capfd):
    optuna = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=1", "hydra.sweeper.n_jobs=1", "algo.lr=interval(0,0.1)"]
    train(*optuna, "hydra.sweep.dir=one", flags=["-m"])
    summary = json.loads(Path("one/0/summary.json").read_text())
    assert f"best_value: {summary['return_mean']}" in Path("one/optimization_results.yaml").read_text()
    train(*optuna, "objective=[return_mean,seconds]", "hydra.sweeper.direction=[maximize,minimize]", flags=["-m"])
    assert "return_mean" in refused("objective=retrun", "hydra.sweep.dir=two", flags=["-m"], capfd=capfd)
    assert not list(Path("two").rglob("*.csv"))
    assert "sqlalchemy<2" in refused(*optuna, "hydra.sweeper.storage=sqlite:///study.db", flags=["-m"], capfd=capfd)


@pytest.mark.parametrize("evaluation", [[], ["eval.final_episodes=1"], ["eval.final_episodes=2", "eval.key=score"]])
def test_a_wrong_objective_is_told_exactly_what_the_summary_will_have(evaluation):
    with pytest.warns(UserWarning, match="will not be in the summary") as caught:
        train("env.id=toy_envs:Walk", "objective=retrun", "trackers.length_mean=null", *evaluation, "hydra.run.dir=run")
    (message,) = [str(warning.message) for warning in caught if "will not be in" in str(warning.message)]
    foretold = message.partition("which has ")[2].split(", ")
    summary = json.loads(Path("run/summary.json").read_text())
    assert set(foretold) == summary.keys() - {"format", "version"}


@pytest.mark.slow
def test_a_second_sweep_touches_nothing_unless_it_is_to_resume(capfd):
    train("seed=0,1", "hydra.sweep.dir=sweep", flags=["-m"])
    before = files("sweep")
    assert b"seed=1" in before[Path("sweep/1/.hydra/overrides.yaml")]
    assert "resume=auto" in refused("seed=2,3", "hydra.sweep.dir=sweep", flags=["-m"], capfd=capfd)
    assert "whose seed is 0" in refused("seed=2", "hydra.run.dir=sweep/0", "resume=auto", capfd=capfd)
    assert files("sweep") == before
    train("seed=0,1,2", "hydra.sweep.dir=sweep", "resume=auto", "total_frames=512", flags=["-m"])
    assert [len(rows(f"sweep/{job}/metrics.csv")) for job in range(3)] == [2, 2, 2]
    assert Path("sweep/0/metrics.csv").read_bytes().startswith(before[Path("sweep/0/metrics.csv")])


def test_a_command_leaves_the_process_as_it_was():
    def state():
        root = logging.getLogger()
        return [
            *map(list, (sys.argv, sys.path, root.handlers)),
            dict(os.environ),
            warnings.formatwarning,
            torch.get_num_threads(),
        ]

    experiment(b"threads: 2")
    before = state()
    train("experiment=mine", flags=["-m", "-cd", "mine"])
    assert state() == before


@pytest.mark.slow
def test_no_secret_is_stored_and_a_resume_takes_it_from_the_environment_again(monkeypatch, capfd):
    source = """
    import gymnasium, toy_envs
    def make(key): return toy_envs.Counter() if key == "Bearer s3cr3t-one" else None
    class Hook:
        def __init__(self, url, typed): assert url == "s3cr3t-two" and typed == "db://me:s3cr3t-3@host/$x"
    """
    script(source, "secretive.py")
    monkeypatch.setenv("SIM_TOKEN", "s3cr3t-one"), monkeypatch.setenv("HOOK", "s3cr3t-two")
    hook = "+callbacks.a={_target_:secretive.Hook,url:'${oc.env:HOOK}',typed:'db://me:s3cr3t-3@host/$x'}"
    env = ["env.id=secretive:make", "+env.kwargs.key='Bearer ${oc.env:SIM_TOKEN}'"]
    train(hook, *env, "replays.count=1", "logger=tensorboard", "hydra.run.dir=run")
    assert not [path for path, data in (files("run") | files("cache")).items() if b"s3cr3t" in data]
    with pytest.raises(SystemExit):
        main(["train", "resume=run"])
    assert "ROLLSPEC_PASSWORD" in capfd.readouterr().err
    monkeypatch.setenv("ROLLSPEC_PASSWORD", "s3cr3t-3")
    main(["train", "resume=run", "total_frames=512"])
    assert len(rows("run/metrics.csv")) == 2


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_run_keeps_the_meaning_of_its_lists(version):
    shutil.copytree(SAMPLES / f"lists-v{version}", "run")
    main(["train", "resume=run", "total_frames=32"])
    main(["train", "resume=run", "total_frames=48"])
    assert {row["return"] for row in rows("run/episodes.csv")} == {f"{version}.0"} and load_policy("run")
