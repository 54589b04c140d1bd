from functools import partial

import pytest
import torch
import toy_envs
from gymnasium import spaces
from support import make, take
from torchrl.objectives import A2CLoss, ClipPPOLoss, DQNLoss

from rollspec.collectors import evaluate
from rollspec.common.weights import weights_of
from rollspec.policies import actor_critic, q_network, soft_actor_critic
from rollspec.training import DQN, PPO, SAC
from rollspec.training.algorithms.advantages import AdvantageEstimator
from rollspec.training.algorithms.reward_scaler import RewardScaler


def trained(env, factory, algorithm, batches, steps=16):
    torch.manual_seed(0)
    with make(env, policy_factory=factory, num_envs=8, steps=steps, num_workers=0) as collector:
        learner = algorithm(collector.policy, collector.specs)
        for number in range(batches):
            metrics = learner.update(batch := take(collector), number / batches)
    return collector.policy, metrics, batch


@pytest.mark.slow
def test_ppo_learns_cartpole():
    policy, metrics, _ = trained(
        "CartPole-v1",
        actor_critic,
        partial(PPO, lr=2e-3, minibatch_size=256, gamma=0.98, lmbda=0.8, normalize_rewards=True),
        80,
        32,
    )
    assert evaluate("CartPole-v1", policy, episodes=16).returns.mean() > 150
    assert 0 <= metrics["clip_fraction"] < 0.5 and abs(metrics["kl_approx"]) < 0.1 and metrics["entropy"] < 0.69


class Patience(toy_envs.Counter):
    """A low action pays 0.3 and ends it; two high ones pay 1. Only a bootstrapped value finds that."""

    def __init__(self, continuous=False):
        super().__init__()
        self.action_space = spaces.Box(0, 1, (1,)) if continuous else spaces.Discrete(2)

    def step(self, action):
        self.t, self.episode = self.t + 1, 0
        high = bool(action > 0.5)
        return self.observe(), float(self.t == 2) if high else 0.3, self.t == 2 or not high, False, {}

    def observe(self):
        return super().observe() % 100


@pytest.mark.parametrize(
    ("env", "factory", "algorithm"),
    [
        (
            Patience,
            q_network,
            partial(DQN, lr=3e-3, learning_starts=0, updates_per_frame=0.2, target_update_every=20, double=True),
        ),
        (
            partial(Patience, True),
            soft_actor_critic,
            partial(SAC, lr=1e-2, tau=0.1, updates_per_frame=0.25, minibatch_size=64),
        ),
    ],
)
@pytest.mark.slow
def test_dqn_and_sac_learn_to_wait_for_the_larger_reward(env, factory, algorithm):
    policy, _, _ = trained(env, partial(factory, hidden_sizes=[32]), algorithm, 12)
    assert evaluate(env, policy, episodes=2).returns.tolist() == [1, 1]


@pytest.mark.parametrize(("weights", "action"), [((1, 0), 0), ((1, 1), 1), ((4, 1), 0)])
@pytest.mark.slow
def test_each_head_learns_its_component_and_the_weights_drive_the_policy(weights, action):
    policy, _, batch = trained(
        toy_envs.TwoGoals, actor_critic, partial(PPO, lr=3e-3, epochs=4, reward_weights=weights), 20
    )
    assert (batch["action"] == action).float().mean() > 0.95
    expected = torch.tensor([[1.0, 0], [0, 3]])[action]
    torch.testing.assert_close(policy.critic(batch)["state_value"][0, 0], expected, atol=0.2, rtol=0)


def test_advantages_against_numbers_worked_on_paper():
    with make(partial(toy_envs.Counter, 2, True), policy_factory=actor_critic, steps=3, num_workers=0) as collector:
        batch, last = take(collector), collector.policy.value.layers[-1]
    last.weight.data.zero_(), last.bias.data.fill_(4)
    AdvantageEstimator(collector.policy.critic, collector.specs, (), None, None).add_to(batch, gamma=0.5, lmbda=0.5)
    assert batch["advantage"][0, :, 0].tolist() == [-1.25, -1, -1]  # each error is 1 + 0.5 * 4 - 4


def weights_after(**options):
    return trained("Pendulum-v1", actor_critic, partial(PPO, epochs=2, **options), 1)[0].state_dict()


def test_accumulation_changes_nothing_and_mixed_precision_little():
    whole = weights_after()
    torch.testing.assert_close(weights_after(accumulation=3), whole, atol=1e-5, rtol=0)
    torch.testing.assert_close(mixed := weights_after(mixed_precision=True), whole, atol=3e-3, rtol=0)
    assert any((mixed[name] - whole[name]).abs().max() > 1e-5 for name in whole)


@pytest.mark.parametrize("recurrent", [None, "gru"])
def test_the_actor_and_the_critic_share_one_pass_through_the_encoders(recurrent):
    class Unshared(ClipPPOLoss):
        pass

    passes, weights = [], []
    for loss in (ClipPPOLoss, Unshared):
        factory = partial(actor_critic, recurrent=recurrent)
        with make(partial(toy_envs.Pictures, 16), policy_factory=factory, num_workers=0) as collector:
            ppo, batch = PPO(collector.policy, collector.specs, epochs=1, loss=loss, compile=False), take(collector)
        calls = []
        encoder = collector.policy.network.body.encoders[0]
        encoder.register_forward_hook(lambda *_, calls=calls: calls.append(torch.is_grad_enabled()))
        ppo.optimizer = torch.optim.SGD(ppo.loss.parameters())
        ppo.tune("lr", 1.0)
        ppo.update(batch, 0)
        passes.append(sum(calls)), weights.append(list(ppo.loss.parameters()))
    assert passes == [1, 2]
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize("env", [partial(toy_envs.Pictures, 16), "toy_agents:Shifts", "CartPole-v1"])
@pytest.mark.parametrize("recurrent", [None, "lstm"])
def test_values_taken_from_following_rows_are_those_of_the_critic(env, recurrent, monkeypatch):
    with make(env, policy_factory=partial(actor_critic, recurrent=recurrent), num_workers=0, steps=32) as collector:
        ppo, batch = PPO(collector.policy, collector.specs), take(collector)
    assert batch["next", "done"][:, :-1].any()
    for own in (each.advantages for each in ppo._actor_critics):
        expected = own._values(batch["next"])
        with monkeypatch.context() as patch:
            patch.setattr("rollspec.training.algorithms.advantages._MIN_REUSE_BYTES", 0)
            torch.testing.assert_close(own._next_values(batch, own._values(batch)), expected)


def test_gradients_are_clipped_as_torch_clips_them():
    with make("Pendulum-v1", policy_factory=actor_critic, num_workers=0) as collector:
        ppo = PPO(collector.policy, collector.specs, epochs=1, max_grad_norm=0.01)
        ppo.update(take(collector), 0)
    first_moments = torch.cat([state["exp_avg"].flatten() for state in ppo.optimizer.state.values()])
    assert first_moments.norm() == pytest.approx(0.1 * 0.01, rel=1e-3)


def test_schedules_decay_with_the_run():
    _, metrics, _ = trained(
        "CartPole-v1",
        actor_critic,
        partial(PPO, lr=1.0e-3, epochs=1, schedules={"lr": "linear", "clip_epsilon": "cosine"}),
        4,
    )
    assert (metrics["lr"], metrics["clip_epsilon"]) == pytest.approx((2.5e-4, 0.0292893))


def test_rewards_are_scaled_by_the_spread_of_discounted_returns():
    is_init = torch.tensor([[[True], [False], [True], [False]]])
    scaled = RewardScaler().scale(torch.full((1, 4, 1), 8.0), torch.ones(1), is_init, 0.5)
    assert scaled.flatten().tolist() == pytest.approx([4] * 4)  # the returns are 8, 12, 8, 12


def test_another_loss_plugs_in():
    _, metrics, _ = trained("CartPole-v1", actor_critic, partial(PPO, loss=A2CLoss, epochs=1), 1)
    assert "loss_objective" in metrics and "clip_fraction" not in metrics


class Wrapped(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, data):
        return self.inner(data)


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(
    ("env", "factory", "algorithm"),
    [("CartPole-v1", q_network, partial(DQN, target_update_every=3)), ("Pendulum-v1", soft_actor_critic, SAC)],
)
def test_a_replaced_loss_is_trained_exactly_as_the_first_would_be(env, factory, algorithm, wrapped):
    algorithm = partial(algorithm, gamma=0.5, learning_starts=0, updates_per_frame=0.05, minibatch_size=8)
    losses = []

    def build(policy, specs, replace):
        learner, other = algorithm(policy, specs), algorithm(policy, specs, gamma=0.9)
        if replace:
            with pytest.warns(UserWarning, match="gamma of 0.5 replaces the loss's 0.9"):
                learner.loss = Wrapped(other.loss) if wrapped else other.loss
        losses.append(other.loss if replace else learner.loss)
        return learner

    for replace in (False, True):
        trained(env, partial(factory, hidden_sizes=[4]), partial(build, replace=replace), 2)
    first, replaced = map(weights_of, losses)
    assert any(name.startswith("target_") for name in first) and losses[1].value_estimator.gamma == 0.5
    # A target network copies the exploration rate when its updater is made, and never uses it.
    learnt = [name for name in first if not name.endswith("epsilon")]
    torch.testing.assert_close([replaced[name] for name in learnt], [first[name] for name in learnt], rtol=0, atol=0)


def test_a_replaced_loss_needs_no_target_network():
    def build(policy, specs):
        dqn = DQN(policy, specs, learning_starts=0, updates_per_frame=0.05, target_update_every=1, compile=False)
        dqn.loss = DQNLoss(policy.qvalue, action_space="categorical", delay_value=False)
        return dqn

    with pytest.warns(UserWarning, match="nothing to move"):
        assert trained("CartPole-v1", q_network, build, 1)[1]["loss"] > 0


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (partial(PPO, gamma=1.5), "from 0 to 1"),
        (partial(PPO, lr="fast"), "lr must be a number"),
        (partial(PPO, schedules={"lr": "step"}), "linear"),
        (partial(PPO, reward_weights=[1, 2]), "1 components"),
        (DQN, "q_network"),
    ],
)
def test_a_wrong_setting_is_named(algorithm, message):
    with pytest.raises(ValueError, match=message):
        trained("CartPole-v1", actor_critic, algorithm, 1)
