"""The factories' `encoder` option, without training."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch
import toy_envs
from gymnasium import spaces
from support import assert_same, collect, make, take
from torch import nn
from torchrl.modules import set_recurrent_mode
from toy_encoders import Noisy, Pixels, Small, Words
from toy_envs import box

from rollspec.collectors import PolicyRunner
from rollspec.policies import actor_critic, q_network, soft_actor_critic
from rollspec.specs import EnvSpecs, SpecRegistry

MIXED = spaces.Dict(
    picture=spaces.Box(0, 255, (6, 6, 3), np.uint8),
    level=spaces.Discrete(3, start=2),
    pair=spaces.Tuple([spaces.Box(-9, 9, (2,), np.float64), spaces.MultiBinary(2)]),
    note=spaces.Text(3),
)
VECTOR = EnvSpecs(box(2), spaces.Discrete(3))


class Sampled(toy_envs.Counter):
    def __init__(self):
        super().__init__(5)
        self.observation_space = MIXED

    def observe(self):
        return MIXED.sample()


class Spy(nn.Module):
    def __init__(self, space, forward=lambda x: torch.ones(len(x["level"]), 2)):
        super().__init__()
        self.space, self.compute, self.seen = space, forward, None

    def forward(self, observation):
        self.seen = observation
        return self.compute(observation)


def users_modules(network):
    return [encoder.module for encoder in network.body.user_encoders]


@pytest.mark.parametrize("normalize", [False, True])
def test_an_encoder_gets_one_batch_dimension_of_the_space_that_it_was_built_with(normalize):
    factory = partial(actor_critic, encoder=Spy, normalize_observations=normalize)
    with make(Sampled, policy_factory=factory, num_workers=0) as collector:
        batch, policy = take(collector), collector.policy
    policy.update_normalization(batch)
    assert policy.critic(batch)["state_value"].shape == (3, 12, 1)

    (spy,) = users_modules(policy.network)
    pair = spaces.Tuple([spaces.Box(-10, 10, (2,)) if normalize else spaces.Box(-9, 9, (2,)), spaces.MultiBinary(2)])
    assert spy.space == spaces.Dict(picture=MIXED["picture"], level=spaces.Discrete(3), pair=pair)
    assert torch.equal(spy.seen["picture"], batch["observation", "picture"].flatten(0, 1))
    assert torch.equal(spy.seen["level"], batch["observation", "level"].flatten())
    numbers, flags = spy.seen["pair"]
    raw = batch["observation", "pair", "0"].flatten(0, 1)
    torch.testing.assert_close(numbers, (raw - raw.mean(0)) / raw.std(0, correction=0) if normalize else raw)
    assert flags.shape == (36, 2)


def test_encoders_by_key_leave_the_rest_to_the_built_in_ones_in_whatever_order_they_are_named():
    specs = EnvSpecs(MIXED, spaces.Discrete(2))
    for encoder in (
        {"picture": Pixels, "level": Words},
        {"observation.level": "toy_encoders.Words", "picture": Pixels},
    ):
        network = q_network(specs, encoder=encoder).network
        kinds = {"picture": Pixels, "level": Words}
        assert [type(module) for module in users_modules(network)] == [kinds[key] for key in MIXED if key in kinds]
        assert network.body.output_size == 2 * 4 * 4 + 4 + 2 + 2


@pytest.mark.parametrize("recurrent", [None, "lstm"])
@pytest.mark.parametrize(
    ("env", "encoder"),
    [(toy_envs.Masked, Small), (Sampled, {"picture": Pixels}), ("toy_agents:Shifts", {"x": Small})],
)
def test_the_loss_sees_the_policy_that_acted(env, encoder, recurrent):
    factory = partial(actor_critic, encoder=encoder, recurrent=recurrent, previous_action=True)
    with make(env, policy_factory=factory, num_workers=0) as collector:
        batch, policy = take(collector), collector.policy
    assert policy.acting_network() is policy.network
    actor, outputs = (policy.groups["blue"].actor, batch["blue"]) if isinstance(env, str) else (policy.actor, batch)
    with set_recurrent_mode(True):
        log_prob = actor.get_dist(batch.copy()).log_prob(outputs["action"])
    torch.testing.assert_close(log_prob, outputs["action_log_prob"])
    log_prob.sum().backward()
    (encoder,) = [module for module in policy.modules() if isinstance(module, Small | Pixels)]
    assert any(parameter.grad.any() for parameter in encoder.parameters())


def test_each_agent_or_group_gets_an_encoder_and_a_central_critic_only_by_key():
    specs = SpecRegistry().get("toy_agents:Shifts")

    def spaces_of(**options):
        encoder = partial(Spy, forward=lambda x: x if torch.is_tensor(x) else x["x"])
        policy = actor_critic(specs, encoder={options.pop("key"): encoder} if "key" in options else encoder, **options)
        return [module.space for module in policy.modules() if isinstance(module, Spy)]

    assert len(spaces_of(central_critic=True)) == 2
    assert len(spaces_of(share_weights=False)) == 4
    assert [space.shape for space in spaces_of(key="state", central_critic=True)] == [(2,), (2,)]
    with pytest.raises(ValueError, match="encoder has the key 'state'"):
        spaces_of(key="state")


def test_acting_uses_neither_dropout_nor_the_other_rows_and_moves_no_statistics():
    policy = q_network(VECTOR, encoder=Noisy, epsilon=0.0)
    before = pickle.dumps({name: tensor.tolist() for name, tensor in policy.state_dict().items()})
    alone = collect("toy_envs:Walk", policy, num_envs=1, num_workers=0)
    for mode in ({"num_workers": 0}, {"num_workers": 2, "inference": "workers"}):
        together = collect("toy_envs:Walk", policy, **mode)
        torch.testing.assert_close(together["action_value"][:1], alone["action_value"])
    assert before == pickle.dumps({name: tensor.tolist() for name, tensor in policy.state_dict().items()})

    first, second = (policy.qvalue(together.copy())["action_value"] for _ in range(2))
    assert not torch.equal(first, second)
    assert users_modules(policy.network)[0][1].num_batches_tracked == 2


def test_an_encoder_may_write_to_its_input():
    policy = actor_critic(VECTOR, encoder=partial(Spy, forward=lambda x: x.zero_()))
    assert collect("toy_envs:Walk", policy, num_workers=0)["observation"].all()


def test_a_tensor_that_an_encoder_keeps_from_acting_can_be_trained_with():
    class Caching(nn.Linear):
        def __init__(self, space):
            super().__init__(2, 2)
            self.scales = {}

        def forward(self, x):
            return super().forward(x) * self.scales.setdefault(len(x), torch.full((len(x), 1), 2.0))

    policy = actor_critic(VECTOR, encoder=Caching)
    batch = collect("toy_envs:Walk", policy, num_envs=5, num_workers=0)
    policy.critic(batch[:, 0])["state_value"].sum().backward()
    assert users_modules(policy.network)[0].weight.grad.any()


def test_lazy_layers_get_their_weights_from_the_seed():
    factory = partial(actor_critic, encoder=Noisy)
    assert_same(*(collect("toy_envs:Walk", policy_factory=factory, num_workers=0) for _ in range(2)))


def test_sacs_actor_and_critics_have_an_encoder_each():
    specs = EnvSpecs(box(2), spaces.Box(-1, 1, (1,)))
    policy = soft_actor_critic(specs, encoder=partial(Small, width=5))
    modules = [users_modules(part)[0] for part in (policy.network, *policy.qvalues)]
    assert len({module[1].weight.sum().item() for module in modules}) == 3
    assert PolicyRunner(policy, specs).act(np.zeros((1, 2), np.float32)).shape == (1, 1)


def returning(forward):
    return partial(Spy, forward=forward)


@pytest.mark.parametrize("factory", [actor_critic, q_network])
@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        (Small(box(2)), "Small that is already built"),
        ({"observation": Small(box(2))}, "already built"),
        (7, "must be a class that takes a space"),
        ("toy_encoders.Absent", "cannot import toy_encoders.Absent"),
        ("my file.py", "cannot import my file.py"),
        (nn.Linear, r"cannot be built as Linear\(space\)"),
        (lambda space: torch.relu, "must give an nn.Module"),
        (Pixels, "failed on a batch of 3 from Box"),
        (returning(lambda x: (x, x)), "not a tuple"),
        (returning(lambda x: x[:, None]), r"returned shape \(3, 1, 2\)"),
        (returning(lambda x: x.reshape(1, -1)), r"returned shape \(1, 6\)"),
        (returning(lambda x: x.squeeze()), r"returned shape \(2,\) for a batch of 1"),
        (returning(lambda x: x @ x.T), "depends on the size of the batch"),
        ({"image": Pixels}, r"key 'image', but the policy reads only \['observation'\]"),
    ],
)
def test_a_wrong_encoder_is_refused_when_the_policy_is_built(factory, encoder, message):
    with pytest.raises((TypeError, ValueError), match=message):
        factory(VECTOR, encoder=encoder)


def test_keys_that_overlap_or_are_not_read_are_refused_and_so_is_score_rows():
    specs = EnvSpecs(MIXED, spaces.Discrete(2))
    with pytest.raises(ValueError, match="overlaps"):
        actor_critic(specs, encoder={"pair": Small, "pair.0": Small})
    with pytest.raises(ValueError, match="key 'picture'"):
        actor_critic(specs, encoder={"picture": Pixels}, in_keys=["observation.level"])
    with pytest.raises(ValueError, match="score_rows"):
        actor_critic(EnvSpecs(box(3, 2), spaces.Discrete(3)), encoder=Small, score_rows=True)


def test_an_option_that_has_no_effect_is_named():
    with pytest.warns(UserWarning, match="recurrent_size has no effect"):
        actor_critic(VECTOR, recurrent_size=8)
    with pytest.warns(UserWarning, match="normalize_observations has no effect"):
        q_network(EnvSpecs(MIXED["picture"], spaces.Discrete(2)), normalize_observations=True)
