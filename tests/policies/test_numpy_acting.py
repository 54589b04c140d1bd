import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import make, take
from tensordict import TensorDict
from torch import nn
from torchrl.envs import ExplorationType, set_exploration_type
from toy_envs import Masked, box

from rollspec.policies import actor_critic
from rollspec.policies.networks.layers import MLP
from rollspec.policies.networks.numpy_acting import NumpyMLP
from rollspec.specs import EnvSpecs


def scrambled(specs, **options):
    policy = actor_critic(specs, **options)
    for parameter in policy.parameters():
        parameter.data.add_(torch.randn_like(parameter) * 0.3)
    return policy


@pytest.mark.parametrize(
    "options", [{}, {"activation": "relu"}, {"normalize_observations": True}, {"hidden_sizes": []}]
)
@pytest.mark.parametrize("action", [spaces.Discrete(5), box(3)])
@pytest.mark.parametrize("shape", [(6,), (2, 3)])
def test_acting_in_numpy_equals_acting_in_torch(shape, action, options):
    policy = scrambled(EnvSpecs(spaces.Box(-np.inf, np.inf, shape), action), **options)
    policy.update_normalization(TensorDict({"observation": torch.randn(50, *shape) * 0.2 + 1}, [50]))
    observation = torch.empty(8, *shape)
    act = policy.network.inference_fn(greedy=True)
    for fresh in (False, False, True):  # written in place, as by a rollout, and then another tensor
        observation = (torch.empty_like(observation) if fresh else observation).normal_(0, 2)
        with torch.inference_mode():
            outputs = act({("observation",): observation})
            assert isinstance(outputs["action",], np.ndarray)
            policy.network.finish(outputs)
        with set_exploration_type(ExplorationType.DETERMINISTIC), torch.no_grad():
            expected = policy(TensorDict({"observation": observation}, [8]))
        assert {key[0] for key in outputs} == set(policy.out_keys)
        for key, value in outputs.items():
            torch.testing.assert_close(value, expected[key], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("action", [spaces.Discrete(3), box(2)])
def test_samples_drawn_in_numpy_follow_the_actors_distribution(action):
    policy = scrambled(EnvSpecs(box(2), action), hidden_sizes=[4])
    data = TensorDict({"observation": torch.ones(500, 2)}, [500])
    act = policy.network.inference_fn(greedy=False)
    drawn = np.stack([act({("observation",): data["observation"]})["action",] for _ in range(70)])
    assert len(np.unique(drawn, axis=0)) == 70
    ours = torch.from_numpy(drawn).float()
    theirs = policy.actor.get_dist(data).sample([70]).float()
    torch.testing.assert_close(torch.std_mean(ours, (0, 1)), torch.std_mean(theirs, (0, 1)), rtol=0, atol=0.04)


@pytest.mark.parametrize("env", ["Pendulum-v1", Masked])
@pytest.mark.parametrize("random_frames", [0, 10**6])
def test_a_batch_from_numpy_holds_what_the_actor_computes(env, random_frames, mode):
    with make(env, policy_factory=scrambled, init_random_frames=random_frames, **mode) as collector:
        batch = take(collector)
        actor = collector.policy.actor
    expected = batch.copy()
    log_prob = actor.get_dist(expected).log_prob(batch["action"])
    for key in actor[1].in_keys:
        torch.testing.assert_close(batch[key], expected[key], rtol=1e-4, atol=1e-4)
    assert torch.allclose(batch["action_log_prob"], log_prob, atol=1e-3) == (not random_frames)


class Doubled(nn.Linear):
    def forward(self, values):
        return 2 * super().forward(values)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: Doubled(64, 2),
        lambda: nn.Linear(64, 2, bias=False),
        lambda: nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 2)),
    ],
)
def test_a_layer_that_the_user_swaps_in_is_called(layer):
    with make("CartPole-v1", policy_factory=scrambled, num_workers=0) as collector:
        assert collector.policy.acting_network() is not None
        collector.policy.network.mlp.layers[-1] = layer()
        batch = take(collector)
        actor = collector.policy.actor
    torch.testing.assert_close(batch["action_log_prob"], actor.get_dist(batch.copy()).log_prob(batch["action"]))


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_thousands_of_rows_get_the_networks_own_outputs(activation):
    mlp = MLP(3, [64, 64], 2, activation)
    features = 10 * torch.randn(4096, 3)
    torch.testing.assert_close(NumpyMLP(mlp).forward_tensor(features), mlp(features).detach())
