from functools import partial

import numpy as np
import pytest
import torch
import toy_envs
from support import SAMPLES, make, take
from torchrl.objectives import DQNLoss

from rollspec.policies import deterministic_actor_critic, q_network, soft_actor_critic
from rollspec.training import DQN, SAC, TD3, PrioritizedBuffer, ReplayBuffer
from rollspec.training.algorithms.buffers.sum_tree import SumTree


@pytest.mark.parametrize("size", [1, 1024, 1025, 40_000])
def test_the_tree_finds_what_a_running_sum_does_and_follows_from_its_leaves_to_the_bit(size):
    rng = np.random.default_rng(0)
    tree, values = SumTree(size), np.zeros(size)
    for count in (size, 50, 50):
        leaves = rng.permutation(size)[:count]
        values[leaves] = rng.random(len(leaves)) ** 4
        tree.set(leaves, values[leaves])
    fractions = rng.random(2000)
    assert (tree.find(fractions) == np.searchsorted(values.cumsum(), fractions * values.sum())).all()
    loaded = SumTree(size)
    loaded.set(np.arange(size), values)
    assert all((one == other).all() for one, other in zip(loaded._levels, tree._levels, strict=True))


@pytest.fixture
def counter():
    """Each batch has two steps of one env, and the observations count them."""
    with make(partial(toy_envs.Counter, 100), num_envs=1, steps=2, num_workers=0) as collector:
        yield collector


def with_errors_0_1_4_9(collector):
    """Their priorities are then 0.001, 1, 2 and 3."""
    buffer = PrioritizedBuffer(collector.specs, 4, alpha=0.5, beta=0.5)
    buffer.add(take(collector, 2))
    (minibatch,) = buffer.sample(1, 4, gamma=1)
    assert minibatch["priority_weight",].tolist() == [1] * 4
    buffer.update_priorities(-minibatch["observation",].square())
    return buffer


def shares(buffer, count=600):
    (minibatch,) = buffer.sample(1, count, gamma=1)
    observations, counts = minibatch["observation",].unique(return_counts=True)
    found = {int(each): int(number) for each, number in zip(observations, counts, strict=True) if number > 2}
    return pytest.approx(found, abs=2)


def test_draws_and_weights_against_numbers_worked_on_paper(counter):
    buffer = with_errors_0_1_4_9(counter)
    assert shares(buffer) == {1: 100, 2: 200, 3: 300}
    for fraction_done, beta in [(0, 0.5), (0.5, 0.75), (1, 1)]:
        (minibatch,) = buffer.sample(1, 6, gamma=1, fraction_done=fraction_done)
        assert minibatch["observation",].ravel().tolist() == [1, 2, 2, 3, 3, 3]
        assert minibatch["priority_weight",].tolist() == pytest.approx([p**-beta for p in (1, 2, 2, 3, 3, 3)], rel=1e-5)


def test_each_minibatchs_errors_go_to_its_own_transitions_and_count_from_the_next_draw(counter):
    buffer = PrioritizedBuffer(counter.specs, 4, alpha=1)
    buffer.add(take(counter, 2))
    drawn = []
    for minibatch in buffer.sample(8, 2, gamma=1):
        drawn.append(minibatch["observation",].ravel().tolist())
        buffer.update_priorities(1e6 * (minibatch["observation",] == drawn[0][0]))
    assert len({tuple(each) for each in drawn[:4]}) > 1 and drawn[4:] == [[drawn[0][0]] * 2] * 4


def test_new_transitions_overwrite_the_oldest_with_the_highest_priority_so_far(counter):
    buffer = with_errors_0_1_4_9(counter)
    buffer.add(take(counter))
    assert shares(buffer, 1100) == {2: 200, 3: 300, 4: 300, 5: 300}


@pytest.mark.parametrize(
    ("capacity", "alpha", "expected"),
    [
        (3, 0.5, {3: 300, 4: 300, 5: 300}),
        (9, 0.5, {2: 200, 3: 300, 4: 300, 5: 300}),
        (4, 1, {2: 40, 3: 90, 4: 90, 5: 90}),
    ],
)
def test_saved_priorities_stay_with_their_transitions_under_another_size_or_alpha(counter, capacity, alpha, expected):
    buffer = PrioritizedBuffer(counter.specs, capacity, alpha=alpha)
    buffer.load_state_dict(torch.load(SAMPLES / "priorities-v1.pt", weights_only=True))
    assert shares(buffer, sum(expected.values())) == expected


def test_a_plain_buffers_state_loads_with_equal_priorities(counter):
    plain, prioritized = ReplayBuffer(counter.specs, 9), PrioritizedBuffer(counter.specs, 9)
    plain.add(take(counter))
    prioritized.load_state_dict(plain.state_dict())
    assert shares(prioritized) == {0: 300, 1: 300}


def test_an_error_that_is_not_finite_is_called_divergence(counter):
    with pytest.raises(FloatingPointError, match="diverged"):
        with_errors_0_1_4_9(counter).update_priorities(torch.tensor([1, torch.nan, 1, 1]))


class Paying(toy_envs.Counter):
    """Each episode is one step, and pays 3 more than the one before."""

    def __init__(self, action_space):
        super().__init__(length=1)
        self.action_space = action_space

    def step(self, action):
        self.pay = 3.0 * (self.episode + 1)
        return super().step(action)


DISCRETE, CONTINUOUS = toy_envs.spaces.Discrete(2), toy_envs.spaces.Box(-1, 1, (1,))


@pytest.mark.parametrize(
    ("algorithm", "factory", "action_space", "loss_name", "losses"),
    [
        (DQN, q_network, DISCRETE, "loss", [2.5, 5.5]),  # Huber's
        (SAC, soft_actor_critic, CONTINUOUS, "loss_qvalue", [18, 72]),  # the squares, for two critics
        (TD3, deterministic_actor_critic, CONTINUOUS, "loss_qvalue", [18, 72]),
    ],
)
def test_each_algorithm_gives_absolute_errors_and_weighs_its_loss(algorithm, factory, action_space, loss_name, losses):
    factory = partial(factory, hidden_sizes=[])
    with make(partial(Paying, action_space), policy_factory=factory, num_envs=1, steps=2, num_workers=0) as collector:
        options = {"lr": 0, "learning_starts": 0, "updates_per_frame": 0.5, "minibatch_size": 6, "compile": False}
        learner = algorithm(
            collector.policy, collector.specs, buffer=partial(PrioritizedBuffer, alpha=1, beta=1), **options
        )
        for parameter in learner.loss.parameters():
            parameter.data.zero_()
        assert learner.update(take(collector), 0)[loss_name] == pytest.approx(np.mean(losses))
    assert shares(learner.replay_buffer, 300) == {0: 100, 100: 200}
    # Two draws have a weight of 1, and four have a weight of a half.
    outputs = learner.optimize(next(learner.replay_buffer.sample(1, 6, gamma=1)))
    assert outputs[loss_name,].item() == pytest.approx(np.mean(losses))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"buffer": PrioritizedBuffer, "loss": partial(DQNLoss, use_prioritized_weights=False)}, "priority_weight"),
        ({"buffer": partial(PrioritizedBuffer, beta=2)}, "beta must be a number from 0 to 1"),
        ({"buffer": partial(PrioritizedBuffer, n_steps=2), "n_steps": 3}, "different n_steps"),
        ({"buffer": "prioritized"}, "buffer must be ReplayBuffer"),
        ({"n_steps": 0}, "n_steps must be a whole number"),
    ],
)
def test_a_mismatch_is_refused_when_the_algorithm_is_built(counter, options, message):
    with pytest.raises(ValueError, match=message):
        DQN(q_network(counter.specs, hidden_sizes=[]), counter.specs, **options)
