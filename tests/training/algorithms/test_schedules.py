"""Schedules and PPO's `target_kl`."""

from functools import partial

import pytest
from support import make, take
from torchrl.objectives import A2CLoss

from rollspec.policies import actor_critic
from rollspec.training import PPO
from rollspec.training.algorithms.schedules import apply_schedules, parse_schedules


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"kind": "linear", "end": 2}, [10, 9.2, 8.4, 5.2, 2]),
        ({"kind": "linear", "warmup": 0.2, "end": 2}, [0, 5, 10, 6, 2]),
        ({"kind": "cosine", "warmup": 0.2, "end": 20}, [0, 5, 10, 15, 20]),
        ({"kind": "constant", "warmup": 0.2}, [0, 5, 10, 10, 10]),
        (lambda done: 1 if done < 0.5 else 0.1, [10, 10, 10, 1, 1]),
    ],
)
def test_schedules_against_numbers_worked_on_paper(schedule, expected):
    schedules = parse_schedules({"lr": schedule}, {"lr": 10})
    found = [apply_schedules({"lr": 10}, schedules, done)["lr"] for done in (0, 0.1, 0.2, 0.6, 1)]
    assert found == pytest.approx(expected)


@pytest.mark.parametrize(
    ("schedules", "message"),
    [
        ({"rate": "linear"}, "not among the settings"),
        ({"gamma": {"kind": "linear", "warm_up": 0.1}}, "perhaps a warmup"),
        ({"gamma": {"warmup": 0.1}}, "such a kind"),
        ({"gamma": {"kind": "linear", "warmup": 1000}}, "a share of the run"),
        ({"gamma": {"kind": "linear", "warmup": 1}}, "less than 1"),
        ({"gamma": {"kind": "linear", "end": 2}}, "gamma must be a number from 0 to 1"),
        ({"gamma": {"kind": "constant", "end": 0.5}}, "has no end"),
        ({"gamma": lambda done: 1 + done}, r"schedule of gamma returned 1.15 at 0.15"),
        ({"gamma": lambda done: None}, "returned None"),
    ],
)
def test_a_wrong_schedule_is_refused_at_the_start(schedules, message):
    with pytest.raises(ValueError, match=message):
        parse_schedules(schedules, {"gamma": 0.9})


@pytest.mark.parametrize("env", ["Pendulum-v1", "toy_agents:Shifts"])
def test_target_kl_ends_the_epochs_after_the_first_that_passes_it(env):
    kls = []

    class Watched(PPO):
        def optimize(self, minibatch, **options):
            outputs = super().optimize(minibatch, **options)
            kls.append(max(value.item() for key, value in outputs.items() if key[0].startswith("kl_approx")))
            return outputs

    with make(env, policy_factory=partial(actor_critic, hidden_sizes=[8]), num_workers=0) as collector:
        options = {"lr": 0.02, "minibatch_size": 999, "epochs": 30, "clip_epsilon": 1, "compile": False}
        metrics = Watched(collector.policy, collector.specs, target_kl=0.03, **options).update(take(collector), 0)
    assert 1 < metrics["epochs"] == len(kls) < 30 and max(kls[:-1]) <= 0.03 < kls[-1]


def test_target_kl_is_refused_for_a_loss_that_reports_no_kl():
    with make("CartPole-v1", policy_factory=actor_critic, num_workers=0) as collector:
        policy, specs = collector.policy, collector.specs
    with pytest.raises(ValueError, match="target_kl needs a loss that has kl_approx"):
        PPO(policy, specs, target_kl=0.01, loss=A2CLoss)
