"""Learning does not depend on the units of actions nor, with normalisation, of observations."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SAMPLES, make, take

from rollspec.collectors import EnvError
from rollspec.policies import actor_critic, soft_actor_critic
from rollspec.training import PPO, SAC

scales = st.sampled_from([1e-7, 1e-3, 0.1, 7.0, 1e5])
shifts = st.sampled_from([0.0, -3.0, 10.0])  # in units of the scale
ALGORITHMS = {
    "ppo": (partial(actor_critic, previous_action=True), partial(PPO, epochs=3, entropy_coeff=0.01, lr=1e-3)),
    "sac": (partial(soft_actor_critic, hidden_sizes=[8]), partial(SAC, learning_starts=0, updates_per_frame=0.1)),
}


class Reach(gym.Env):
    """Pays for an action near the observation. The box's last component is a constant."""

    def __init__(self, action=(1.0, 0.0), observation=(1.0, 0.0), shape=(2,), constant=True):
        self.units, self.seen, self.shape = action, observation, shape
        low, high = (action[0] * (action[1] + np.array([side, side, 0.5 if constant else side])) for side in (-1, 1))
        self.action_space, self.observation_space = gym.spaces.Box(low, high, dtype=np.float64), toy_envs.box(*shape)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.uniform(-1, 1, self.shape)
        return (self.seen[0] * (self.goal + self.seen[1])).astype(np.float32), {}

    def step(self, action):
        reward = -np.square(action[:2] / self.units[0] - self.units[1] - self.goal.ravel()[:2]).sum()
        return self.reset()[0], reward, self.np_random.random() < 0.3, False, {}


def rewards_while_learning(env, factory, algorithm):
    torch.manual_seed(0)
    with make(env, policy_factory=factory, num_envs=4, steps=8, num_workers=0) as collector:
        learner, rewards = algorithm(collector.policy, collector.specs), []
        for _ in range(4):
            learner.update(batch := take(collector), 0)
            rewards.append(batch["next", "reward"])
    return torch.cat(rewards), torch.cat([parameter.flatten() for parameter in collector.policy.parameters()])


@pytest.mark.slow
@pytest.mark.parametrize("name", ALGORITHMS)
@settings(max_examples=4)
@given(scales, shifts)
def test_learning_does_not_depend_on_the_action_box(name, scale, shift):
    one, other = (
        rewards_while_learning(partial(Reach, units), *ALGORITHMS[name]) for units in [(1, 0), (scale, shift)]
    )
    torch.testing.assert_close(one, other, atol=2e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2,), (4, 5, 5)])
@settings(max_examples=4)
@given(scales, shifts)
def test_with_normalisation_learning_does_not_depend_on_the_units_of_observations(shape, scale, shift):
    parts = partial(actor_critic, normalize_observations=True), ALGORITHMS["ppo"][1]
    one, other = (
        rewards_while_learning(partial(Reach, observation=units, shape=shape), *parts)
        for units in [(1, 0), (scale, shift)]
    )
    torch.testing.assert_close(one, other, atol=5e-3, rtol=0)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_component_with_equal_bounds_is_a_constant(name):
    with make(Reach, policy_factory=ALGORITHMS[name][0], num_workers=0) as collector:
        assert (take(collector)["action"][..., 2] == 0.5).all()


def test_sacs_density_is_torchrls_for_the_unit_box():
    from torchrl.modules import TanhNormal

    with make(partial(Reach, (0.1, 3), constant=False), policy_factory=soft_actor_critic, num_workers=0) as collector:
        ours = collector.policy.actor.get_dist(take(collector))
    action = ours.rsample()
    expected = TanhNormal(ours.loc, ours.scale).log_prob(action / 0.1 - 3)
    torch.testing.assert_close([ours.log_prob(action), ours.log_prob(action + 0)], [expected] * 2, atol=0.02, rtol=0)


@pytest.mark.parametrize("outlier", [1e6, -3e38])
def test_no_finite_value_spoils_the_statistics_and_an_infinite_one_is_an_error(outlier):
    with make(Reach, policy_factory=partial(actor_critic, normalize_observations=True), num_workers=0) as collector:
        policy, batch = collector.policy, take(collector, 20)
        batch["observation"][0, 0, 0] = outlier
        policy.update_normalization(batch)
        assert policy.network.body(batch[1:])[0].std((0, 1)).min() > 0.5
        collector.set_env_attr("seen", (np.inf, 0), indices=[1])
        with pytest.raises(EnvError, match=r"env 1 .*observation holds -?inf"):
            take(collector)


@pytest.mark.parametrize("name", ["ppo", "sac", "table"])
def test_a_policy_from_version_1_acts_as_it_did(name):
    """The sample has the first release's weights, and the actions that they gave there."""
    sample = torch.load(SAMPLES / "policies-v1.pt", weights_only=True)[name]
    table = {"shape": (1, 3, 3), "observation": (30.0, 1.0)} if name == "table" else {}
    with make(partial(Reach, (0.1, 3), constant=False, **table), num_workers=0) as collector:
        specs = collector.specs
    options = {"hidden_sizes": [4]} | ({} if name == "sac" else {"normalize_observations": True})
    policy = (soft_actor_critic if name == "sac" else actor_critic)(specs, **options)
    if name == "table":  # whose large layer is not worth storing
        sample["weights"]["network.body.encoders.0.output.weight"] = torch.linspace(-0.1, 0.1, 128 * 288).view(128, -1)
    policy.load_state_dict(sample["weights"])
    if name == "table":
        policy.update_normalization(sample["data"])
    torch.testing.assert_close(
        policy.network({("observation",): sample["data"]["observation",]}, True)["action",], sample["action"]
    )
