"""What must hold of CUDA graphs. Each of `CHECKS` takes a device: a real GPU, or that of `stand_in_device.py`."""

import copy
import itertools
import warnings
from functools import partial

import numpy as np
import pytest
import torch
import toy_envs
from support import assert_same, make, take
from tensordict.nn import TensorDictModule
from torchrl.modules import TanhNormal

from rollspec.policies import actor_critic, q_network, soft_actor_critic
from rollspec.training import DQN, PPO, SAC


class BiasedNetwork(torch.nn.Module):
    """Chooses one of CartPole's two actions by a score, to which it adds `bias(self, observation)`."""

    def __init__(self, bias):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
        self.bias = bias
        self.sign = 1
        self.on_cpu = torch.zeros(())  # It is no buffer, so it stays behind when the module moves.
        self.options = {"shift": np.float32(0)}
        self.calls = itertools.count()  # Its state cannot be seen among the attributes.

    def forward(self, observation):
        score = self.sign * self.layer(observation)[:, 0] + self.bias(self, observation)
        return (score > 0).long()


def reads_an_option(network, observation):
    return float(network.options["shift"])


def builds_a_tanh_normal(network, observation):
    """TorchRL waits to check the bounds, except during a capture."""
    ones = torch.ones_like(observation)
    return TanhNormal(observation, ones, low=-ones, high=ones).deterministic_sample[:, 0]


def waits_only_during_the_capture(network, observation):
    if next(network.calls) == 3:
        observation.sum().item()
    return 0


def waits_at_every_call(network, observation):
    return observation.sum().item()


def reads_a_cpu_tensor(network, observation):
    return network.on_cpu


def draws_from_numpy(network, observation):
    return 0 * np.random.random()


def flips_its_sign(network, observation):
    network.sign = -network.sign
    return 0


def policy_with(bias):
    return TensorDictModule(BiasedNetwork(bias), ["observation"], ["action"])


def batches_of_a_changing_policy(policy, device, graph):
    """The weights change after every batch, an attribute after the second, and an entry of a dict after the third."""
    policy = copy.deepcopy(policy)
    options = {"num_workers": 0, "device": device, "exploration_type": "deterministic", "cudagraph_policy": graph}
    with make("CartPole-v1", policy, **options) as collector:
        for batch_index in range(4):
            yield take(collector).cpu()
            for parameter in policy.parameters():
                parameter.data.mul_(-1.5)
            for module in policy.modules():
                if batch_index == 1:
                    module.sign = -1
                if batch_index == 2 and hasattr(module, "options"):
                    module.options["shift"] = np.float32(5)


def check_policy(policy, device, reason=None):
    """Its batches are the same with a graph as without. It warns once if there is a reason why it can have none."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        graphed = batches_of_a_changing_policy(policy, device, graph=True)
        eager = batches_of_a_changing_policy(policy, device, graph=False)
        for found, expected in zip(graphed, eager, strict=True):
            for key, value in expected.items(include_nested=True, leaves_only=True):
                torch.testing.assert_close(found[key], value)

    messages = [str(warning.message) for warning in caught if "CUDA graph" in str(warning.message)]
    if reason is None:
        assert not messages, messages
    else:
        assert len(messages) == 1 and reason in messages[0], messages


def check_policies(device):
    with make("CartPole-v1", num_workers=0) as collector:
        built_in = actor_critic(collector.specs, recurrent="gru")
    check_policy(built_in, device)
    check_policy(policy_with(reads_an_option), device)
    check_policy(policy_with(builds_a_tanh_normal), device)
    if torch.__version__ >= "2.13":
        check_policy(policy_with(waits_only_during_the_capture), device, "capturing it raised")
    check_policy(policy_with(waits_at_every_call), device, "waits for the value")
    check_policy(policy_with(reads_a_cpu_tensor), device, "tensor on the CPU")
    check_policy(policy_with(draws_from_numpy), device, "outside torch")
    check_policy(policy_with(flips_its_sign), device, "changes its own attributes")


def check_sampling(device):
    """Each run of a graph draws anew, and a loaded state repeats the draws."""
    options = {"policy_factory": actor_critic, "num_workers": 0, "device": device, "cudagraph_policy": True}
    with make("CartPole-v1", steps=64, **options) as collector:
        actions_of_one_env = take(collector)["action"][0]
        assert 0.3 < actions_of_one_env.float().mean() < 0.7
        state = collector.state_dict()
        expected = take(collector).cpu()
        collector.load_state_dict(state)
        assert_same(take(collector).cpu(), expected)


def metrics_after_three_updates(env, factory, algorithm, device, compile):
    with make(env, policy_factory=factory, num_workers=0, device=device) as collector:
        torch.manual_seed(0)
        learner = algorithm(collector.policy, collector.specs, compile=compile)
        batch = take(collector)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*(runs plainly|CUDA graph)")
            for done in (0, 0.5, 0.9):
                metrics = learner.update(batch, done)
        assert learner.step.traced == bool(compile)
    return metrics


def check_losses(device):
    few_updates = {"learning_starts": 0, "updates_per_frame": 0.2, "minibatch_size": 8}
    for env, factory, algorithm in [
        (partial(toy_envs.Pictures, 16), actor_critic, partial(PPO, epochs=4, schedules={"clip_epsilon": "linear"})),
        (toy_envs.Masked, q_network, partial(DQN, **few_updates)),
        ("Pendulum-v1", soft_actor_critic, partial(SAC, **few_updates)),
    ]:
        graphed = metrics_after_three_updates(env, factory, algorithm, device, compile="graph")
        eager = metrics_after_three_updates(env, factory, algorithm, device, compile=False)
        assert graphed == pytest.approx(eager, rel=1e-2, abs=1e-4), (graphed, eager)


def check_failed_capture_under_an_old_torch(device):
    """This is not among `CHECKS`, since it would leave a real GPU unfit for use."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Exception, match="Turn the graph off"):
        patch.setattr(torch, "__version__", type(torch.__version__)("2.12.0"))
        check_policy(policy_with(waits_only_during_the_capture), device)


CHECKS = [check_policies, check_sampling, check_losses]
