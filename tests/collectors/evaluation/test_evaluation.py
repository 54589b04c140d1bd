import copy
from functools import partial

import numpy as np
import pytest
import torch
import toy_envs
from support import assert_same, counting_policy, make, take

from rollspec.collectors import EnvError, Evaluation, evaluate
from rollspec.policies import actor_critic
from rollspec.specs import EnvRecipe, SpecRegistry


@pytest.mark.parametrize(("num_envs", "num_workers"), [(1, 0), (4, 2), (40, 0)])
def test_exactly_n_episodes_are_played_to_the_end(num_envs, num_workers):
    result = evaluate(toy_envs.BySeed, counting_policy, episodes=21, num_envs=num_envs, num_workers=num_workers)
    assert len(set(result.seeds)) == 21 and result.seeds == [info["seed"] for info in result.infos]
    assert result.lengths.tolist() == result.returns.tolist() == [50 if seed % 2 else 1 for seed in result.seeds]
    assert result.seeds[:5] == evaluate(toy_envs.BySeed, None, episodes=5).seeds
    assert not set(result.seeds) & set(evaluate(toy_envs.BySeed, None, episodes=21, seed=1).seeds)


@pytest.mark.parametrize("options", [{}, {"recurrent": "gru", "previous_action": True}])
def test_greedy_results_do_not_depend_on_the_number_of_envs(options):
    recipe = EnvRecipe("HalfCheetah-v5", kwargs={"max_episode_steps": 40})
    policy = actor_critic(SpecRegistry().get(recipe), **options)
    for parameter in policy.parameters():
        parameter.data.normal_(std=0.3)
    first, *others = (evaluate(recipe, policy, episodes=19, num_envs=n).returns for n in (1, 5, 19))
    assert all(np.array_equal(first, other) for other in others)
    sampled = [evaluate(recipe, policy, episodes=2, greedy=False).returns for _ in range(2)]
    assert np.array_equal(*sampled) and (sampled[0] != first[:2]).all()


def test_evaluating_leaves_training_as_it_was(mode):
    def run(between):
        with make(
            toy_envs.GlobalNoise, policy_factory=partial(actor_critic, normalize_observations=True), **mode
        ) as collector:
            torch.manual_seed(0), np.random.seed(0)
            collector.policy.update_normalization(take(collector))
            between(collector.policy)
            assert collector.policy.training
            return (
                take(collector),
                copy.deepcopy(collector.policy.state_dict()),
                torch.rand(1),
                np.random.rand(),
            )

    plain, evaluated = (
        run(lambda _: None),
        run(lambda p: evaluate(toy_envs.GlobalNoise, p, episodes=3, greedy=False)),
    )
    assert_same(plain[0], evaluated[0])
    torch.testing.assert_close(plain[1:], evaluated[1:], rtol=0, atol=0)


@pytest.mark.parametrize("autoreset", ["NextStep", "SameStep"])
def test_a_batched_recipe(autoreset):
    result = evaluate(
        EnvRecipe("toy_envs:counters", kwargs={"mode": autoreset}, batched=True), None, episodes=5, num_envs=2
    )
    assert result.lengths.tolist() == [2] * 5 and result.infos == [{"t": 2}] * 5


def test_a_cap_is_reported_and_attributes_are_set():
    with pytest.warns(UserWarning, match="3 of 3 episodes were cut off"):
        result = evaluate(partial(toy_envs.Counter, 10**9), None, episodes=3, max_steps=7, env_attrs={"pay": 2})
    assert result.returns.tolist() == [14] * 3


@pytest.mark.parametrize("batched", [False, True])
def test_a_mistyped_attribute_is_named_with_the_likely_one(batched):
    with pytest.raises(EnvError, match=r"setting its attributes: .* 'gravty'\. Did you mean 'gravity'"):
        evaluate(EnvRecipe("CartPole-v1", batched=batched), None, episodes=1, env_attrs={"gravty": 2})


@pytest.mark.parametrize("kwargs", [{}, {"vectorization_mode": "sync"}])
def test_attributes_reach_a_batched_env(kwargs):
    recipe = EnvRecipe("CartPole-v1", kwargs=kwargs, batched=True)
    assert evaluate(recipe, None, episodes=3).lengths.min() > 5
    assert evaluate(recipe, None, episodes=3, env_attrs={"x_threshold": 0.0}).lengths.tolist() == [1] * 3


def test_masks_hold_while_some_envs_have_finished():
    policy = actor_critic(SpecRegistry().get(toy_envs.Masked))
    for player in (policy, None):
        assert evaluate(toy_envs.Masked, player, episodes=5, num_envs=3).lengths.tolist() == [4] * 5


def test_the_summary_against_numbers_worked_on_paper():
    result = Evaluation(np.array([1.0, 3, 5, 7]), np.ones(4), [1, 2, 3, 4], [{"game": {"score": n}} for n in range(4)])
    expected = {"episodes": 4, "mean": 4, "standard_error": (5 / 3) ** 0.5, "min": 1, "max": 7, "p50": 4}
    assert result.summary(percentiles=[50], thresholds=[3]) == pytest.approx(expected | {"share_above_3": 0.5})
    assert result.summary("game.score")["mean"] == 1.5
    with pytest.raises(ValueError, match="its keys are"):
        result.summary("scor")


@pytest.mark.parametrize("name", ["NormalizeObservation", "NormalizeReward"])
def test_a_wrapper_whose_statistics_start_blank_is_reported(name):
    with pytest.warns(UserWarning, match=f"{name} starts from blank"):
        evaluate(EnvRecipe("CartPole-v1", wrappers=[{"id": f"gymnasium.wrappers.{name}"}]), None, episodes=1)


@pytest.mark.parametrize("source", ["info", "observation"])
def test_a_mask_may_allow_nothing_only_after_the_last_step(source):
    class Cornered(toy_envs.Masked):
        def show(self, over=False):
            return super().show(over=self.t == 2)

    assert evaluate(partial(toy_envs.Masked, source), None, episodes=3, num_envs=2).lengths.tolist() == [4, 4, 4]
    with pytest.raises(ValueError, match="env 0: action_mask allows no action"):
        evaluate(partial(Cornered, source), None, episodes=3)
