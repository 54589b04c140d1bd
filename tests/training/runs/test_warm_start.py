"""Runs that start from another run's policy, or from one that was built already."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
import torch
import toy_envs
from support import SAMPLES, make, run

from rollspec.cli import main
from rollspec.policies import actor_critic, soft_actor_critic
from rollspec.specs import EnvRecipe, SpecMismatchError
from rollspec.training import PPO, SAC, load_policy, train

QUICK = {"evaluation": {"episodes": 0, "final_episodes": 0}, "replays": {"count": 0}, "progress": False}
SHORT = ["total_frames=256", "collector.num_workers=0", "eval.episodes=0", "eval.final_episodes=0", "replays.count=0"]
SHORT += ["algo.epochs=1"]
small = partial(actor_critic, hidden_sizes=[8], normalize_observations=True)


def same(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def train_with(policy, folder, env="toy_envs:Walk", frames=36, **options):
    with make(env, policy, num_workers=0, total_frames=frames) as collector:
        train(collector, partial(PPO, epochs=1), folder, **QUICK, **options)
        return collector.policy


def test_the_command_starts_from_a_runs_policy_and_the_new_run_outlives_it(capsys):
    run("old", factory=small, batches=2)
    old = load_policy("old")
    main(["train", "init_from=old", "env.id=toy_envs:Pids", "algo.lr=1e-2", "hydra.run.dir=new", *SHORT])
    shutil.rmtree("old")
    same(load_policy("new", 0), old)
    main(["train", "resume=new", "total_frames=512"])
    assert load_policy("new").network.body.encoders[0].normalizer.count == 64 + 512
    capsys.readouterr()
    main(["eval", "new", "--episodes", "2", "--json"])
    assert json.loads(capsys.readouterr().out)["frames"] == 512


def test_a_checkpoint_of_the_first_release_is_a_start():
    checkpoint = next((SAMPLES / "run-v1" / "checkpoints").iterdir())
    env = EnvRecipe.from_dict(json.loads((SAMPLES / "run-v1" / "run.json").read_text())["envs"][0])
    train_with(None, "new", env, init_from=checkpoint)
    same(load_policy("new", 0), load_policy(checkpoint))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("env.id=CartPole-v1", r"old does not fit CartPole-v1.*\(2,\).*\(4,\)"),
        ("policy.hidden_sizes=[4]", "options come from old"),
        ("init_from=absent", "not a run folder"),
    ],
)
def test_a_run_that_does_not_fit_gets_one_message_and_no_run(override, message, capsys):
    run("old", factory=small, batches=1)
    with pytest.raises(SystemExit):
        main(["train", "init_from=old", "env.id=toy_envs:Walk", override, "hydra.run.dir=new", *SHORT])
    error = capsys.readouterr().err
    assert re.search(message, error) and "Traceback" not in error
    assert not Path("new/run.json").exists()


def test_in_python_other_options_or_another_scale_are_refused_and_other_bounds_named():
    run("old", "Pendulum-v1", partial(actor_critic, activation="relu"), batches=1, **QUICK)
    with pytest.raises(ValueError, match="options come from old"):
        run("new", "Pendulum-v1", actor_critic, init_from="old")
    with pytest.warns(UserWarning, match="bounds differ"):
        train_with(None, "new", lambda: gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), -9, 9), init_from="old")
    run("bytes", partial(toy_envs.Pictures, 4), batches=1, **QUICK)
    with pytest.raises(SpecMismatchError, match="another scale"):
        train_with(
            None, "floats", lambda: gym.wrappers.DtypeObservation(toy_envs.Pictures(4), "float32"), init_from="bytes"
        )


def normalized():
    from torchrl import envs

    return envs.TransformedEnv(envs.GymEnv("Pendulum-v1"), envs.VecNormV2(["observation"]))


def test_the_statistics_of_a_transform_go_on_from_the_other_runs():
    def count(folder):
        (statistics,) = load_policy(folder).env_statistics["normalizers"]
        return next(value for name, value in statistics.items() if name.startswith("count"))

    run("old", normalized, batches=3, **QUICK)
    train_with(None, "named", normalized, init_from="old"), train_with(load_policy("old"), "loaded", normalized)
    assert count("named") == count("loaded") >= count("old") + 36
    with pytest.raises(SpecMismatchError, match="VecNormV2"):
        train_with(None, "plain", "Pendulum-v1", init_from="old")


def wider():
    space = gym.spaces.Dict(x=toy_envs.box(2), y=toy_envs.box(2))
    return gym.wrappers.TransformObservation(toy_envs.Walk(), lambda x: {"x": x, "y": -x}, space)


def test_an_env_may_observe_more_than_the_policy_reads():
    run("old", lambda: gym.wrappers.FilterObservation(wider(), ["x"]), small, batches=1)
    run("new", wider, small, batches=1, init_from="old")
    run("new", wider, small, batches=2, resume=True)
    assert load_policy("new").in_keys == [("observation", "x")]


def test_sac_keeps_its_critics_and_ppo_its_scale_of_rewards():
    class Look:
        def before_training(self, progress):
            found.append(progress.algorithm.state_dict())
            found[-1]["loss"] = {name: tensor.clone() for name, tensor in found[-1]["loss"].items()}
            found[-1]["count"] = (found[-1].get("reward_scaler") or {"statistics": {}})["statistics"].get(
                "count", 0
            ) + 0

    sac = partial(SAC, learning_starts=0, updates_per_frame=0.1, compile=False)
    for name, factory, algorithm in [
        ("sac", partial(soft_actor_critic, hidden_sizes=[8]), sac),
        ("ppo", small, partial(PPO, normalize_rewards=True, compile=False)),
    ]:
        found, options = [], {"env": "Pendulum-v1", "factory": factory, "algorithm": algorithm, "batches": 1, **QUICK}
        run(name, **options)
        run(f"{name} again", init_from=name, callbacks=[Look()], **options)
        stored = torch.load(next(Path(name).glob("checkpoints/0*.pt")))["algorithm"]["loss"]
        torch.testing.assert_close(
            found[0]["loss"], stored | {k: v for k, v in found[0]["loss"].items() if "coeff" in k}, rtol=0, atol=0
        )
        assert found[0]["count"] == (32 if name == "ppo" else 0)


def test_a_run_of_a_ready_built_policy_is_whole(capsys):
    with make("toy_envs:Walk", num_workers=0) as collector:
        built = actor_critic(collector.specs, hidden_sizes=(5,), activation="relu")
    same(train_with(built, "first"), load_policy("first"))
    loaded = train_with(load_policy("first"), "second")
    shutil.rmtree("first")
    same(loaded, load_policy("second"))
    same(train_with(None, "second", frames=72, resume=True), load_policy("second", 72))
    main(["eval", "second", "--episodes", "1"])
    assert "at 72 frames" in capsys.readouterr().out


def test_a_policy_that_was_altered_is_not_taken_for_its_factorys():
    with make("toy_envs:Walk", num_workers=0) as collector:
        policy = actor_critic(collector.specs)
    policy.network.mlp.activation = "relu"
    with pytest.warns(UserWarning, match="not as a factory made it"):
        train_with(policy, "run")
    with pytest.raises(ValueError, match="Pass factory="):
        load_policy("run")


EAGER = partial(PPO, epochs=1, compile=False)


def team(size, options=2):
    return EnvRecipe("toy_agents:Team", kwargs={"size": size, "options": options})


def test_shared_weights_go_on_with_another_number_of_agents():
    factory = partial(small, recurrent="gru")
    run("old", team(2), factory, EAGER, batches=1, **QUICK)
    run("named", team(4), None, EAGER, batches=1, init_from="old", **QUICK)
    run("given", team(4), factory, EAGER, batches=1, init_from="old", **QUICK)
    same(load_policy("named", 0), load_policy("old"))
    same(load_policy("named", 32), load_policy("given", 32))
    assert run("given", team(4), factory, EAGER, batches=2, resume=True)["frames"] == 64


@pytest.mark.parametrize(
    ("options", "env"), [({"share_weights": False}, team(4)), ({"central_critic": True}, team(4)), ({}, team(4, 3))]
)
def test_weights_that_do_not_fit_another_number_of_agents_are_refused(options, env):
    run("old", team(2), partial(small, **options), EAGER, batches=1, **QUICK)
    with pytest.raises(SpecMismatchError, match=r"old does not fit.*another number of agents"):
        run("new", env, None, EAGER, init_from="old")


@pytest.mark.parametrize("name", ["NormalizeObservation", "NormalizeReward"])
def test_a_wrapper_whose_statistics_are_not_carried_is_named(name):
    wrapper = getattr(gym.wrappers, name)
    run("old", EnvRecipe("toy_envs:Walk", wrappers=[wrapper]), small, EAGER, batches=1, **QUICK)
    start = partial(run, factory=None, algorithm=EAGER, batches=1, init_from="old", **QUICK)
    with pytest.warns(UserWarning, match=f"this env's {name} starts from blank statistics"):
        start("wrapped", lambda: wrapper(toy_envs.Walk()))
    with pytest.warns(UserWarning, match=f"its env had {name}, and this one has none"):
        start("bare")


def test_a_transform_that_the_other_run_lacked_is_named():
    def plain():
        return normalized().base_env

    run("old", plain, small, EAGER, batches=1, **QUICK)
    with pytest.warns(UserWarning, match="this env has a VecNormV2"):
        run("new", normalized, None, EAGER, batches=1, init_from="old", **QUICK)
