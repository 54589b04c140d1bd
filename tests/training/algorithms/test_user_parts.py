"""What a user gives to an algorithm is used, or named in a message."""

import collections
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from support import At, make, rows, run, take
from torchrl.objectives import A2CLoss, ClipPPOLoss, DQNLoss, SACLoss

from rollspec.policies import actor_critic, q_network, soft_actor_critic
from rollspec.training import DQN, PPO, SAC

NO_EVALUATION = {"episodes": 0, "final_episodes": 0}
pytestmark = pytest.mark.filterwarnings("error:.*(algorithm's|loss has|no effect)")


class Summing:
    """Has no base class, and keeps its state in NumPy."""

    def __init__(self, policy, specs):
        self.settings = {"lr": 1.0}
        self.state = {"sums": np.zeros(2, np.int16), "more": [(np.float32(2), torch.Size([3]))]}

    def update(self, batch, done):
        self.state["sums"] += np.int16([1, 2])
        return {"sum": self.state["sums"][1]}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        assert state["sums"].dtype == np.int16 and state["more"] == [(2, (3,))]
        assert [type(value) for value in state["more"][0]] == [np.float32, torch.Size]
        self.state = state


def test_numpy_values_in_an_algorithms_state_are_saved():
    run(algorithm=Summing, batches=2, evaluation=NO_EVALUATION)
    run(algorithm=Summing, batches=3, resume=True, evaluation=NO_EVALUATION)
    assert [float(row["sum"]) for row in rows("run/metrics.csv")] == [2, 4, 6]


def test_state_that_no_checkpoint_could_hold_is_refused_before_the_first_batch():
    def build(policy, specs):
        algorithm = Summing(policy, specs)
        algorithm.state["more"].append(collections.deque())
        return algorithm

    with pytest.raises(TypeError, match=r"state_dict\(\)\['more'\]\[1\] is a deque"):
        run(algorithm=build)
    assert not Path("run/metrics.csv").exists()


def test_a_class_that_cannot_be_saved_is_refused_before_the_first_batch():
    class Unsaved:
        def __init__(self, policy, specs):
            self.update = None

    with pytest.raises(TypeError, match="Unsaved has no state_dict"):
        run(algorithm=Unsaved)


def test_a_live_edit_of_an_algorithm_that_has_no_tune_gets_a_warning():
    edit = At(32, partial(Path("run/tuning.yaml").write_text, "lr: 2"))
    with pytest.warns(UserWarning, match=r"'lr' cannot be tuned.*tune\(name, value\)"):
        assert run(algorithm=Summing, batches=3, callbacks=[edit], evaluation=NO_EVALUATION)["frames"] == 96


def built(env="CartPole-v1", factory=actor_critic):
    with make(env, policy_factory=partial(factory, hidden_sizes=[4]), num_workers=0) as collector:
        return collector.policy, collector.specs, take(collector)


quick_ppo = partial(PPO, epochs=1, compile=False)


def test_the_default_optimiser_has_no_weight_decay_of_its_own():
    policy, specs, batch = built()
    ppo = quick_ppo(policy, specs)
    assert ppo.update(batch, 0)["weight_decay"] == ppo.optimizer.param_groups[0]["weight_decay"] == 0


def test_a_replaced_optimisers_weight_decay_is_obeyed_and_logged():
    policy, specs, batch = built()
    ppo = quick_ppo(policy, specs, lr=0.5, max_grad_norm=1e-12)
    ppo.optimizer = torch.optim.SGD(policy.parameters(), lr=0.5, weight_decay=0.5)
    before = policy.value.layers[0].weight.detach().clone()
    assert ppo.update(batch, 0)["weight_decay"] == 0.5
    torch.testing.assert_close(policy.value.layers[0].weight, 0.75 * before)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (partial(torch.optim.SGD, lr=0.5, weight_decay=0.25), "replaced the lr that you"),
        (partial(torch.optim.SGD, lr=0.01, weight_decay=0.5), "replaced the weight_decay that you"),
        (partial(torch.optim.Rprop, lr=0.01), "Rprop has no weight_decay"),
    ],
)
def test_a_setting_that_conflicts_with_a_replaced_optimiser_is_named(optimizer, message):
    policy, specs, batch = built()
    ppo = quick_ppo(policy, specs, lr=0.01, weight_decay=0.25)
    ppo.optimizer = optimizer(policy.parameters())
    with pytest.warns(UserWarning, match=message):
        assert ppo.update(batch, 0)["lr"] == 0.01


@pytest.mark.parametrize("replace", [False, True])
def test_a_torch_scheduler_is_obeyed_and_logged_also_after_a_resume(replace):
    policy, specs, batch = built()

    def build():
        ppo = quick_ppo(policy, specs, lr=0.04)
        if replace:
            ppo.optimizer = torch.optim.SGD(policy.parameters(), lr=0.04)
        return ppo, torch.optim.lr_scheduler.LambdaLR(ppo.optimizer, lambda count: (count + 1) / 4)

    ppo, scheduler = build()
    rates = []
    for _ in range(2):
        rates.append(ppo.update(batch, 0)["lr"])
        scheduler.step()
    resumed, _ = build()
    resumed.load_state_dict(ppo.state_dict())
    assert [*rates, resumed.update(batch, 0)["lr"]] == [0.01, 0.02, 0.03]


def test_a_torch_scheduler_beside_a_schedule_gets_a_warning():
    policy, specs, batch = built()
    ppo = quick_ppo(policy, specs, lr=0.04, schedules={"lr": "linear"})
    scheduler = torch.optim.lr_scheduler.ExponentialLR(ppo.optimizer, 0.1)
    ppo.update(batch, 0)
    scheduler.step()
    with pytest.warns(UserWarning, match="torch scheduler"):
        assert ppo.update(batch, 0.5)["lr"] == 0.02


def test_an_optimiser_that_replaces_a_loaded_one_gets_a_warning():
    policy, specs, _ = built()
    ppo = quick_ppo(policy, specs)
    ppo.load_state_dict(ppo.state_dict())
    with pytest.warns(UserWarning, match="optimizer was replaced after its checkpoint"):
        ppo.optimizer = torch.optim.SGD(policy.parameters())


def test_a_loss_replaced_in_the_step_gets_gamma_and_target_updates():
    policy, specs, batch = built(factory=q_network)
    options = {"learning_starts": 0, "updates_per_frame": 0.1, "target_update_every": 1, "compile": False}
    dqn = DQN(policy, specs, gamma=0.5, lr=0.1, **options)
    loss = dqn.step.loss = DQNLoss(policy.qvalue, action_space="categorical")
    dqn.update(batch, 0)
    assert loss.value_estimator.gamma == 0.5
    targets = loss.target_value_network_params
    trained = [(key, value) for key, value in loss.value_network_params.items(True, True) if value.requires_grad]
    assert trained and all((targets[key] == value).all() for key, value in trained)


def test_a_loss_with_parameters_that_the_users_optimiser_lacks_gets_a_warning():
    policy, specs, _ = built("Pendulum-v1", soft_actor_critic)
    sac = SAC(policy, specs)
    sac.optimizer = torch.optim.Adam(sac.loss.parameters())
    with pytest.warns(UserWarning, match="parameters that your Adam lacks"):
        sac.loss = SACLoss(policy.actor, policy.qvalues, action_spec=specs.action_spec)


def test_a_coefficient_of_ppos_replaced_loss_is_named_when_the_setting_overwrites_it():
    policy, specs, _ = built()
    ppo = quick_ppo(policy, specs)
    with pytest.warns(UserWarning, match="entropy_coeff of 0 replaces the loss's 0.05"):
        ppo.loss = ClipPPOLoss(policy.actor, policy.critic, entropy_coeff=0.05, critic_coeff=0.5)


def test_ppos_replaced_loss_may_be_of_another_kind_and_read_any_key():
    class ReadsRewards(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, data):
            return self.inner(data).set("reward", data["next", "reward"].mean())

    policy, specs, batch = built()
    ppo = quick_ppo(policy, specs)
    ppo.loss = ReadsRewards(A2CLoss(policy.actor, policy.critic, entropy_coeff=0.0, critic_coeff=0.5))
    ppo.tune("critic_coeff", 0.25)
    metrics = ppo.update(batch, 0)
    assert metrics["reward"] == 1 and "clip_epsilon" not in metrics and ppo.loss.inner.critic_coeff == 0.25


def test_an_option_that_can_have_no_effect_is_named():
    policy, specs, _ = built()
    with pytest.warns(UserWarning, match="sequence_length has no effect"):
        PPO(policy, specs, sequence_length=4)
    with pytest.warns(UserWarning, match="double=True has no effect"):
        DQN(q_network(specs), specs, double=True, loss=lambda qvalue: DQNLoss(qvalue, action_space="categorical"))


def test_a_sequence_length_that_does_not_fit_the_batch_is_refused_before_the_first_batch():
    with pytest.raises(ValueError, match="sequence_length=3 does not divide the 8 steps"):
        run(factory=partial(actor_critic, recurrent="gru"), algorithm=partial(PPO, sequence_length=3))
    assert not Path("run/metrics.csv").exists()
