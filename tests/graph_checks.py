"""What must hold of CUDA graphs, on a card and on the stand-in for one."""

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

from rollspec.policies import actor_critic, q_network, soft_actor_critic
from rollspec.training import DQN, PPO, SAC


class Acts(torch.nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.layer, self.habit, self.sign, self.on_cpu = torch.nn.Linear(4, 1), habit, 1, torch.zeros(())
        self.options, self.calls = {"shift": np.float32(0)}, itertools.count()

    def forward(self, x):
        return (self.sign * self.layer(x)[:, 0] + self.habit(self, x) > 0).long()


def module(habit):
    return TensorDictModule(Acts(habit), ["observation"], ["action"])


def batches(policy, device, graph):
    """Weights and attributes change between them."""
    options = {"num_workers": 0, "device": device, "exploration_type": "deterministic", "cudagraph_policy": graph}
    with make("CartPole-v1", policy := copy.deepcopy(policy), **options) as collector:
        for number in range(4):
            yield take(collector).cpu()
            for parameter in policy.parameters():
                parameter.data.mul_(-1.5)
            for part in policy.modules() if number == 1 else ():
                part.sign = -1
            for part in policy.modules() if number == 2 else ():
                getattr(part, "options", {})["shift"] = np.float32(5)


def check_policies(device):
    with make("CartPole-v1", num_workers=0) as collector:
        built_in = actor_critic(collector.specs, recurrent="gru")
    for policy, reason in [
        (built_in, None),
        (module(lambda self, x: float(self.options["shift"])), None),
        (module(lambda self, x: 0 * x.sum().item() if next(self.calls) == 3 else 0), "capturing it raised"),
        (module(lambda self, x: x.sum().item()), "waits for the value"),
        (module(lambda self, x: self.on_cpu), "tensor on the CPU"),
        (module(lambda self, x: 0 * np.random.random()), "outside torch"),
        (module(lambda self, x: setattr(self, "sign", -self.sign) or 0), "changes its own attributes"),
    ]:
        with warnings.catch_warnings(record=True, action="always") as caught:
            for found, expected in zip(batches(policy, device, True), batches(policy, device, False), strict=True):
                for key, value in expected.items(True, True):
                    torch.testing.assert_close(found[key], value)
        lines = [str(each.message) for each in caught if "CUDA graph" in str(each.message)]
        assert len(lines) == bool(reason) and all(reason in line for line in lines), lines


def check_sampling(device):
    options = {"policy_factory": actor_critic, "num_workers": 0, "device": device, "cudagraph_policy": True}
    with make("CartPole-v1", steps=64, **options) as collector:
        assert 0.3 < take(collector)["action"][0].float().mean() < 0.7  # each replay draws anew
        state, expected = collector.state_dict(), take(collector).cpu()
        collector.load_state_dict(state)
        assert_same(take(collector).cpu(), expected)


def check_losses(device):
    few = {"learning_starts": 0, "updates_per_frame": 0.2, "minibatch_size": 8}
    for env, factory, algorithm in [
        (partial(toy_envs.Pictures, 16), actor_critic, partial(PPO, epochs=4, schedules={"clip_epsilon": "linear"})),
        (toy_envs.Masked, q_network, partial(DQN, **few)),
        ("Pendulum-v1", soft_actor_critic, partial(SAC, **few)),
    ]:
        metrics = []
        for mode in ("graph", False):
            with make(env, policy_factory=factory, num_workers=0, device=device) as collector:
                torch.manual_seed(0)
                learner, batch = algorithm(collector.policy, collector.specs, compile=mode), take(collector)
                with warnings.catch_warnings():
                    warnings.filterwarnings("error", ".*(runs plainly|CUDA graph)")
                    metrics.append([learner.update(batch, done) for done in (0, 0.5, 0.9)][-1])
                assert learner.step.traced == bool(mode)
        assert metrics[0] == pytest.approx(metrics[1], rel=1e-2, abs=1e-4), metrics


CHECKS = [check_policies, check_sampling, check_losses]
