from functools import partial

import pytest
from gymnasium import spaces
from support import collect, make
from toy_envs import Masked, box

from rollspec.collectors import EnvError, evaluate
from rollspec.policies import actor_critic, q_network
from rollspec.specs import EnvSpecs, SpecMismatchError


@pytest.mark.parametrize("build", [actor_critic, q_network, lambda specs: actor_critic(specs).actor])
@pytest.mark.parametrize(
    ("observation", "action", "message"),
    [
        (box(6), spaces.Discrete(3), r"action was a choice among \[3\], but here it is a choice among \[2\]"),
        (box(6), spaces.Discrete(2), r"observation was of shape \(6,\), but here it is of shape \(4,\)"),
        (spaces.Dict(speed=box(4)), spaces.Discrete(2), "speed was of shape .*, but here it is absent"),
    ],
)
def test_a_policy_for_other_specs_is_refused(build, observation, action, message):
    policy = build(EnvSpecs(observation, action))
    with pytest.raises(SpecMismatchError, match=message):
        collect("CartPole-v1", policy, num_workers=0)
    with pytest.raises(SpecMismatchError, match=message):
        evaluate("CartPole-v1", policy, episodes=1)


def test_a_mask_is_ignored_only_on_request():
    env = Masked()
    assert "action_mask" in collect(Masked, num_workers=0)
    unmasked = EnvSpecs(env.observation_space, env.action_space)
    with pytest.raises(SpecMismatchError, match="action_mask was absent"):
        collect(Masked, actor_critic(unmasked), num_workers=0)
    with pytest.raises(EnvError, match="illegal"):
        collect(Masked, actor_critic(unmasked, masked=False), num_workers=0)


def test_other_bounds_suit_and_so_does_an_env_that_a_hook_adapts():
    policy = actor_critic(EnvSpecs(spaces.Box(-1, 1, (4,)), spaces.Discrete(2)))
    assert collect("CartPole-v1", policy, num_workers=0).numel() == 36
    policy = actor_critic(EnvSpecs(box(2), spaces.Discrete(2)))
    policy.register_forward_pre_hook(lambda _, args: args[0].set("observation", args[0]["observation"][:, :2]))
    assert collect("CartPole-v1", policy, num_workers=0).numel() == 36


@pytest.mark.parametrize("factory", [actor_critic, partial(q_network, epsilon=0.1), lambda specs: None])
def test_a_factory_given_as_the_policy_is_named(factory):
    with pytest.raises(TypeError, match="policy_factory="):
        make("CartPole-v1", factory, num_workers=0)
