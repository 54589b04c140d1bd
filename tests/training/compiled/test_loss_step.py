"""`LossStep` does what an eager loop of `backward`, `clip_grad_norm_` and `step` does."""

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

from rollspec.common import fingerprint
from rollspec.policies import actor_critic, q_network, soft_actor_critic
from rollspec.training import DQN, PPO, SAC, LossStep, load_policy

pytestmark = pytest.mark.filterwarnings("error:.*runs plainly", "ignore:No target network updater")

MAX_GRAD_NORM = 0.5


def ppo_loss(policy, specs):
    return objectives.ClipPPOLoss(policy.actor, policy.critic)


def a2c_loss(policy, specs):
    return objectives.A2CLoss(policy.actor, policy.critic)


def dqn_loss(policy, specs):
    return objectives.DQNLoss(policy.qvalue, action_space="categorical", double_dqn=True)


def sac_loss(policy, specs):
    return objectives.SACLoss(policy.actor, policy.qvalues, action_spec=specs.action_spec)


def td3_loss(policy, specs):
    critic = ValueOperator(MLP(4, 1, num_cells=[8]), ["observation", "action"])
    actor = acts(MLP(3, 1, num_cells=[8]))
    return objectives.TD3Loss(actor, critic, action_spec=specs.action_spec)


# Each case is an env, a policy factory and a function that builds the loss.
CASES = {
    "categorical": ("CartPole-v1", actor_critic, ppo_loss),
    "gaussian": ("Pendulum-v1", partial(actor_critic, normalize_observations=True), ppo_loss),
    "lstm": (toy_envs.Walk, partial(actor_critic, recurrent="lstm", previous_action=True, recurrent_size=4), ppo_loss),
    "masked": (partial(toy_envs.Masked, multi=True), actor_critic, ppo_loss),
    "binary": (partial(toy_envs.Echo, spaces.MultiBinary(2)), actor_critic, ppo_loss),
    "image": (partial(toy_envs.Pictures, 8), actor_critic, ppo_loss),
    "a2c": ("CartPole-v1", actor_critic, a2c_loss),
    "dqn": (toy_envs.Masked, q_network, dqn_loss),
    "sac": ("Pendulum-v1", partial(soft_actor_critic, hidden_sizes=[8]), sac_loss),
    "td3": ("Pendulum-v1", actor_critic, td3_loss),
}


def eager_step(loss, optimizer, minibatch):
    results = loss(minibatch)
    total = sum(value for name, value in results.items() if name.startswith("loss"))
    total.backward()
    torch.nn.utils.clip_grad_norm_(loss.parameters(), MAX_GRAD_NORM)
    optimizer.step()
    optimizer.zero_grad()
    return results.detach()


def anneal(loss, optimizer, step_index):
    optimizer.param_groups[0]["lr"] = 0.1 / (1 + step_index)
    for name, buffer in loss.named_buffers():
        if name in ("clip_epsilon", "entropy_coeff"):
            buffer.fill_(0.3 / (1 + step_index))


def train_on(batches, loss, recurrent, traced):
    """Return each step's results and priorities, and the final weights."""
    optimizer = torch.optim.SGD(loss.parameters(), 0.1)  # With SGD, the weights show the gradients.
    step = LossStep(loss, optimizer, MAX_GRAD_NORM) if traced else partial(eager_step, loss, optimizer)
    history = []
    for step_index, batch in enumerate(batches):
        minibatch = batch.clone()
        minibatch["advantage"] = torch.randn(3, 4, 1)
        minibatch["value_target"] = torch.randn(3, 4, 1)
        if not recurrent:
            minibatch = minibatch.reshape(-1)
        anneal(loss, optimizer, step_index)
        with set_recurrent_mode(recurrent):
            results = step(minibatch)
        history.append([results.to_dict(), minibatch.get("td_error", None)])
        if traced:
            assert step.traced
    return history, [parameter.detach() for parameter in loss.parameters()]


@pytest.mark.parametrize("name", CASES)
def test_gradients_and_results_are_the_eager_ones_while_the_numbers_of_the_loss_change(name):
    env, factory, build_loss = CASES[name]
    with make(env, policy_factory=factory, num_workers=0, steps=4) as collector:
        batches = [take(collector) for _ in range(6)]

    def train(traced):
        torch.manual_seed(0)
        loss = build_loss(copy.deepcopy(collector.policy), collector.specs)
        return train_on(batches, loss, recurrent=name == "lstm", traced=traced)

    torch.testing.assert_close(train(traced=True), train(traced=False), atol=1e-5, rtol=1e-4)


class LinearLoss(torch.nn.Module):
    """Its gradient is `slope(self, x)`."""

    def __init__(self, slope):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.slope = slope
        self.number = 1.0

    def forward(self, minibatch):
        return TensorDict(loss=self.weight * self.slope(self, minibatch["x"]))


def sgd_step(loss):
    return LossStep(loss, torch.optim.SGD(loss.parameters(), 1.0))


def gradient(step, x):
    """Take one step, and return the gradient that it applied."""
    before = step.loss.weight.item()
    step(TensorDict(x=torch.tensor(x, dtype=torch.float), batch_size=[len(x)]))
    return before - step.loss.weight.item()


def test_a_new_shape_or_attribute_gets_a_new_trace_and_another_branch_runs_eagerly():
    loss = LinearLoss(lambda self, x: self.number * (x.sum() if x[0] > 0 else x[1]))
    step = sgd_step(loss)
    assert [gradient(step, [1, 2]) for _ in range(3)] == [3, 3, 3]
    loss.number = 2.0
    assert gradient(step, [1, 2]) == 6
    assert gradient(step, [1, 2, 3]) == 12
    assert gradient(step, [-1, 5]) == 10
    assert not step.traced
    assert gradient(step, [1, 1]) == 4
    assert step.traced


def test_a_loss_that_keeps_taking_another_branch_is_no_longer_traced():
    step = sgd_step(LinearLoss(lambda _, x: x.sum() if x[0] > 0 else -x.sum()))
    gradient(step, [1])
    with pytest.warns(UserWarning, match="branches on its data"):
        assert [gradient(step, [-2]) for _ in range(5)] == [2] * 5
    gradient(step, [1])
    assert not step.traced


def count_calls(self, x):
    self.number += 1
    return x.sum() * 0 + self.number


@pytest.mark.parametrize(
    ("slope", "reason", "expected"),
    [
        (lambda _, x: x.sum().item(), "Python number", [3, 7]),
        (lambda _, x: torch.tensor(x.numpy().sum()), "numpy", [3, 7]),
        (lambda _, x: x[x > 1].sum(), "depends on the data", [2, 7]),
        (lambda _, x: x.sum() + 0 * random.random(), "random numbers", [3, 7]),
        (count_calls, "own attributes", [2, 3]),
    ],
)
def test_a_loss_that_cannot_be_traced_runs_eagerly_and_says_why_once(slope, reason, expected):
    step = sgd_step(LinearLoss(slope))
    with pytest.warns(UserWarning, match=reason) as caught:
        assert [gradient(step, [1, 2]), gradient(step, [3, 4])] == expected
    assert not step.traced
    assert len(caught) == 1
    assert caught[0].filename == __file__


def test_a_number_out_of_sight_is_caught_by_the_first_comparisons():
    hidden = {"factor": 1.0}
    step = sgd_step(LinearLoss(lambda _, x: x.sum() * hidden["factor"]))
    assert gradient(step, [1]) == 1
    hidden["factor"] = 2.0
    with pytest.warns(UserWarning, match="differed"):
        assert [gradient(step, [1]), gradient(step, [1])] == [2, 2]


def test_batch_norm_counts_each_minibatch_once():
    loss = LinearLoss(lambda self, x: self.norm(x[:, None]).square().sum())
    loss.norm = torch.nn.BatchNorm1d(1, momentum=0.5)
    step = sgd_step(loss)
    for _ in range(5):
        gradient(step, [1, 3])
    assert step.traced
    assert loss.norm.num_batches_tracked == 5
    assert loss.norm.running_mean == 2 - 2 / 32


class ExpectTraced:
    """A callback that checks whether the last step of each update ran a trace."""

    def __init__(self, traced):
        self.traced = traced

    def after_update(self, progress, metrics):
        assert progress.algorithm.step.traced == self.traced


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
    def trained_weights(folder, compile):
        tuning_file = tmp_path / folder / "tuning.yaml"
        edit_tuning = At(32, partial(tuning_file.write_text, "{gamma: 0.5, lr: 0.01}"))
        callbacks = [edit_tuning, ExpectTraced(compile == "auto")]
        no_evaluation = {"episodes": 0, "final_episodes": 0}
        run(folder, env, factory, partial(algorithm, compile=compile), 3, callbacks=callbacks, evaluation=no_evaluation)
        return load_policy(folder).state_dict()

    torch.testing.assert_close(trained_weights("traced", "auto"), trained_weights("eager", False), rtol=0, atol=0)


def silence(module, inputs, outputs):
    outputs["action_value"] = outputs["action_value"] * 0


def silence_after_five_steps(dqn, minibatch, settings):
    DQN.gradient_step(dqn, minibatch, settings)
    if dqn.num_updates == 5:
        dqn.loss.value_network.module[0].register_forward_hook(silence)


@pytest.mark.parametrize("overridden_in", ["subclass", "instance"])
def test_a_users_own_gradient_step_may_change_a_network_between_two_steps(overridden_in):
    def trained_weights(compile):
        torch.manual_seed(0)
        policy = copy.deepcopy(collector.policy)
        subclass = type("Subclass", (DQN,), {"gradient_step": silence_after_five_steps})
        options = {"learning_starts": 0, "updates_per_frame": 0.25, "compile": compile}
        dqn = (subclass if overridden_in == "subclass" else DQN)(policy, collector.specs, **options)
        if overridden_in == "instance":
            dqn.gradient_step = partial(silence_after_five_steps, dqn)
        dqn.update(batch, 0)
        assert dqn.step.traced == compile
        assert dqn.num_updates > 6
        return policy.state_dict()

    with make("CartPole-v1", policy_factory=partial(q_network, hidden_sizes=[8]), num_workers=0) as collector:
        batch = take(collector)
        torch.testing.assert_close(trained_weights(True), trained_weights(False), rtol=0, atol=0)


def test_a_built_in_algorithm_looks_over_its_networks_once_for_an_update(monkeypatch):
    with make("CartPole-v1", policy_factory=partial(q_network, hidden_sizes=[8]), num_workers=0) as collector:
        dqn = DQN(collector.policy, collector.specs, learning_starts=0, updates_per_frame=0.25)
        batch = take(collector)
    dqn.update(batch, 0)
    weight = next(collector.policy.parameters())
    looks = []
    monkeypatch.setattr(fingerprint, "gradient_hook_ids", lambda tensor: looks.append(tensor is weight) or ())
    dqn.update(batch, 0)
    assert sum(looks) == 1


def test_sacs_targets_move_as_torchrls_updater_moves_them():
    with make("Pendulum-v1", policy_factory=soft_actor_critic, num_workers=0) as collector:
        sac = SAC(collector.policy, collector.specs, learning_starts=0, updates_per_frame=1 / 36, tau=0.25)
        before = sac.loss.target_qvalue_network_params.data.clone()
        sac.update(take(collector), 0)
    expected = before.lerp(sac.loss.qvalue_network_params.data, 0.25)
    torch.testing.assert_close(sac.loss.target_qvalue_network_params.data.to_dict(), expected.to_dict())
    assert not (before == expected).all()


@pytest.mark.filterwarnings("error:.*runs plainly")
@pytest.mark.parametrize(("wrap", "kind"), [(lambda value: {"loss": value}, "dict"), (lambda value: value, "Tensor")])
def test_a_loss_that_returns_no_tensordict_is_told_so_and_nothing_else(wrap, kind):
    class Mine(torch.nn.Linear):
        def forward(self, minibatch):
            return wrap(super().forward(minibatch["observation"]).sum())

    loss = Mine(2, 1)
    step = LossStep(loss, torch.optim.Adam(loss.parameters()))
    with pytest.raises(TypeError, match=f"Mine returned a {kind}, but a loss returns a TensorDict"):
        step(TensorDict(observation=torch.ones(3, 2), batch_size=[3]))
