from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import assume, given, settings
from support import collect, make, python, script, take
from tensordict import TensorDict
from torchrl.envs import ExplorationType, GymEnv, InitTracker, TransformedEnv, set_exploration_type
from torchrl.modules import set_recurrent_mode
from torchrl.objectives import ClipPPOLoss
from toy_envs import Echo, Masked, Pictures, box
from toy_spaces import LISTED, nested_spaces

from rollspec.policies import actor_critic, q_network, soft_actor_critic
from rollspec.policies.networks.encoders import image_axes
from rollspec.policies.networks.recurrent import GRUCore, LSTMCore
from rollspec.specs import EnvSpecs, SpecRegistry
from rollspec.specs.env_specs import leaves_of

FLAT = [name for name, space in LISTED.items() if not isinstance(space, spaces.Dict | spaces.Tuple)]


def scrambled(specs, factory=actor_critic, **options):
    policy = factory(specs, **options)
    for parameter in policy.parameters():
        parameter.data.add_(torch.randn_like(parameter) * 0.1)
    return policy


@pytest.mark.parametrize(
    "env", [*(partial(Echo, LISTED[name]) for name in FLAT), Pictures, partial(Pictures, 9), Masked]
)
def test_the_actor_gives_the_log_probability_that_was_collected(env):
    with make(env, policy_factory=partial(scrambled, previous_action=True), num_workers=0) as collector:
        batch = take(collector)
        actor = collector.policy.actor
    log_prob = actor.get_dist(batch.copy()).log_prob(batch["action"])
    torch.testing.assert_close(log_prob, batch["action_log_prob"], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("factory", "space"),
    [
        *((actor_critic, LISTED[name]) for name in ("discrete start", "multi 2 3", "binary 2d", "float16")),
        (soft_actor_critic, spaces.Box(1, 3, (2,))),
    ],
)
def test_samples_follow_the_distribution_that_losses_use(factory, space):
    torch.manual_seed(0)
    policy = scrambled(EnvSpecs(box(2), space), factory, hidden_sizes=[16])
    data = TensorDict({"observation": torch.ones(20_000, 2)}, [20_000])
    ours = policy(data.copy())["action"].float()
    theirs = policy.actor.get_dist(data).sample().float()
    torch.testing.assert_close(torch.std_mean(ours, 0), torch.std_mean(theirs, 0), rtol=0, atol=0.04)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        assert len(policy(data.copy())["action"].unique(dim=0)) == 1


@settings(max_examples=25)
@given(nested_spaces)
def test_any_observation_with_numbers_has_an_encoder(space):
    specs = EnvSpecs(space, spaces.Discrete(3))
    assume(any(leaf.kind != "text" for leaf in leaves_of(specs).observation))
    policy = actor_critic(specs)
    data = specs.observation_spec.expand(2, 5).rand()
    assert policy(data)["action"].shape == (2, 5) and policy.critic(data)["state_value"].shape == (2, 5, 1)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((4, 84, 84), (1, 2)),
        ((210, 160, 3), (0, 1)),
        ((8, 8, 111), (0, 1)),
        ((4, 84, 84, 3), (1, 2)),
        ((84, 84), (0, 1)),
        ((4, 4), None),
    ],
)
def test_which_axes_are_an_images(shape, axes):
    assert (
        image_axes(leaves_of(EnvSpecs(spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(2))).observation[0]) == axes
    )


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_unrolling_repeats_the_collected_steps(mode, kind):
    with make(
        "CartPole-v1",
        policy_factory=partial(scrambled, recurrent=kind, previous_action=True),
        init_random_frames=36,
        **mode,
    ) as collector:
        batch = take(collector, 4)
        policy = collector.policy
    assert batch["is_init"][:, 1:].any() and torch.equal(batch["next", "previous_action"].argmax(-1), batch["action"])
    first_states = batch.clone()
    for key in [key for key in batch.keys() if key.startswith("recurrent")]:  # noqa: SIM118
        first_states[key].zero_()
    with set_recurrent_mode(True):
        policy.actor.get_dist(first_states)
    torch.testing.assert_close(first_states["logits"], batch["logits"], atol=1e-5, rtol=0)


def test_the_cells_equal_torchs():
    features = torch.randn(5, 3)
    state = [torch.randn(5, 4), torch.randn(5, 4)]
    gru = GRUCore(3, 4)
    lstm = LSTMCore(3, 4)
    for ours, theirs, order in [
        (gru, torch.nn.GRUCell(3, 4), [0, 1, 2]),
        (lstm, torch.nn.LSTMCell(3, 4), [0, 1, 3, 2]),
    ]:
        for name, layer in [("ih", ours.input), ("hh", ours.hidden)]:
            for part in ("weight", "bias"):
                getattr(layer, part).data = (
                    getattr(theirs, f"{part}_{name}").data.unflatten(0, (-1, 4))[order].flatten(0, 1)
                )
        expected = (theirs(features, state[0]),) if ours is gru else theirs(features, state)
        next_state = ours(features, dict(zip(ours.state_keys, state, strict=False)))
        torch.testing.assert_close(tuple(next_state[key] for key in ours.state_keys), expected)


@pytest.mark.slow
def test_statistics_are_frozen_while_collecting_shared_with_the_loss_and_saved(mode):
    factory = partial(scrambled, normalize_observations=True)
    with make("Pendulum-v1", policy_factory=factory, **mode) as collector:
        policy = collector.policy
        loss = ClipPPOLoss(policy.actor, policy.critic)
        seen = []
        for _ in range(3):
            batch = take(collector)
            seen.append(batch)
            outputs = loss(batch.copy().update(dict.fromkeys(("advantage", "value_target"), batch["next", "reward"])))
            assert outputs["max_ratio"] == pytest.approx(1, abs=1e-4)
            policy.update_normalization(batch)
    normalizer = policy.network.body.encoders[0].normalizer
    expected = torch.var_mean(torch.cat(seen)["observation"], (0, 1), correction=0)
    torch.testing.assert_close((normalizer.variance, normalizer.mean), expected)
    if mode["num_workers"] == 0:
        torch.save([policy.state_dict(), batch["observation"], policy(batch)["loc"]], "saved.pt")
        source = """
        import torch
        from tensordict import TensorDict
        from rollspec.policies import actor_critic
        from rollspec.specs import SpecRegistry
        weights, observation, loc = torch.load("saved.pt", weights_only=True)
        policy = actor_critic(SpecRegistry().lookup("Pendulum-v1"), normalize_observations=True)
        policy.load_state_dict(weights)
        print(torch.equal(policy(TensorDict({"observation": observation}))["loc"], loc))
        """
        assert python(script(source), warm=True).stdout == "True\n"


def test_epsilon_greedy_explores_only_legal_actions():
    batch = collect(Masked, policy_factory=partial(q_network, epsilon=0.5), steps=300, num_workers=0)
    expected = 0.5 + 0.5 * (1 / batch["action_mask"].sum(-1)).mean()
    assert (batch["action"] == batch["action_value"].argmax(-1)).float().mean().item() == pytest.approx(
        float(expected), abs=0.05
    )


def test_a_mask_can_be_ignored():
    batch = collect("Taxi-v4", policy_factory=partial(actor_critic, masked=False), num_workers=0)
    assert not batch["action_mask"].gather(-1, batch["action"][..., None]).all()


def test_the_policy_runs_in_a_torchrl_rollout():
    policy = actor_critic(SpecRegistry().get("CartPole-v1"), recurrent="gru")
    env = TransformedEnv(GymEnv("CartPole-v1", categorical_action_encoding=True), InitTracker())
    with torch.no_grad():
        rollout = env.append_transform(policy.make_tensordict_primer()).rollout(5, policy)
    assert torch.equal(rollout["recurrent_state"][1:], rollout["next", "recurrent_state"][:-1])


@pytest.mark.parametrize(
    ("factory", "action", "message"),
    [
        (actor_critic, LISTED["mixed"], "several parts"),
        (partial(actor_critic, recurrent="rnn"), LISTED["scalar"], "'lstm', 'gru'"),
        (partial(actor_critic, hidden_sizes=64), LISTED["scalar"], "must be a list"),
        (q_network, LISTED["scalar"], "one discrete action"),
        (soft_actor_critic, LISTED["half infinite"], "bounded"),
    ],
)
def test_what_a_factory_cannot_build_it_says(factory, action, message):
    with pytest.raises(ValueError, match=message):
        factory(EnvSpecs(box(1), action))


@pytest.mark.parametrize("recurrent", ["gru", "lstm"])
def test_a_flat_batch_carries_recurrent_state_only_through_rows_that_follow_each_other(recurrent):
    policy = scrambled(SpecRegistry().get("CartPole-v1"), recurrent=recurrent)
    flat = collect("CartPole-v1", policy, num_workers=0, steps=6).reshape(-1)
    shuffled = flat[torch.randperm(18)]
    slices = flat[[1, 2, 3, 8, 9, 10]]
    slices["observation"].requires_grad_()
    for rows in (shuffled, shuffled.exclude("next"), slices):
        with set_recurrent_mode(True):
            log_prob = policy.actor.get_dist(rows).log_prob(rows["action"])
        torch.testing.assert_close(log_prob, rows["action_log_prob"], atol=1e-4, rtol=1e-4)
    (gradient,) = torch.autograd.grad(log_prob[-1], slices["observation"])
    assert gradient.any(-1).tolist() == [False] * 3 + [True] * 3


def test_a_factory_names_what_it_was_wrongly_given():
    with pytest.raises(TypeError, match="built from specs"):
        actor_critic("CartPole-v1")
    with pytest.raises(ValueError, match="recurrent_size"):
        actor_critic(SpecRegistry().get("CartPole-v1"), recurrent="gru", recurrent_size=0)
