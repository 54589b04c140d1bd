"""Inputs from which a learner could learn the wrong thing, with no error."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from support import collect, make, run, take
from torchrl.envs import GymEnv, RenameTransform, RewardSum, StepCounter, TransformedEnv

from rollspec.collectors import EnvError, evaluate
from rollspec.policies import actor_critic, q_network, soft_actor_critic
from rollspec.specs import EnvRecipe, EnvSpecs
from rollspec.training import DQN, PPO, load_policy


def learner(env, factory, algorithm, **options):
    with make(env, policy_factory=factory, num_workers=0, **options) as collector:
        return algorithm(collector.policy, collector.specs), take(collector), collector.policy


class MaskedAndTruncated(toy_envs.Masked):
    def step(self, action):
        observation, reward, over, _, info = super().step(action)
        return observation, reward, False, over, info


def test_dqn_bootstraps_from_a_last_step_that_allows_nothing_as_if_it_had_no_mask():
    dqn, batch, policy = learner(MaskedAndTruncated, q_network, partial(DQN, learning_starts=0))
    assert not batch["next", "action_mask"][:, 3].any() and dqn.update(batch, 0)["loss"] < 5
    assert policy.qvalue(batch["next"][:, 3])["action_value"].abs().max() < 5


class MaskByMethod(toy_envs.Masked):
    def show(self, over=False):
        return super().show(over)[0], {}

    def action_masks(self):
        return self.parts[0].astype(bool).tolist()


class MaskFromStep(toy_envs.Counter):
    def info(self):
        return {"action_mask": np.int8([1, 0])} if self.t else {}


def test_a_mask_method_is_obeyed_and_a_mask_that_only_step_gives_is_an_error():
    assert "action_mask" in collect(
        MaskByMethod, policy_factory=actor_critic, num_workers=0
    )  # it raises on a wrong one
    assert evaluate(MaskByMethod, None, episodes=8).lengths.tolist() == [4] * 8
    with pytest.raises(EnvError, match=r"from reset\(\) too"):
        collect(MaskFromStep, num_workers=0)


def test_mixed_precision_alone_moves_no_ratio():
    def factory(specs):
        policy = actor_critic(specs)
        policy.network.head.log_scale.data.fill_(np.log(0.01))
        policy.network.mlp.layers[-1].weight.data *= 100
        return policy

    ppo, batch, _ = learner("Pendulum-v1", factory, partial(PPO, lr=0, mixed_precision=True, epochs=1), steps=100)
    before = batch.clone()
    assert ppo.update(batch, 0)["clip_fraction"] == 0
    assert (batch == before).all() and batch.keys() == before.keys()


def two_rewards(first="bonus", second="reward"):
    env = TransformedEnv(GymEnv("CartPole-v1"), StepCounter(3))
    env.append_transform(RenameTransform(["reward"], [first], create_copy=True))
    return env if second == "reward" else env.append_transform(RenameTransform(["reward"], [second]))


def test_of_several_rewards_the_one_named_reward_counts_and_otherwise_training_asks():
    with make(two_rewards, policy_factory=actor_critic, num_workers=0) as collector:
        batch = take(collector)
        assert {episode.return_ for episode in collector.episodes} == {3}
        batch["next", "bonus"] *= torch.nan
        assert PPO(collector.policy, collector.specs).update(batch, 0)["loss_critic"] > 0
    with pytest.raises(ValueError, match=r"bonus, pay.*Which"):
        learner(partial(two_rewards, second="pay"), actor_critic, PPO)


def counted():
    env = TransformedEnv(GymEnv("CartPole-v1"), StepCounter(step_count_key="steps"))
    return env.append_transform(RewardSum())


def test_built_in_policies_skip_counters_unless_they_are_named():
    with make(counted, num_workers=0) as collector:
        specs = EnvSpecs.from_dict(collector.specs.to_dict())
    assert actor_critic(specs).in_keys == q_network(specs).in_keys == ["observation"]
    assert actor_critic(specs, in_keys=["observation", "steps"]).in_keys == ["observation", "steps"]
    with pytest.raises(ValueError, match=r"'step'.*steps"):
        actor_critic(specs, in_keys=["step"])


def test_a_run_whose_policy_read_the_counters_goes_on_reading_them(monkeypatch):
    with monkeypatch.context() as first_release:
        first_release.setattr("rollspec.specs.torch_specs.counters_of", lambda *_: ())
        run(env=counted, batches=2, evaluation=(none := {"episodes": 0, "final_episodes": 0}))
    for batches in (3, 4):
        run(env=counted, batches=batches, resume=True, evaluation=none)
    assert len(load_policy("run", 128).in_keys) == 3


def test_a_replaced_optimiser_is_used_with_clipping():
    ppo, batch, policy = learner("Pendulum-v1", actor_critic, partial(PPO, epochs=1, lr=1.0, max_grad_norm=0.01))
    ppo.optimizer, before = torch.optim.SGD(policy.parameters(), lr=1.0), copy.deepcopy(policy)
    ppo.update(batch, 0)
    moved = torch.cat(
        [(new - old).flatten() for new, old in zip(policy.parameters(), before.parameters(), strict=True)]
    )
    assert moved.norm().item() == pytest.approx(0.01, rel=1e-3)


def test_sacs_critics_follow_the_policy_to_another_device():
    with make("Pendulum-v1", policy_factory=soft_actor_critic, num_workers=0) as collector:
        assert all(p.is_meta for qvalue in collector.policy.to("meta").qvalues for p in qvalue.parameters())


def test_a_wrapper_that_sums_a_vector_reward_gives_a_scalar_one():
    batch = collect(lambda: gym.wrappers.TransformReward(toy_envs.TwoGoals(), np.sum), num_workers=0)
    assert (batch["next", "reward"][..., 0] == 1 + 2 * batch["action"]).all()


def lives(recipe, steps):
    with make(recipe, num_envs=1, steps=steps, num_workers=0) as collector:
        batch = take(collector)
    return batch, collector.episodes


def test_ale_pys_clipping_gets_a_warning():
    with pytest.warns(UserWarning, match="reward_clipping"):
        lives(EnvRecipe("ALE/SpaceInvaders-v5", batched=True), 1)


def test_envpools_lives_go_on_and_its_seeds_do_not_depend_on_the_workers():
    pytest.importorskip("envpool")
    kwargs = {"task_id": "Breakout-v5", "episodic_life": True}
    _, episodes = lives(EnvRecipe("envpool:make_gymnasium", kwargs=kwargs, batched=True), 400)
    assert [episode.info["lives"] for episode in episodes[:5]] == [4, 3, 2, 1, 0]
    recipe = EnvRecipe("envpool:make_gymnasium", kwargs={"task_id": "CartPole-v1"}, batched=True)
    assert (collect(recipe, steps=50, num_workers=0) == collect(recipe, steps=50, num_workers=2)).all()
