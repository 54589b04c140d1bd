"""`rollspec.train`: the command, from Python."""

import dataclasses
import json
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import hydra
import pytest
import torch
import toy_envs
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf
from support import At
from torchrl.objectives import DQNLoss

import rollspec
from rollspec.cli import main
from rollspec.policies import actor_critic
from rollspec.specs import EnvRecipe
from rollspec.training import DQN, PPO, Callback, OffPolicyAlgorithm, PrioritizedBuffer, ReplayBuffer

SHORT = {
    "collector.num_workers": 0,
    "collector.frames_per_batch": 32,
    "checkpoint.every": 64,
    "eval.episodes": 0,
    "eval.final_episodes": 0,
    "replays.count": 0,
    "progress": False,
}
FEW_EPOCHS = partial(PPO, epochs=1, compile=False)


def train(env="toy_envs:Walk", algo=FEW_EPOCHS, folder="run", total_frames=64, overrides=None, **options):
    return rollspec.train(env, algo, folder, total_frames=total_frames, overrides=SHORT | (overrides or {}), **options)


def config_of(folder="run"):
    return json.loads(Path(folder, "run.json").read_text())["config"]


def assert_same_weights(*folders):
    weights = [rollspec.load(folder, "latest").policy.state_dict() for folder in folders]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def crash():
    raise ZeroDivisionError


@pytest.mark.parametrize("algo", ["dqn", DQN])
def test_the_same_settings_give_the_commands_weights_and_config(algo):
    settings = {"algo.learning_starts": 0, "algo.lr": 3e-4, "algo.compile": False}
    arguments = [f"{key}={value}" for key, value in (SHORT | settings).items()]
    main(["train", "env.id=Acrobot-v1", "algo=dqn", "seed=3", "total_frames=64", "hydra.run.dir=command", *arguments])
    summary = train("Acrobot-v1", algo, seed=3, overrides=settings)
    assert_same_weights("command", "run")
    assert config_of("command") == config_of("run") and summary == rollspec.load("run").summary


@pytest.mark.parametrize("options", [{"algo": "ppo_acrobot"}, {"algo": None, "experiment": "ppo_acrobot"}])
def test_an_experiment_brings_its_env(options):
    train(None, **options, overrides={"algo.epochs": 1, "algo.compile": False, "collector.num_envs": 2})
    assert config_of()["env"]["id"] == "Acrobot-v1"


@pytest.mark.parametrize(
    ("env", "stored_id"),
    [
        (toy_envs.Walk, "toy_envs.Walk"),
        ("pendulum", "Pendulum-v1"),
        (EnvRecipe("Pendulum-v1", kwargs={"g": 5.0}), "Pendulum-v1"),
        ([toy_envs.Walk, "toy_envs:Walk"] * 4, "toy_envs.Walk"),
        (lambda: toy_envs.Walk(), None),
    ],
)
def test_whatever_names_an_env_will_do(env, stored_id):
    train(env)
    recipes = json.loads(Path("run/run.json").read_text())["envs"]
    assert (recipes and recipes[0]["id"]) == stored_id


@pytest.mark.parametrize("again", [{"resume": "auto"}, {"resume": True}, {"resume": True, "env": None, "algo": None}])
def test_a_resumed_run_ends_as_an_unbroken_one(again):
    train(folder="whole", total_frames=128, resume="auto")
    with pytest.raises(ZeroDivisionError):
        train(total_frames=128, callbacks=[At(96, crash)])
    train(total_frames=128, **again)
    assert_same_weights("whole", "run")


@dataclasses.dataclass
class Width:
    units: int


def narrow(specs, width):
    return actor_critic(specs, hidden_sizes=[width.units])


class OneEpoch(PPO):
    def __init__(self, policy, specs, lr):
        super().__init__(policy, specs, lr=lr, epochs=1, compile=False)


def test_python_objects_arrive_as_they_are_and_a_subclass_gets_the_presets_options_that_it_takes():
    seen = []
    watcher = type("Watcher", (), {"before_training": lambda self, progress: seen.append(progress)})()
    factory = partial(narrow, width=Width(5))
    with pytest.warns(UserWarning, match="import"):
        train(algo=OneEpoch, overrides={"policy": factory}, callbacks=[watcher])
    assert type(seen[0].algorithm) is OneEpoch and config_of()["algo"]["lr"] == 1e-3
    assert seen[0].collector.policy_factory.keywords["width"] is factory.keywords["width"]
    with pytest.raises(ValueError, match=r"policy\.width was a Python object"):
        rollspec.load("run")
    with pytest.raises(SystemExit):
        main(["train", "resume=run"])
    assert rollspec.load("run", factory=factory).policy


def test_the_command_resumes_a_run_whose_objects_it_can_import():
    train(overrides={"env.wrappers": [toy_envs.gym.wrappers.RecordEpisodeStatistics]})
    main(["train", "resume=run", "total_frames=96"])
    assert rollspec.load("run").summary["frames"] == 96


def test_it_runs_inside_the_users_hydra_app_and_leaves_that_as_it_was(monkeypatch):
    Path("conf").mkdir()
    Path("conf/app.yaml").write_text("rollspec: {algo: {lr: '${rate}'}}\nrate: 0.25\nhere: ${hydra:job.name}")
    monkeypatch.setattr("sys.argv", ["app", "hydra.run.dir=outer", "hydra.job.name=mine"])
    seen = []

    @hydra.main(str(Path("conf").absolute()), "app", version_base="1.2")
    def app(config):
        during = At(32, lambda: seen.append(HydraConfig.get().job.name))
        train(algo="ppo", overrides={**config.rollspec, "algo.epochs": 1}, callbacks=[during])
        seen.extend([config.here, hydra.compose("app").rate, str(hydra.version.getbase())])

    app()
    assert seen == ["mine", "mine", 0.25, "1.2"] and config_of()["algo"]["lr"] == 0.25
    assert OmegaConf.load("run/.hydra/config.yaml").algo.lr == 0.25


def test_with_no_folder_it_makes_one_under_runs():
    train(folder=None)
    assert rollspec.load(*Path("runs").iterdir()).summary["frames"] == 64


def test_a_folders_name_stays_text():
    train(folder="my runs/${a}=b,c")
    assert Path("my runs/${a}=b,c/summary.json").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algo": "pop"}, "there is no algo 'pop'. Choose one of dqn, ppo"),
        ({"overrides": {"algo.lrr": 1}}, "takes no algo.lrr. Did you mean lr"),
        ({"overrides": {"lr": 1}}, "Did you mean algo.lr"),
        ({"overrides": {"total_frames": 1}}, "total_frames is given twice"),
        ({"overrides": {"hydra.run.dir": "x"}}, "plain config keys"),
        ({"env": lambda: toy_envs.Walk(), "overrides": {"env.kwargs.x": 1}}, "env is a Python object"),
        ({"env": toy_envs.Walk()}, "not as a Walk"),
        ({"resume": True}, "is not a run folder"),
        ({"resume": "runs/x"}, "Name the run with folder="),
        ({"resume": "auto", "folder": None}, "resume needs a folder"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        train(**options)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "overrides",
    [{"buffer": "prioritized", "algo.buffer.alpha": 0.5}, {"buffer": partial(PrioritizedBuffer, alpha=0.5)}],
)
def test_a_buffer_is_chosen_by_name_or_by_class(overrides):
    train("CartPole-v1", "dqn", overrides={"policy.hidden_sizes": [], **overrides})
    assert torch.load(f"run/checkpoints/{64:012}.pt")["algorithm"]["replay"]["priorities"]["alpha"] == 0.5


def test_a_tuple_that_is_meant_for_the_env_stays_one():
    seen = []
    watcher = type("Watcher", (), {"before_training": lambda self, progress: seen.append(progress.collector)})()
    train(overrides={"collector.reset_options": {"start": (1, 2)}, "eval.env_attrs.drift": (0, 1)}, callbacks=[watcher])
    assert seen[0].reset_options == {"start": (1, 2)}
    evaluation = json.loads(Path("run/run.json").read_text())["evaluation"]
    assert evaluation["env_attrs"] == {"drift": {"rollspec.tuple": [0, 1]}}


class Cautious(PPO):
    def __init__(self, policy, specs, lr=5e-5, **options):
        super().__init__(policy, specs, lr=lr, **options)


@pytest.mark.parametrize(("overrides", "lr"), [({}, 5e-5), ({"algo.lr": 0.1}, 0.1)])
def test_a_subclasss_own_default_goes_before_the_presets(overrides, lr):
    seen = []
    watcher = type("Watcher", (), {"before_training": lambda self, progress: seen.append(progress.algorithm)})()
    train(algo=partial(Cautious, epochs=1, compile=False), overrides=overrides, callbacks=[watcher])
    assert seen[0].settings["lr"] == lr and config_of()["algo"]["gamma"] == 0.98


@pytest.mark.filterwarnings("ignore:another process cannot import")
def test_a_folder_is_not_resumed_on_another_class_of_the_same_script(monkeypatch):
    room, maze = (type(name, (toy_envs.Walk,), {"__module__": "__main__"}) for name in ("Room", "Maze"))
    for env in (room, maze):
        monkeypatch.setattr(f"__main__.{env.__name__}", env, raising=False)
    train(room, resume="auto")
    with pytest.raises(ValueError, match=r"whose env is __main__\.Room, not __main__\.Maze"):
        train(maze, resume="auto")


def test_a_setting_that_changes_once_the_run_has_finished_is_named(recwarn):
    train(resume="auto")
    train(resume="auto")
    assert not [warning for warning in recwarn if "finished" in str(warning.message)]
    with pytest.warns(UserWarning, match=r"nothing is trained with the new algo\.lr\. Choose another folder"):
        train(resume="auto", overrides={"algo.lr": 0.5})


def test_an_algorithm_that_reads_a_part_which_the_policy_lacks_is_told_which_policies_have_it():
    def ddpg(policy, specs):
        return policy.qvalues

    with pytest.raises(AttributeError, match=r"ddpg needs a policy with `\.qvalues`.*deterministic_actor_critic"):
        rollspec.train("Pendulum-v1", ddpg, "run", overrides={"collector.num_workers": 0})


def test_a_callback_outside_a_list_is_refused_before_anything_is_written():
    with pytest.raises(TypeError, match=r"was given one Callback. Write callbacks=\["):
        rollspec.train("CartPole-v1", "ppo", "run", callbacks=Callback())
    assert not Path("run").exists()


class OwnQLearning(OffPolicyAlgorithm):
    def __init__(self, policy, specs, **options):
        super().__init__(DQNLoss(policy.qvalue, action_space="categorical"), specs, {"lr": 0, "gamma": 0.99}, **options)

    def gradient_step(self, minibatch, settings):
        self.optimize(minibatch)


class DQNWithItsOwnDefault(DQN):
    def __init__(self, policy, specs, buffer=ReplayBuffer, **options):
        super().__init__(policy, specs, buffer=buffer, **options)


@pytest.mark.parametrize("algo", [OwnQLearning, DQNWithItsOwnDefault])
def test_a_buffer_that_is_chosen_by_name_reaches_the_users_own_algorithm(algo):
    buffers = []
    spy = SimpleNamespace(before_training=lambda progress: buffers.append(progress.algorithm.replay_buffer))
    train(algo=algo, overrides={"policy": "q_network", "buffer": "prioritized"}, callbacks=[spy])
    assert [type(buffer) for buffer in buffers] == [PrioritizedBuffer]


@pytest.mark.parametrize(
    ("algo", "message"),
    [(partial(OwnQLearning, buffer=ReplayBuffer), "buffer is given twice"), (PPO, "takes no algo.buffer")],
)
def test_a_buffer_that_cannot_be_used_is_refused(algo, message):
    with pytest.raises(ValueError, match=message):
        train(algo=algo, overrides={"buffer": "prioritized"})
