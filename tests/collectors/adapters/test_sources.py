"""Batched envs, TorchRL envs and lists of recipes."""

from functools import partial

import numpy as np
import pytest
import torch
from support import acts, assert_counts, assert_same, collect, counting_policy, make, take
from tensordict.nn import TensorDictSequential
from torchrl import envs as rl
from torchrl.modules import LSTMModule

from rollspec.collectors import EnvError, evaluate
from rollspec.collectors.parallel.preloads import TORCHRL_PRELOAD
from rollspec.collectors.processes.fork_server import ForkServer
from rollspec.policies import actor_critic
from rollspec.specs import EnvRecipe, SpecRegistry

AUTORESET = ["NextStep", "SameStep", "Disabled"]


def counters(**kwargs):
    return EnvRecipe("toy_envs:counters", kwargs=kwargs, batched=True)


@pytest.mark.parametrize("autoreset", AUTORESET)
def test_a_vector_env_that_resets_singly_gives_the_batch_of_plain_envs(mode, autoreset):
    options = {"batches": 3, "num_envs": 4, "info_keys": ["t"], **mode}
    plain = [EnvRecipe("toy_envs:Timed", kwargs={"length": length}) for length in (2, 5, 2, 5)]
    assert_same(collect(counters(mode=autoreset), **options), collect(plain, **options))
    vector_kwargs = {"vectorization_mode": "sync", "vector_kwargs": {"autoreset_mode": autoreset}}
    assert_same(
        collect(EnvRecipe("CartPole-v1", kwargs=vector_kwargs, batched=True), **options),
        collect("CartPole-v1", **options),
    )


def test_where_envs_only_step_together_a_surplus_past_its_bound_is_an_interruption(mode):
    with make(counters(opaque=True), counting_policy, num_envs=4, steps=7, info_keys=["t"], **mode) as collector:
        batches, episodes = [], []
        for _ in range(30):  # one kind of env gains a step on the other in every four
            batches.append(take(collector))
            episodes += collector.episodes
    batch = torch.cat(batches, 1)
    assert_counts(batch)
    assert torch.equal(batch["next", "info", "t"].float(), batch["next", "observation"][..., 0] % 100)
    seen, following, truncated = (
        batch["observation"],
        batch["next", "observation"],
        batch["next", "truncated"],
    )
    skips = (seen[:, 1:] != following[:, :-1]) & ~batch["next", "terminated"][:, :-1]
    assert skips.any() and torch.equal(skips, truncated[:, :-1])
    assert not batch["count"][batch["is_init"][..., 0]].any()
    for env in range(4):  # every episode counts, and in full, even if no row shows its end
        own = [episode for episode in episodes if episode.env_index == env]
        assert {(episode.return_, episode.info["t"]) for episode in own} == {((2, 5)[env % 2],) * 2}
        assert len(own) >= following[env, -1] // 100 - 1


def test_a_same_step_vector_env_whose_members_reuse_their_array():
    assert_counts(collect(counters(mode="SameStep", reusing=True), num_workers=0))


def test_a_lost_final_observation_is_an_error(mode):
    with pytest.raises(EnvError, match="final observation is lost"):
        collect(counters(mode="SameStep", opaque=True, final_obs=False), **mode)


@pytest.mark.parametrize("source", ["info", "observation"])
@pytest.mark.parametrize(("autoreset", "opaque"), [*((name, False) for name in AUTORESET), ("NextStep", True)])
def test_masks_of_a_vector_env(source, autoreset, opaque):
    kwargs = {"source": source, "mode": autoreset, "opaque": opaque}
    batch = collect(EnvRecipe("toy_envs:masked_vector", kwargs=kwargs, batched=True), num_workers=0)
    assert batch["action_mask"].gather(-1, batch["action"][..., None]).all() and not batch["action_mask"].all()


def assert_cartpole(batch):
    seen, following = batch["observation"], batch["next", "observation"]
    torch.testing.assert_close(following[..., 0], seen[..., 0] + 0.02 * seen[..., 1])
    fallen = following[..., 2:3].abs() > np.radians(12)
    assert fallen.any() and torch.equal(fallen, batch["next", "terminated"]) and (batch["next", "reward"] == 1).all()


def test_gymnasiums_native_cartpole(mode):
    with make(
        EnvRecipe("CartPole-v1", batched=True), policy_factory=actor_critic, num_envs=7, steps=50, **mode
    ) as collector:
        assert_cartpole(take(collector, 3))
        collector.set_env_attr("gravity", 1.0)
        assert collector.call_env("gravity") == [1.0] * 7
        with pytest.raises(ValueError, match="all of them or none"):
            collector.set_env_attr("gravity", 2.0, indices=[0])


def test_envpool(mode):
    pytest.importorskip("envpool")
    recipe = EnvRecipe("envpool:make_gymnasium", kwargs={"task_id": "CartPole-v1"}, batched=True)
    batch, again, other = (collect(recipe, steps=60, seed=seed, **mode) for seed in (0, 0, 1))
    assert_cartpole(batch)
    assert_same(batch, again)
    assert not batch["next", "truncated"].any() and (batch["observation"][:, 0] != other["observation"][:, 0]).all()
    if mode["num_workers"] == 0:
        policy = acts(lambda x: (x[:, 2] > 0).long())
        one, many = (evaluate(recipe, policy, episodes=6, num_envs=n).returns for n in (1, 4))
        assert np.array_equal(one, many) and one.std() > 0


@pytest.mark.parametrize("autoreset", AUTORESET[:2])
def test_ataris_own_vector_env(mode, autoreset):
    kwargs = {
        "game": "pong",
        "max_num_frames_per_episode": 100,
        "autoreset_mode": autoreset,
        "num_threads": 1,
    }
    batch = collect(EnvRecipe("ale_py.vector_env:AtariVectorEnv", kwargs=kwargs, batched=True), steps=40, **mode)
    # Each real step shifts the stack of frames by one.
    assert torch.equal(batch["observation"][:, :, 1:], batch["next", "observation"][:, :, :-1])
    done = batch["next", "done"]
    assert done.any(1).all() and torch.equal(done[:, :-1], batch["is_init"][:, 1:])


def test_a_list_gives_each_env_its_own_recipe_and_entry(mode):
    recipes = [EnvRecipe("Pendulum-v1", kwargs={"g": g}) for g in (1.0, 2.0, 3.0)]
    with make(recipes, **mode) as collector:
        assert collector.call_env("g") == [1, 2, 3]
    assert all(SpecRegistry().lookup(recipe) for recipe in recipes)


def transformed():
    def build():
        transforms = [
            rl.RenameTransform(["observation"], [("sensors", "x")]),
            rl.StepCounter(7),
            rl.RewardSum(),
            rl.InitTracker(),
        ]
        return rl.TransformedEnv(rl.GymEnv("CartPole-v1"), rl.Compose(*transforms))

    return build


def test_a_torchrl_env_keeps_its_keys_transforms_and_encoding(mode):
    SpecRegistry().register("mine", transformed())
    with make("mine", policy_factory=actor_critic, **mode) as collector:
        batch, specs = take(collector), collector.specs
        collector.set_env_attr("gravity", 3.0)
        assert collector.call_env("gravity") == [3.0] * 3 and collector.episodes[0].info["episode_reward"] == 7
    assert specs.observation_space is None and specs == SpecRegistry().lookup("mine")
    assert specs.action_spec == transformed()().action_spec and specs.action_spec.is_in(batch["action"])
    assert batch["sensors", "x"].shape == (3, 12, 4)
    assert batch["next", "step_count"][0, :, 0].tolist() == [1, 2, 3, 4, 5, 6, 7, 1, 2, 3, 4, 5]
    assert batch["next", "truncated"][0, :, 0].nonzero().tolist() == [[6]]


@pytest.fixture
def warm_torchrl(monkeypatch):
    """Fork even central mode's workers with TorchRL imported. The test above has each import it for itself."""
    acquire = ForkServer.acquire
    monkeypatch.setattr(ForkServer, "acquire", lambda _, environ: acquire(TORCHRL_PRELOAD, environ))


def test_a_native_torchrl_env_takes_random_actions(mode, warm_torchrl):
    batch = collect(rl.PendulumEnv, **mode)
    assert torch.equal(batch["th"][:, 1:], batch["next", "th"][:, :-1]) and batch["params", "g"].unique() == 10


def test_a_torchrl_env_that_primes_the_policys_state(mode, warm_torchrl):
    core = LSTMModule(4, 8, in_key="observation", out_key="features")
    policy = TensorDictSequential(core, acts(lambda x: (x[:, 0] > 0).long(), in_keys=["features"]))
    plain = partial(rl.GymEnv, "CartPole-v1", categorical_action_encoding=True)
    primer = core.make_tensordict_primer()
    primed = collect(lambda: rl.TransformedEnv(plain(), primer.clone()), policy, batches=2, **mode)
    assert_same(primed, collect(plain, policy, batches=2, **mode))
