import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from hydra import compose, initialize_config_module
from support import ROOT, rollspec, rows, script, start, wait_until

from rollspec.cli import main
from rollspec.training import load_policy

SHORT = [
    "total_frames=512",
    "algo.epochs=2",
    "eval.episodes=0",
    "eval.final_episodes=2",
    "eval.max_steps=50",
    "checkpoint.every=512",
    "replays.count=1",
]
ONE_PROCESS = [*SHORT, "collector.num_workers=0", "replays.count=0"]  # each further process imports torch
pytestmark = pytest.mark.filterwarnings("ignore:.*cut off at max_steps")


def train(*arguments):
    main(["train", *arguments])


@pytest.mark.parametrize("id", ["Acrobot-v1", "Pendulum-v1", "Blackjack-v1"])
def test_any_env_id_just_works(id, capfd):
    train(f"env.id={id}", *SHORT, "total_frames=5.12e2")
    (folder,) = Path("runs").iterdir()
    assert json.loads((folder / "summary.json").read_text())["frames"] == 512
    assert len(rows(folder / "metrics.csv")) == 2 and load_policy(folder)
    assert "frames/s" in capfd.readouterr().err


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "conf" / "experiment").glob("*.yaml")))
def test_every_preset_composes_and_fits_its_targets(name):
    from omegaconf import OmegaConf

    from rollspec.cli.env_argument import recipe_from_config
    from rollspec.cli.jobs.targets import partial_from_config

    with initialize_config_module("rollspec.conf", version_base="1.3"):
        config = OmegaConf.to_container(compose("train", [f"experiment={name}"]), resolve=True)
    assert partial_from_config(config["algo"], "algo").func.__name__ == name.split("_")[0].upper()
    assert partial_from_config(config["policy"], "policy") and recipe_from_config(config["env"])
    assert config["collector"]["frames_per_batch"] % config["collector"]["num_envs"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        ["algo=dqn", "algo.learning_starts=0", "algo.updates_per_frame=0.01"],
        ["algo=sac", "env=pendulum", "algo.updates_per_frame=0.01"],
        ["experiment=ppo_pong", "collector.frames_per_batch=32", "total_frames=32"],
        ["experiment=ppo_cartpole_memory", "algo.epochs=1"],
        ["logger=tensorboard", "algo.epochs=1"],
    ],
)
def test_groups_bring_what_they_need(arguments):
    train(*SHORT[:1], *SHORT[2:], *arguments, "hydra.run.dir=run")
    assert any(key.startswith("loss") for key in rows("run/metrics.csv")[0])


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("algo.lrr=1", "Could not override 'algo.lrr'"),
        ("+algo.lrr=1", "Did you mean lr?"),
        ("env.id=CartPol-v1", "Did you mean: `CartPole`"),
        ("experiment=ppo_cartpol", "ppo_cartpole"),
        ("collector.num_envs=7", "not divisible"),
        ("+eval.episode=1", "no option 'episode'"),
        ("algo.gamma=high", "gamma must be a number"),
        ("policy._target_=nowhere.f", "nowhere"),
        ("+total_frame=5", "Did you mean total_frames"),
        ("algo.mixed_precision=no", "true or false"),
        ("resume=missing", "not a run folder"),
    ],
)
def test_a_mistake_gets_a_short_message(argument, message, capfd):
    with pytest.raises(SystemExit) as caught:
        train(argument)
    said = capfd.readouterr().err + str(caught.value.code)
    assert caught.value.code and message in said and "Traceback" not in said


@pytest.mark.slow
def test_the_users_own_env_factory_loss_and_callback_plug_in():
    Path("conf/experiment").mkdir(parents=True)
    source = """
    from torchrl.objectives import ClipPPOLoss
    from rollspec.policies import actor_critic
    def factory(specs, width): return actor_critic(specs, hidden_sizes=[width])
    class Loss(ClipPPOLoss):
        def forward(self, data): return super().forward(data).set("mine", data["next", "reward"].mean())
    class Callback:
        def __init__(self): self.log = open("never-closed", "w")
        def after_update(self, progress, metrics): metrics["called"] = self.log.write("x")
    """
    script(source, "conf/policies.py")
    script("import toy_envs\ndef make_env(length): return toy_envs.Counter(length)", "conf/envs.py")
    Path("conf/policy").mkdir()
    script("{_target_: policies.factory, width: 5}", "conf/policy/mine.yaml")
    config = """\
    # @package _global_
    defaults: [{override /policy: mine}]
    env: {_target_: envs.make_env, length: 4}
    algo: {normalize_rewards: false, loss: {_target_: policies.Loss, _partial_: true}}
    callbacks: {mine: {_target_: policies.Callback}}
    """
    script(config, "conf/experiment/mine.yaml")
    rollspec("train", "--config-dir=conf", "experiment=mine", *SHORT, "hydra.run.dir=run")
    assert [rows("run/metrics.csv")[-1][key] for key in ("length_mean", "mine", "called")] == [
        "4.0",
        "1.0",
        "1",
    ]
    assert Path("never-closed").read_text() == "xx"
    assert json.loads(rollspec("eval", "run", "--json", "--episodes", "2", warm=True).stdout)["returns"] == [4, 4]


@pytest.mark.slow
def test_a_run_killed_or_told_to_stop_ends_as_one_that_never_was():
    arguments = [
        "train",
        "total_frames=10240",
        "algo.epochs=3",
        "checkpoint.every=1024",
        "eval.episodes=0",
        "eval.final_episodes=0",
        "replays.count=0",
    ]
    main([*arguments, "hydra.run.dir=whole"])

    def interrupted(arguments, frames, stop):
        process = start("-m", "rollspec.cli", *arguments, warm=True)
        wait_until(lambda: Path("parts/metrics.csv").exists() and len(rows("parts/metrics.csv")) * 256 >= frames)
        stop(process)
        process.communicate()
        return process.returncode

    def terminate_all(process):  # as a scheduler does
        for member in [process, *process.children(recursive=True)]:
            member.send_signal(signal.SIGTERM)

    assert interrupted([*arguments, "hydra.run.dir=parts"], 1536, lambda process: process.kill()) == -signal.SIGKILL
    assert interrupted(["train", "resume=parts"], 4352, terminate_all) == 128 + signal.SIGTERM
    assert f"{int(rows('parts/metrics.csv')[-1]['frames']):012d}.pt" in os.listdir("parts/checkpoints")
    train("resume=parts")
    torch.testing.assert_close(*(load_policy(f).state_dict() for f in ("whole", "parts")), rtol=0, atol=0)
    assert [int(row["frames"]) for row in rows("parts/metrics.csv")] == list(range(256, 10241, 256))


@pytest.mark.slow
def test_resuming_takes_overrides_and_keeps_them():
    train(*SHORT, "algo.schedules.lr=constant", "hydra.run.dir=run")
    train("resume=run", "total_frames=768", "algo.lr=0.01", "logger=tensorboard")
    train("resume=run", "total_frames=1024")
    assert [row["lr"] for row in rows("run/metrics.csv")] == ["0.001", "0.001", "0.01", "0.01"]
    assert Path("run/tensorboard").exists() and not Path("runs").exists()
    with pytest.raises(SystemExit, match="keeps its algo"):
        train("resume=run", "algo=dqn")


@pytest.mark.slow
def test_a_sweep_of_seeds_and_its_report():
    import matplotlib.image

    train("-m", "seed=0,1", "algo.lr=1e-3,1e-2", *SHORT, "hydra.sweep.dir=sweep")
    assert [json.loads(Path(f"sweep/{job}/summary.json").read_text())["seed"] for job in range(4)] == [
        0,
        0,
        1,
        1,
    ]
    main(["report", "sweep", "--metric", "return_mean", "--metric", "entropy", "-o", "curves.png"])
    picture = matplotlib.image.imread("curves.png")[..., :3]
    for colour in ("C0", "C1"):  # a line for each lr, and none for each seed
        assert (abs(picture - matplotlib.colors.to_rgb(colour)).max(-1) < 0.02).sum() > 100
    assert not (abs(picture - matplotlib.colors.to_rgb("C2")).max(-1) < 0.02).any()
    with pytest.raises(SystemExit, match="has no column 'retrun'"):
        main(["report", "sweep/0", "--metric", "retrun"])
    with pytest.raises(SystemExit, match=r"Use \.png"):
        main(["report", "sweep/0", "-o", "curves.pgn"])


@pytest.mark.slow
def test_optuna_gets_the_chosen_trackers_value():
    sweep = [
        "hydra/sweeper=optuna",
        "hydra.sweeper.n_trials=3",
        "hydra.sweeper.n_jobs=1",
        "hydra.sweeper.direction=maximize",
    ]
    train(
        "-m",
        *sweep,
        "algo.lr=interval(1e-4,1e-2)",
        "objective=return_mean",
        *ONE_PROCESS,
        "hydra.sweep.dir=sweep",
    )
    best = max(json.loads(path.read_text())["return_mean"] for path in Path("sweep").glob("*/summary.json"))
    assert f"best_value: {best}" in Path("sweep/optimization_results.yaml").read_text()


def test_eval_reports_a_table_or_json(capsys):
    train("env.id=toy_envs:Walk", *SHORT, "hydra.run.dir=run")
    capsys.readouterr()
    main(
        [
            "eval",
            "run",
            "--episodes",
            "7",
            "--key",
            "score",
            "--key",
            "return",
            "--thresholds",
            "5",
            "6",
            "--json",
        ]
    )
    result = json.loads(capsys.readouterr().out)
    assert len(set(result["seeds"])) == 7 and result["statistics"]["return"]["mean"] == pytest.approx(
        sum(result["returns"]) / 7
    )
    assert [result["statistics"]["score"][key] for key in ("p50", "share_above_5", "share_above_6")] == [
        6,
        1,
        0,
    ]
    main(["eval", "run", "--episodes", "2", "--sample", "--checkpoint", "512"])
    assert "standard_error" in capsys.readouterr().out


@pytest.mark.slow
def test_a_copied_run_logs_into_the_copy_and_a_refused_command_changes_nothing(capsys):
    train(*SHORT, "logger=tensorboard", "hydra.run.dir=one")
    before = {path: path.read_bytes() for path in Path("one").rglob("*") if path.is_file()}
    shutil.copytree("one", "two")
    train("resume=two", "total_frames=768")
    with pytest.raises(SystemExit):
        train("seed=7", "hydra.run.dir=one")
    assert before == {path: path.read_bytes() for path in Path("one").rglob("*") if path.is_file()}
    assert len(list(Path("two").rglob("events.*"))) > len(list(Path("one").rglob("events.*")))
    capsys.readouterr()
    main(["eval", "two", "--episodes", "2", "--key", "length", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert result["statistics"]["length"]["max"] == max(result["lengths"])


@pytest.mark.slow
def test_a_run_that_is_resumed_from_another_folder_keeps_its_mlflow_store(monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    rollspec("train", *ONE_PROCESS, "logger=mlflow", "hydra.run.dir=run", warm=True)
    monkeypatch.chdir("run")
    rollspec("train", "resume=.", "total_frames=768", warm=True)
    assert Path("../mlflow.db").exists() and not Path("mlflow.db").exists()


def test_resume_in_a_config_file_says_where_it_belongs(capsys):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/again.yaml").write_text("# @package _global_\nresume: run\n")
    with pytest.raises(SystemExit):
        train("-cd", "mine", "experiment=again")
    assert "on the command line" in capsys.readouterr().err
