"""Algorithms that rollspec does not ship: a subclass of its base classes, and a class with no base."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
from support import At, make, rows, run, take
from tensordict import TensorDict
from torchrl.objectives import A2CLoss, DQNLoss, SoftUpdate

from rollspec.collectors import MultiSyncCollector
from rollspec.policies import actor_critic, q_network, soft_actor_critic
from rollspec.training import SAC, Algorithm, OffPolicyAlgorithm, load_policy
from rollspec.training.algorithms.targets import TargetWeights

NO_EVALUATION = {"episodes": 0, "final_episodes": 0}
small_q_network = partial(q_network, hidden_sizes=[4])


class DelayedSoftDQN(OffPolicyAlgorithm):
    """Moves its targets at every third update, so a resume is exact only if `num_updates` is saved."""

    def __init__(self, policy, specs):
        loss = DQNLoss(policy.qvalue, action_space="categorical")
        sizes = {"buffer_size": 50, "minibatch_size": 8, "learning_starts": 0, "updates_per_frame": 0.125}
        super().__init__(loss, specs, {"lr": 0.01, "gamma": 0.9}, schedules={"lr": "linear"}, **sizes)
        self.targets = SoftUpdate(loss, tau=0.5)

    def gradient_step(self, minibatch, settings):
        self.optimize(minibatch)
        if self.num_updates % 3 == 0:
            self.targets.step()


class A2C(Algorithm):
    """Its loss builds a value estimator at the first step, so a new one has fewer weights than a checkpoint."""

    def __init__(self, policy, specs):
        loss = A2CLoss(policy.actor, policy.critic)
        super().__init__(loss, {"lr": 0.01}, schedules={"lr": "linear"}, compile=False)

    def learn(self, batch, settings, fraction_done):
        outputs = self.optimize(batch.copy())
        return {"critic": outputs["loss_critic",].item()}


@pytest.mark.parametrize(("factory", "algorithm"), [(small_q_network, DelayedSoftDQN), (actor_critic, A2C)])
def test_a_subclass_gets_schedules_a_small_best_checkpoint_and_an_exact_resume(factory, algorithm):
    options = {"factory": factory, "algorithm": algorithm, "batches": 4}
    options["evaluation"] = {"episodes": 1, "final_episodes": 0}
    run("whole", **options)
    with pytest.raises(ZeroDivisionError):
        run("parts", callbacks=[At(96, lambda: 1 / 0)], **options)
    run("parts", resume=True, **options)

    whole, parts = (load_policy(folder, "latest").state_dict() for folder in ("whole", "parts"))
    torch.testing.assert_close(whole, parts, rtol=0, atol=0)
    assert [float(row["lr"]) for row in rows("parts/metrics.csv")] == [0.01, 0.0075, 0.005, 0.0025]
    if algorithm is DelayedSoftDQN:
        assert torch.load("parts/checkpoints/best.pt")["algorithm"]["replay"].keys() == {"frames"}


def test_sacs_count_of_updates_survives_its_saved_state():
    with make("Pendulum-v1", policy_factory=partial(soft_actor_critic, hidden_sizes=[4]), num_workers=0) as collector:
        build = partial(SAC, collector.policy, collector.specs, learning_starts=0, updates_per_frame=0.25)
        trained = build(compile=False)
        trained.update(take(collector), 0)
        loaded = build()
    loaded.load_state_dict(trained.state_dict())
    assert loaded.num_updates == trained.num_updates == 9


class Counting:
    """Has no base class, and learns nothing."""

    def __init__(self, policy, specs):
        self.settings = {"lr": 1.0}
        self.count = 0

    def update(self, batch, done):
        self.count += 1
        return {"count": self.count, **self.settings}

    def tune(self, name, value):
        self.settings[name] = value

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_a_class_with_no_base_is_tuned_saved_and_shown_to_callbacks_as_it_is():
    class Look:
        def before_training(self, progress):
            assert type(progress.algorithm) is Counting

    edit = At(32, partial(Path("run/tuning.yaml").write_text, "lr: 2"))
    run(algorithm=Counting, batches=2, callbacks=[Look(), edit], evaluation=NO_EVALUATION)
    with pytest.warns(UserWarning, match="still hold"):
        run(algorithm=Counting, batches=3, resume=True, evaluation=NO_EVALUATION)
    found = [(float(row["count"]), float(row["lr"])) for row in rows("run/metrics.csv")]
    assert found == [(1, 1), (2, 2), (3, 2)]


@pytest.mark.parametrize("name", ["target_q", "slow_q"])
def test_a_plain_losss_target_network_is_found_by_its_name_or_else_missed_aloud(name, recwarn):
    loss = torch.nn.ModuleDict({"q": torch.nn.Linear(1, 1), name: torch.nn.Linear(1, 1).requires_grad_(False)})
    TargetWeights(loss).move(1.0)
    is_found = name == "target_q"
    assert torch.equal(loss[name].weight, loss["q"].weight) == is_found
    assert any("nothing to move" in str(warning.message) for warning in recwarn) != is_found


@pytest.mark.parametrize("name", ["target_critic", "q_target"])
def test_a_misnamed_target_network_is_missed_aloud_beside_one_that_is_found(name):
    loss = torch.nn.ModuleDict({key: torch.nn.Linear(1, 1) for key in ["actor", "target_actor", "q", name]})
    with pytest.warns(UserWarning, match=f"does not move {name}") as caught:
        TargetWeights(loss).move(1.0)
    assert len(caught) == 1
    assert torch.equal(loss["target_actor"].weight, loss["actor"].weight)


class UnfrozenTargetLoss(torch.nn.Module):
    def __init__(self, qvalue, detaches):
        super().__init__()
        self.q = qvalue
        self.target_q = copy.deepcopy(qvalue)
        self.detaches = detaches
        self.register_buffer("gamma", torch.tensor(0.99))

    def forward(self, minibatch):
        with torch.set_grad_enabled(not self.detaches):
            target = 1 + self.target_q(minibatch["next"].copy())["action_value"]
        return TensorDict(loss=(self.q(minibatch.copy())["action_value"] - target).square().mean())


@pytest.mark.parametrize("detaches", [True, False])
def test_an_unfrozen_target_network_is_warned_of_only_if_the_optimiser_trains_it(detaches, recwarn):
    class QLearning(OffPolicyAlgorithm):
        def gradient_step(self, minibatch, settings):
            self.optimize(minibatch)

    with MultiSyncCollector(
        "CartPole-v1", policy_factory=small_q_network, frames_per_batch=8, num_workers=0
    ) as collector:
        loss = UnfrozenTargetLoss(collector.policy.qvalue, detaches)
        algorithm = QLearning(loss, collector.specs, {"lr": 0.1, "gamma": 0.99}, learning_starts=0, minibatch_size=4)
        algorithm.update(collector.next(), 0)
    assert any("is training target_q" in str(warning.message) for warning in recwarn) != detaches
