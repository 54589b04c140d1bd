"""Runs whose policy has an encoder of the user's, or normalises observations for an off-policy algorithm."""

import json
import sys
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
import toy_envs
from support import make, run, take
from torch import nn
from toy_encoders import HalfFrozen, Noisy, Pixels, Small

from rollspec.cli import main
from rollspec.common.weights import weights_of
from rollspec.policies import actor_critic, q_network, soft_actor_critic
from rollspec.specs import SpecRegistry
from rollspec.training import DQN, PPO, SAC, export_policy, load_policy, train

QUICK = {"evaluation": {"episodes": 0, "final_episodes": 0}, "replays": {"count": 0}, "progress": False}
SHORT = ["total_frames=256", "collector.num_workers=0", "eval.episodes=0", "eval.final_episodes=0", "replays.count=0"]
SHORT += ["algo.epochs=1", "algo.compile=false", "env.id=toy_envs:Walk"]
OFF_POLICY = {"learning_starts": 0, "updates_per_frame": 0.125, "minibatch_size": 8, "buffer_size": 64}
KINDS = {
    "ppo": ("toy_envs:Walk", actor_critic, partial(PPO, epochs=1, minibatch_size=16)),
    "dqn": ("toy_envs:Walk", q_network, partial(DQN, target_update_every=3, **OFF_POLICY)),
    "sac": ("Pendulum-v1", soft_actor_critic, partial(SAC, **OFF_POLICY)),
}
pytestmark = pytest.mark.filterwarnings("ignore:the encoder has BatchNorm1d")


def same(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def run_kind(kind, folder, batches, encoder=None, compile=False, **options):
    env, factory, algorithm = KINDS[kind]
    factory = partial(factory, encoder=encoder, hidden_sizes=[8], normalize_observations=True)
    run(folder, env, factory, partial(algorithm, compile=compile), batches, **QUICK, **options)
    return load_policy(folder, "latest")


def learned(kind, batches=2, compile=False, **options):
    """The policy, the algorithm, the loss's first weights, and the batches."""
    env, factory, algorithm = KINDS[kind]
    with make(env, policy_factory=partial(factory, hidden_sizes=[8], **options), num_workers=0) as collector:
        torch.manual_seed(0)
        learner = algorithm(collector.policy, collector.specs, compile=compile)
        first = {name: tensor.clone() for name, tensor in weights_of(learner.loss).items()}
        seen = []
        for _ in range(batches):
            seen.append(take(collector).clone())
            learner.update(seen[-1], 0.0)
        return collector.policy, learner, first, torch.cat(seen, 1)


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_with_batch_norm_dropout_and_normalisation_resumes_to_the_bit(kind):
    options = {"exploration_fraction": 0} if kind == "dqn" else {}
    env, factory, algorithm = KINDS[kind]
    factory = partial(factory, encoder=Noisy, hidden_sizes=[8], normalize_observations=True)
    start = partial(run, env=env, factory=factory, algorithm=partial(algorithm, compile=False, **options), **QUICK)
    start("whole", batches=4)
    start("parts", batches=2)
    start("parts", batches=4, resume=True)
    policy = load_policy("whole", "latest")
    same(policy, load_policy("parts", "latest"))
    assert policy.network.body.user_encoders[0].module[1].num_batches_tracked > 0


@pytest.mark.parametrize("kind", KINDS)
def test_every_copy_of_an_encoder_learns_and_what_is_frozen_stays(kind):
    _, learner, first, _ = learned(kind, encoder=HalfFrozen)
    weights = {name: tensor for name, tensor in weights_of(learner.loss).items() if "user_encoders" in name}
    assert len(weights) >= {"ppo": 9, "dqn": 18, "sac": 27}[kind]
    for name, tensor in weights.items():
        assert torch.equal(tensor, first[name]) == ("user_encoders.0.module.0." in name), name


@pytest.mark.parametrize("encoder", [None, Small])
@pytest.mark.parametrize("kind", ["dqn", "sac"])
def test_all_of_an_off_policy_loss_reads_one_set_of_statistics_that_counts_each_frame_once(kind, encoder):
    policy, learner, _, batch = learned(kind, encoder=encoder, normalize_observations=True)
    (normalizer,) = policy.normalizers
    observations = batch["observation"].flatten(0, 1)
    assert normalizer.count == len(observations)
    torch.testing.assert_close(normalizer.mean, observations.mean(0))

    def losses(data):
        torch.manual_seed(0)
        return learner.loss(data.reshape(-1)).detach()

    # A network with statistics of its own would notice this change of units.
    before = losses(batch.clone())
    normalizer.mean.mul_(4).add_(8)
    normalizer.variance.mul_(16)
    for key in ("observation", ("next", "observation")):
        batch[key] = 4 * batch[key] + 8
    torch.testing.assert_close(dict(losses(batch)), dict(before), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("kind", "encoder"), [("dqn", None), ("sac", Small), ("dqn", Noisy), ("sac", Noisy)])
def test_a_traced_loss_follows_the_statistics(kind, encoder):
    options = {"batches": 3, "encoder": encoder, "normalize_observations": True}
    traced, learner, *_ = learned(kind, compile=True, **options)
    assert learner.step.traced or encoder is Noisy
    torch.testing.assert_close(traced.state_dict(), learned(kind, **options)[0].state_dict(), rtol=1e-3, atol=1e-4)


def test_ppo_names_layers_that_would_move_its_ratios():
    specs = SpecRegistry().get("toy_envs:Walk")
    with pytest.warns(UserWarning, match="BatchNorm1d and Dropout"):
        PPO(actor_critic(specs, encoder=Noisy), specs)
    with warnings.catch_warnings(action="error"):
        PPO(actor_critic(specs, encoder=HalfFrozen), specs)


def test_a_partial_with_a_class_in_it_is_loaded_from_the_folder_and_the_command_starts_from_it(capsys):
    encoder = {"observation": partial(Small, width=5, activation=nn.ELU)}
    with warnings.catch_warnings(action="error"):
        policy = run_kind("ppo", "old", 1, encoder)
    module = policy.network.body.user_encoders[0].module
    assert (module[1].out_features, type(module[2])) == (5, nn.ELU)
    main(["train", "init_from=old", "hydra.run.dir=new", *SHORT])
    same(load_policy("new", 0), policy)
    main(["eval", "new", "--episodes", "1"])
    assert "at 256 frames" in capsys.readouterr().out


def test_a_ready_built_policy_with_an_encoder_is_loaded_from_the_folder():
    policy = actor_critic(SpecRegistry().get("toy_envs:Walk"), encoder=Small)
    with make("toy_envs:Walk", policy, num_workers=0, total_frames=36) as collector:
        train(collector, partial(PPO, epochs=1, compile=False), "run", **QUICK)
    same(load_policy("run"), policy)


@pytest.mark.slow
def test_the_command_takes_an_import_path_and_its_run_resumes():
    main(["train", "policy.encoder=toy_encoders.Small", "hydra.run.dir=run", *SHORT])
    main(["train", "resume=run", "total_frames=512"])
    assert type(load_policy("run", 512).network.body.user_encoders[0].module) is Small


def test_a_class_that_no_other_process_has_is_named_before_the_first_batch(monkeypatch):
    class Local(Small):
        pass

    in_script = type("InScript", (Small,), {"__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "InScript", in_script, raising=False)
    for encoder in (Local, {"observation": in_script}, partial(Small, activation=lambda: nn.Tanh())):
        with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="another process cannot import"):
            run_kind("ppo", "run", 1, encoder)
        assert not Path("run/run.json").exists()


def test_a_factory_or_an_argument_that_cannot_be_stored_is_named_before_the_first_batch():
    cases = {
        "cannot import <lambda>": lambda specs: actor_critic(specs, encoder=Small),
        "encoder cannot be stored": partial(actor_critic, encoder=partial(Small, width=torch.tensor(4))),
    }
    for message, factory in cases.items():
        with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match=message):
            run(factory=factory)
        assert not Path("run/run.json").exists()


def test_an_encoder_that_has_gone_is_named_on_loading():
    run_kind("ppo", "run", 1, Small)
    path = Path("run/run.json")
    assert json.loads(path.read_text())["policy"]["kwargs"]["encoder"]["rollspec.callable"] == "toy_encoders.Small"
    path.write_text(path.read_text().replace("toy_encoders.Small", "gone.Small"))
    with pytest.raises(ValueError, match=r"cannot import gone\.Small.*factory="):
        load_policy("run")


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
@pytest.mark.parametrize("kind", ["pixels", "sac"])
def test_a_policy_with_an_encoder_is_exported(kind, suffix):
    """`export_policy` keeps a file only if it acts as the policy does."""
    if kind == "sac":
        specs = SpecRegistry().get("Pendulum-v1")
        policy, *_ = learned("sac", batches=1, encoder=Noisy, normalize_observations=True)
    else:
        specs = SpecRegistry().get(partial(toy_envs.Pictures, 6))
        policy = actor_critic(specs, encoder=Pixels, recurrent="gru")
    assert export_policy(policy, specs, f"policy.{suffix}")["outputs"][0] == "action"
    assert Path(f"policy.{suffix}").exists()
