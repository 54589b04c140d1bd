"""The data in a batch, in every mode."""

import os
import random
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from support import acts, assert_counts, assert_same, collect, make, take
from toy_envs import Counter

from rollspec.common.seeds import SeedPurpose, derive_seed
from rollspec.policies import actor_critic
from rollspec.specs import EnvRecipe


def naive_rows(env, seed, choose, steps):
    observation, _ = env.reset(seed=seed)
    is_init = True
    for _ in range(steps):
        action = choose(torch.as_tensor(observation)[None])[0]
        sent = action.numpy()
        if isinstance(env.action_space, spaces.Box):
            sent = sent.clip(env.action_space.low, env.action_space.high)
        following, reward, terminated, truncated, _ = env.step(sent[()])
        yield (
            observation,
            action,
            following,
            [reward],
            [terminated],
            [truncated],
            [terminated or truncated],
            [is_init],
        )
        is_init = terminated or truncated
        observation = env.reset()[0] if is_init else following


@pytest.mark.parametrize(
    ("id", "choose"),
    [
        ("CartPole-v1", lambda x: (x[:, 0] > 0).long()),
        ("Pendulum-v1", lambda x: x[:, :1] * 3),
        ("Hopper-v5", lambda x: x[:, 5:8].float() * 2),
        ("FrozenLake-v1", lambda x: (x + 1) % 4),
    ],
)
def test_every_mode_equals_a_naive_loop_value_for_value(mode, id, choose):
    batch = collect(EnvRecipe(id, kwargs={"max_episode_steps": 11}), acts(choose), batches=3, seed=5, **mode)
    keys = [
        "observation",
        "action",
        *[("next", k) for k in ("observation", "reward", "terminated", "truncated", "done")],
    ]
    for index in range(3):
        rows = naive_rows(gym.make(id, max_episode_steps=11), derive_seed(5, SeedPurpose.ENV, index, 0), choose, 36)
        for key, column in zip([*keys, "is_init"], zip(*rows, strict=True), strict=True):
            assert torch.equal(batch[key][index], torch.as_tensor(np.array(column)).to(batch[key].dtype)), key


def test_the_layout(mode):
    batch = collect("CartPole-v1", policy_factory=actor_critic, **mode)
    assert batch.shape == (3, 12) and batch.names == [None, "time"] and not batch.is_locked
    flags = dict.fromkeys(["done", "terminated", "truncated", "is_init"], ((1,), torch.bool))
    both = {"observation": ((4,), torch.float32), **flags}
    expected = both | {("next", key): value for key, value in both.items()}
    expected |= {
        "action": ((), torch.int64),
        "action_log_prob": ((), torch.float32),
        "logits": ((2,), torch.float32),
    }
    expected |= {("next", "reward"): ((1,), torch.float32), ("collector", "traj_ids"): ((), torch.int64)}
    assert {key: (value.shape[2:], value.dtype) for key, value in batch.items(True, True)} == expected
    assert not any(value.is_inference() or value.requires_grad for value in batch.values(True, True))
    assert not any(batch[key].any() for key in ("done", "terminated", "truncated", ("next", "is_init")))


def test_short_and_long_episodes_run_side_by_side(mode):
    with make([partial(Counter, 2), partial(Counter, 5)], steps=6, **mode) as collector:
        batch = take(collector)
        assert [(e.env_index, e.length, e.return_, e.traj_id) for e in collector.episodes] == [
            (0, 2, 2, 0), (0, 2, 2, 2), (1, 5, 5, 1), (0, 2, 2, 4),
        ]  # fmt: skip
    assert batch["next", "observation"][..., 0].tolist() == [[1, 2, 101, 102, 201, 202], [1, 2, 3, 4, 5, 101]]
    assert batch["collector", "traj_ids"].tolist() == [[0, 0, 2, 2, 4, 4], [1, 1, 1, 1, 1, 3]]


@settings(max_examples=15)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=5), st.integers(1, 7), st.integers(0, 3), st.booleans())
def test_neither_the_batch_size_nor_the_arrangement_changes_the_rows(lengths, steps, workers, central):
    envs, policy = [partial(Counter, length) for length in lengths], acts(lambda x: x[:, 0].long() % 2)
    inference = "central" if central else "auto"
    batch = collect(envs, policy, steps=steps, batches=3, num_workers=workers, inference=inference)
    assert_counts(batch)
    assert_same(batch, collect(envs, policy, steps=3 * steps, num_workers=0))


def test_the_policy_sees_the_reset_observation_and_cannot_change_the_record(mode):
    policy = acts(lambda x: (x.clone(), x.zero_()[:, 0].long()), out_keys=["echo", "action"])
    batch = collect(partial(Counter, 2), policy, steps=4, **mode)
    assert batch["echo"][0, :, 0].tolist() == batch["observation"][0, :, 0].tolist() == [0, 1, 100, 101]


def test_final_observation_survives_a_reused_array(mode):
    envs = [[partial(kind, length) for length in (2, 3, 5)] for kind in (toy_envs.InPlace, Counter)]
    assert_same(collect(envs[0], **mode), collect(envs[1], **mode))


def test_an_env_may_change_or_keep_its_action(mode):
    with make(toy_envs.Hoarder, **mode) as collector:
        batch = take(collector)
        assert batch["action"].abs().max() <= 1
        assert np.array_equal(collector.call_env("kept"), batch["action"][:, 0])


@pytest.mark.parametrize("env", [Counter, toy_envs.Pictures])
def test_kept_batches_and_parts_of_them_never_change(mode, env):
    with make(env, **mode) as collector:
        kept = [take(collector)["observation"][1:].numpy() for _ in range(2)]
        copies = [array.copy() for array in kept]
        for _ in range(4):
            kept.append(take(collector)["next", "observation"])
            copies.append(kept[-1].clone())
            take(collector)
    assert all(np.array_equal(*pair) for pair in zip(kept, copies, strict=True))


def test_seeds(mode):
    zero, again, one = (collect("CartPole-v1", policy_factory=actor_critic, seed=s, **mode) for s in (0, 0, 1))
    assert_same(zero, again)
    starts = torch.cat([zero["observation"][:, 0], one["observation"][:, 0]])
    assert len(starts.unique(dim=0)) == 6
    assert len(zero["action"].unique(dim=0)) == 3


def test_a_drawn_seed_repeats_the_run_and_set_seed_starts_afresh(mode):
    with make("CartPole-v1", policy_factory=actor_critic, seed=None, **mode) as collector:
        first = take(collector)
        assert_same(first, collect("CartPole-v1", policy_factory=actor_critic, seed=collector.seed, **mode))
        assert isinstance(collector.set_seed(collector.seed), int)
        again = take(collector)
    assert_same(first.exclude("collector"), again.exclude("collector"))
    assert not torch.isin(again["collector", "traj_ids"], first["collector", "traj_ids"]).any()


def test_central_inference_and_random_actions_do_not_depend_on_the_workers():
    sampled = [collect("CartPole-v1", policy_factory=actor_critic, num_workers=n, inference="central") for n in (0, 3)]
    assert_same(*sampled)
    assert_same(*(collect("Pendulum-v1", num_workers=n, batches=2) for n in (0, 2)))


def test_random_warm_up_repeats_and_has_the_policys_keys(mode):
    policy = acts(
        lambda x: (torch.zeros(len(x), dtype=torch.long), x[:, 0] * 0), out_keys=["action", "action_log_prob"]
    )
    batch, again = (collect(Counter, policy, init_random_frames=40, batches=3, **mode) for _ in range(2))
    assert_same(batch, again)
    assert batch["action"][:, :12].any() and batch["action"][:, 12:24].any() and not batch["action"][:, 24:].any()
    assert not torch.equal(batch["action"][:, :12], batch["action"][:, 12:24])
    assert batch["action_log_prob"][:, :24].exp().allclose(torch.tensor(0.5))


def test_global_generators_differ_between_workers_and_repeat(mode):
    batch = collect(toy_envs.GlobalNoise, **mode)
    assert batch["observation"].unique().numel() == 36
    assert_same(batch, collect(toy_envs.GlobalNoise, **mode))


def test_the_users_streams_are_untouched(mode):
    def draws(between):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        between()
        return random.random(), np.random.rand(), torch.rand(1).item()

    assert draws(lambda: collect(toy_envs.GlobalNoise, policy_factory=actor_critic, **mode)) == draws(lambda: None)


def test_named_info_arrives_with_gaps_and_the_final_info_whole(mode):
    with make(toy_envs.Chatty, steps=4, info_keys=["odd", ("deep", "x"), "big", "never"], **mode) as collector:
        info, final = take(collector)["next", "info"][0], collector.episodes[0].info
    np.testing.assert_equal(info["odd"].numpy(), [1, np.nan, 3, np.nan])
    assert info["deep", "x"].tolist() == [0.5, 1, 1.5, 2] and info["big"][0].item() == 2**31 - 1
    assert info["never"].isnan().all()
    assert "lock" in final.pop("lock") and final == {
        "word": "t4",
        "deep": {"x": 2, "items": [4]},
        "big": 2**31 - 1,
    }


def test_vector_rewards(mode):
    with make(toy_envs.TwoGoals, **mode) as collector:
        batch = take(collector)
        assert collector.specs.reward_spec.shape == (2,)
        assert np.array_equal(collector.episodes[0].return_, batch["next", "reward"][0, 0])
    assert torch.equal(batch["next", "reward"], torch.tensor([[1.0, 0], [0, 3]])[batch["action"]])


@pytest.mark.parametrize("factory", [None, actor_critic])
@pytest.mark.parametrize(("source", "multi"), [("info", False), ("observation", False), ("info", True)])
def test_masks_are_recorded_and_obeyed(mode, source, multi, factory):
    batch = collect(partial(toy_envs.Masked, source, multi), policy_factory=factory, steps=40, **mode)
    mask, done = batch["action_mask"], batch["next", "done"][..., 0]
    assert mask.dtype == torch.bool and not mask.all()
    assert mask.gather(-1, batch["action"].view(3, 40, -1)[..., :1]).all()
    assert torch.equal(batch["next", "action_mask"][:, :-1][~done[:, :-1]], mask[:, 1:][~done[:, :-1]])
    assert not batch["next", "action_mask"][done].any()


def test_every_episode_can_have_its_own_recorded_seed(mode):
    with make(EnvRecipe("toy_envs:BySeed", seed_each_episode=True), steps=200, **mode) as collector:
        take(collector)
        seeds = [episode.seed for episode in collector.episodes]
        assert seeds == [episode.info["seed"] for episode in collector.episodes]
    assert len(set(seeds)) == len(seeds) > 10 and 0 not in seeds


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_batch_does_not_change_under_a_fork_of_the_caller():
    with make(toy_envs.Large, num_workers=2) as collector:
        seen, (wait, go) = take(collector)["observation"].numpy(), os.pipe()
        if not (child := os.fork()):
            os.read(wait, 1)
            os._exit(int(seen[0, 0, 0]))
        del seen
        take(collector, 2)
        os.write(go, b"!")
        assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("batched", [False, True])
def test_dots_name_a_nested_info_key(batched):
    gym.register("Scored-v0", toy_envs.Scored)
    batch = collect(EnvRecipe("Scored-v0", batched=batched), num_workers=0, steps=6, info_keys=["game.score"])
    del gym.registry["Scored-v0"]
    assert batch["next", "info", "game.score"].tolist() == [[1, 2, 3, 4, 5, 1]] * 3


def test_an_env_sees_the_callers_arguments(mode, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["mine.py", "--level", "3"])
    with make(toy_envs.Scored, **mode) as collector:
        assert collector.call_env("arguments") == [sys.argv] * 3
