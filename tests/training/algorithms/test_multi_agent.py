"""IPPO and MAPPO."""

import copy
import json
from functools import partial

import pytest
import torch
from support import make, rows, run, take
from torchrl.modules import set_recurrent_mode

from rollspec.cli import main
from rollspec.collectors import evaluate
from rollspec.policies import actor_critic
from rollspec.training import PPO, export_policy, load_policy
from rollspec.training.algorithms.advantages import AdvantageEstimator

SHIFTS = "toy_agents:Shifts"
pytestmark = pytest.mark.filterwarnings("error:.*runs plainly")
KINDS = {
    "ippo": {},
    "mappo": {"central_critic": True, "share_weights": False, "normalize_observations": True},
    "recurrent": {"recurrent": "lstm", "previous_action": True, "recurrent_size": 4},
}


def collected(**options):
    with make(SHIFTS, policy_factory=partial(actor_critic, **options), num_workers=0) as collector:
        return collector.policy, collector.specs, take(collector)


@pytest.mark.parametrize("kind", KINDS)
def test_the_loss_sees_the_policy_that_acted(kind):
    policy, specs, batch = collected(**KINDS[kind])
    with set_recurrent_mode(kind == "recurrent"):
        for group, (actor, critic) in policy.groups.items():
            log_prob = actor.get_dist(batch.copy()).log_prob(batch[group, "action"])
            torch.testing.assert_close(log_prob, batch[group, "action_log_prob"])
            assert critic(batch.copy())[group, "state_value"].shape == (*batch[group].shape, 1)
    export_policy(policy, specs, "team.pt2")


def test_weights_are_shared_and_a_critic_is_central_as_asked():
    for options, expected in [({}, True), (KINDS["mappo"], False)]:
        policy, _, batch = collected(**options)
        batch["red", "observation"] = torch.ones(3, 12, 3, 2)
        critic, logits = policy.groups["red"].critic, policy(batch.copy())["red", "logits"]
        assert torch.allclose(logits[..., 0, :], logits[..., 1, :]) == expected
        values = [critic(batch.copy().set("state", batch["state"] + shift))["red", "state_value"] for shift in (0, 1)]
        assert torch.allclose(*values) == expected


def test_an_absent_agent_adds_nothing():
    policy, specs, batch = collected(normalize_observations=True)
    policy.update_normalization(batch)
    absent, altered, found = ~batch["red", "mask"], batch.clone(), []
    for key in [("red", "observation"), ("next", "red", "observation"), ("next", "red", "reward")]:
        altered[key][absent] += 7
    altered["red", "action"][absent] = 1 - altered["red", "action"][absent]
    for data in (batch, altered):
        torch.manual_seed(0)
        ppo = PPO(
            own := copy.deepcopy(policy), specs, epochs=2, minibatch_size=18, entropy_coeff=0.1, normalize_rewards=True
        )
        found.append([{k: v for k, v in ppo.update(data, 0).items() if k.startswith("loss")}, own.state_dict()])
    torch.testing.assert_close(*found)
    assert not torch.equal(*(each.network.groups[0].members[0].mlp.layers[0].weight for each in (own, policy)))


def test_each_agent_bootstraps_by_its_own_flags():
    policy, specs, batch = collected()
    last = policy.groups["red"].critic.values[0].layers[-1]
    last.weight.data.zero_(), last.bias.data.fill_(8)
    batch["next", "red", "reward"].fill_(1)
    AdvantageEstimator(policy.groups["red"].critic, specs, ("red",), None, None).add_to(batch, gamma=0.5, lmbda=1.0)
    targets = batch["red", "value_target"][0, :6, :, 0].T
    assert targets[0, :2].tolist() == [3.5, 5]  # truncated
    assert targets[1, :4].tolist() == [1.875, 1.75, 1.5, 1]
    assert targets[2, 2:5].tolist() == [1.75, 1.5, 1]


@pytest.mark.slow
def test_a_team_learns_resumes_exactly_and_reports_each_groups_return(capsys, monkeypatch):
    options = {"env": SHIFTS, "factory": partial(actor_critic, central_critic=True), "checkpoint_every": 160}
    options["algorithm"] = partial(PPO, lr=0.01, epochs=4, gamma=0.5, normalize_rewards=True)
    summary = run("whole", batches=15, **options)
    assert (summary["eval_return_red_mean"], summary["eval_return_blue_mean"]) == (9, 15)
    assert {"return_red", "return_blue"} <= set(rows("whole/episodes.csv")[0])
    assert {"return_red_mean", "loss_objective_blue"} <= set(rows("whole/metrics.csv")[-1])
    run("parts", batches=5, **options), run("parts", batches=15, resume=True, **options)
    torch.testing.assert_close(*(load_policy(r, "latest").state_dict() for r in ("whole", "parts")), rtol=0, atol=0)
    main(["eval", "whole", "--episodes", "20", "--random-group", "red", "--json"])
    found = json.loads(capsys.readouterr().out)["statistics"]
    assert found["return_red"]["mean"] < 7 and found["return_blue"]["mean"] == 15
    with pytest.raises(ValueError, match="no group 'green'"):
        evaluate(SHIFTS, None, random_groups=["green"])
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    main(["watch", "whole", "--episodes", "1"])
    assert "return 24 in 6 steps" in capsys.readouterr().out
