"""`LossStep`, beside the plain loss with `backward`, `clip_grad_norm_` and `step`."""

import copy
import random
from functools import partial

import pytest
import torch
import toy_envs
from gymnasium import spaces
from support import At, acts, make, run, take
from tensordict import TensorDict
from torchrl import objectives
from torchrl.modules import MLP, ValueOperator, set_recurrent_mode

from rollspec.policies import actor_critic, q_network, soft_actor_critic
from rollspec.training import DQN, PPO, SAC, LossStep, load_policy

pytestmark = pytest.mark.filterwarnings("error:.*runs plainly", "ignore:No target network updater")


def on_policy(kind, policy, specs):
    return kind(policy.actor, policy.critic)


def td3(policy, specs):
    critic = ValueOperator(MLP(4, 1, num_cells=[8]), ["observation", "action"])
    return objectives.TD3Loss(acts(MLP(3, 1, num_cells=[8])), critic, action_spec=specs.action_spec)


ppo = partial(on_policy, objectives.ClipPPOLoss)
CASES = {
    "categorical": ("CartPole-v1", actor_critic, ppo),
    "gaussian": ("Pendulum-v1", partial(actor_critic, normalize_observations=True), ppo),
    "lstm": (toy_envs.Walk, partial(actor_critic, recurrent="lstm", previous_action=True, recurrent_size=4), ppo),
    "masked": (partial(toy_envs.Masked, multi=True), actor_critic, ppo),
    "binary": (partial(toy_envs.Echo, spaces.MultiBinary(2)), actor_critic, ppo),
    "image": (partial(toy_envs.Pictures, 8), actor_critic, ppo),
    "a2c": ("CartPole-v1", actor_critic, partial(on_policy, objectives.A2CLoss)),
    "dqn": (
        toy_envs.Masked,
        q_network,
        lambda p, _: objectives.DQNLoss(p.qvalue, action_space="categorical", double_dqn=True),
    ),
    "sac": (
        "Pendulum-v1",
        partial(soft_actor_critic, hidden_sizes=[8]),
        lambda p, s: objectives.SACLoss(p.actor, p.qvalues, action_spec=s.action_spec),
    ),
    "td3": ("Pendulum-v1", actor_critic, td3),
}


def plain_step(loss, optimizer, data):
    results = loss(data)
    sum(value for name, value in results.items() if name.startswith("loss")).backward()
    torch.nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
    optimizer.step(), optimizer.zero_grad()
    return results.detach()


@pytest.mark.parametrize("name", CASES)
def test_gradients_and_results_are_the_plain_losss_while_its_numbers_change(name):
    env, factory, build = CASES[name]
    with make(env, policy_factory=factory, num_workers=0, steps=4) as collector:
        batches = [take(collector) for _ in range(6)]
    found = []
    for recorded in (True, False):
        torch.manual_seed(0)
        loss = build(copy.deepcopy(collector.policy), collector.specs)
        optimizer = torch.optim.SGD(loss.parameters(), 0.1)  # so that the weights show the gradients
        step = LossStep(loss, optimizer, 0.5) if recorded else partial(plain_step, loss, optimizer)
        results = []
        for number, batch in enumerate(batches):
            data = batch.clone().update({key: torch.randn(3, 4, 1) for key in ("advantage", "value_target")})
            data = data if name == "lstm" else data.reshape(-1)
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + number)
            for key in {"clip_epsilon", "entropy_coeff"} & dict(loss.named_buffers()).keys():
                getattr(loss, key).fill_(0.3 / (1 + number))
            with set_recurrent_mode(name == "lstm"):
                results.append([step(data).to_dict(), data.get("td_error", None)])
            assert not recorded or step.traced
        found.append([results, [parameter.detach() for parameter in loss.parameters()]])
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-4)


class Scaled(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.weight, self.scale, self.number = torch.nn.Parameter(torch.ones(())), scale, 1.0

    def forward(self, data):
        return TensorDict(loss=self.weight * self.scale(self, data["x"]))


def gradients(loss, rows, between=lambda: None):
    step, found = LossStep(loss, torch.optim.SGD(loss.parameters(), 1.0)), []
    for row in rows:
        before = loss.weight.item()
        step(TensorDict(x=torch.tensor(row, dtype=torch.float), batch_size=[len(row)]))
        found.append(before - loss.weight.item())
        between()
    return found, step.traced


def test_a_new_shape_or_attribute_gets_a_new_record_and_another_branch_the_plain_loss():
    loss = Scaled(lambda self, x: self.number * (x.sum() if x[0] > 0 else x[1]))
    rows = [[1, 2]] * 4 + [[1, 2, 3], [-1, 5], [1, 1]]
    numbers = iter([1.0, 1.0, 2.0, 2.0, 2.0, 2.0, 2.0])
    assert gradients(loss, rows, lambda: setattr(loss, "number", next(numbers))) == ([3, 3, 3, 6, 12, 10, 4], True)


def counting(self, x):
    self.number += 1
    return x.sum() * 0 + self.number


@pytest.mark.parametrize(
    ("scale", "reason", "expected"),
    [
        (lambda _, x: x.sum().item(), "Python number", [3, 7]),
        (lambda _, x: torch.tensor(x.numpy().sum()), "numpy", [3, 7]),
        (lambda _, x: x[x > 1].sum(), "depends on the data", [2, 7]),
        (lambda _, x: x.sum() + 0 * random.random(), "random numbers", [3, 7]),
        (counting, "own attributes", [2, 3]),
    ],
)
def test_a_loss_that_cannot_be_recorded_runs_plainly_and_says_why_once(scale, reason, expected):
    with pytest.warns(UserWarning, match=reason) as caught:
        assert gradients(Scaled(scale), [[1, 2], [3, 4]]) == (expected, False)
    assert len(caught) == 1


def test_a_number_out_of_sight_is_caught_by_the_first_comparisons():
    hidden = [1.0]
    with pytest.warns(UserWarning, match="differed"):
        assert gradients(Scaled(lambda _, x: x.sum() * hidden[-1]), [[1]] * 3, lambda: hidden.append(2.0))[0] == [
            1,
            2,
            2,
        ]


def test_batch_norm_counts_each_minibatch_once():
    loss = Scaled(lambda self, x: self.norm(x[:, None]).square().sum())
    loss.norm = torch.nn.BatchNorm1d(1, momentum=0.5)
    assert gradients(loss, [[1, 3]] * 5)[1]
    assert (loss.norm.num_batches_tracked, loss.norm.running_mean) == (5, 2 - 2 / 32)


@pytest.mark.parametrize(
    ("env", "factory", "algorithm"),
    [
        (
            toy_envs.TwoGoals,
            actor_critic,
            partial(PPO, epochs=2, minibatch_size=12, accumulation=2, schedules={"clip_epsilon": "linear"}),
        ),
        (toy_envs.Walk, actor_critic, partial(PPO, epochs=2, mixed_precision=True, loss=objectives.A2CLoss)),
        (toy_envs.Walk, partial(q_network, hidden_sizes=[8]), partial(DQN, learning_starts=0, target_update_every=5)),
        (
            "Pendulum-v1",
            partial(soft_actor_critic, hidden_sizes=[8]),
            partial(SAC, learning_starts=0, updates_per_frame=0.1),
        ),
    ],
)
def test_an_algorithm_learns_the_same_weights_either_way_under_live_tuning(env, factory, algorithm, tmp_path):
    class Look:
        def after_update(self, progress, metrics):
            assert progress.algorithm.step.traced == (compile == "auto")

    for compile in ("auto", False):
        edit = At(32, partial((tmp_path / f"{compile}/tuning.yaml").write_text, "{gamma: 0.5, lr: 0.01}"))
        none = {"episodes": 0, "final_episodes": 0}
        run(
            str(compile),
            env,
            factory,
            partial(algorithm, compile=compile),
            3,
            callbacks=[edit, Look()],
            evaluation=none,
        )
    torch.testing.assert_close(*(load_policy(folder).state_dict() for folder in ("auto", "False")), rtol=0, atol=0)


def test_sacs_targets_move_as_torchrls_updater_moves_them():
    with make("Pendulum-v1", policy_factory=soft_actor_critic, num_workers=0) as collector:
        sac = SAC(collector.policy, collector.specs, learning_starts=0, updates_per_frame=1 / 36, tau=0.25)
        before = sac.loss.target_qvalue_network_params.data.clone()
        sac.update(take(collector), 0)
    expected = before.lerp(sac.loss.qvalue_network_params.data, 0.25)
    torch.testing.assert_close(sac.loss.target_qvalue_network_params.data.to_dict(), expected.to_dict())
    assert not (before == expected).all()
