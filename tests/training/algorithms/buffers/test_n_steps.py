"""N-step transitions, against sums worked on paper and against a plain list of episodes."""

from functools import partial

import numpy as np
import pytest
import torch
import toy_envs
from hypothesis import given, settings
from hypothesis import strategies as st
from support import make, take
from tensordict import TensorDict
from torchrl.objectives import DQNLoss, ValueEstimators

from rollspec.policies import q_network
from rollspec.specs import EnvSpecs
from rollspec.training import DQN, ReplayBuffer

SPECS = EnvSpecs(toy_envs.box(1), toy_envs.Counter().action_space)


def by_observation(buffer, gamma=0.5):
    """For each observation: the next observation, the reward, the steps, and whether it is terminated."""
    (sample,) = buffer.sample(1, 500, gamma=gamma)
    keys = [("observation",), ("next", "observation"), ("next", "reward"), ("steps_to_next_obs",)]
    table = torch.cat([sample[key].float() for key in [*keys, ("next", "terminated")]], 1).unique(dim=0)
    assert len(table) == len(table[:, 0].unique())
    return {row[0]: tuple(row[1:]) for row in table.tolist()}


@pytest.mark.parametrize("truncate", [False, True])
def test_steps_go_across_batches_and_stop_at_an_end_also_in_a_buffer_that_has_wrapped(truncate):
    with make(partial(toy_envs.Counter, 5, truncate), num_envs=2, steps=2, num_workers=0) as collector:
        buffer = ReplayBuffer(collector.specs, 12, n_steps=3)
        for _ in range(4):
            buffer.add(take(collector))
    ended = not truncate
    assert by_observation(buffer) == {
        2: (5, 1.75, 3, ended),
        3: (5, 1.5, 2, ended),
        4: (5, 1, 1, ended),
        100: (103, 1.75, 3, False),
        101: (103, 1.5, 2, False),
        102: (103, 1, 1, False),
    }


class Blind(toy_envs.Counter):
    """Its observations cannot tell where an episode begins."""

    def observe(self):
        return np.zeros(1, np.float32)

    def step(self, action):
        self.pay = 10.0 * self.episode + 1
        return super().step(action)


def test_steps_stop_where_the_envs_were_restarted_between_batches():
    with make(Blind, num_envs=1, steps=2, num_workers=0) as collector:
        buffer = ReplayBuffer(collector.specs, 10, n_steps=3)
        buffer.add(take(collector))
        collector.set_seed(1)
        buffer.add(take(collector))
    (sample,) = buffer.sample(1, 100, gamma=0.5)
    assert sample["next", "reward"].unique().tolist() == [1, 1.5, 11, 16.5]


@settings(max_examples=40)
@given(
    st.integers(1, 30),
    st.integers(1, 3),
    st.integers(2, 5),
    st.lists(st.tuples(st.integers(1, 5), st.sampled_from([None, None, 0, -4, 6])), min_size=1, max_size=8),
)
def test_any_history_gives_the_sums_of_its_episodes_also_through_a_resized_state(capacity, num_envs, n_steps, batches):
    rng = np.random.default_rng(capacity)
    buffer = ReplayBuffer(SPECS, capacity, n_steps=n_steps)
    rewards, following, kept, latest = [], {}, [], [None] * num_envs
    for num_steps, resize in batches:
        if resize is not None:
            capacity = max(num_envs * 5, capacity + resize) if resize else capacity
            state, buffer = buffer.state_dict(), ReplayBuffer(SPECS, capacity, n_steps=n_steps)
            buffer.load_state_dict(state)
            kept = kept[-capacity:]
        num_steps = max(1, min(num_steps, capacity // num_envs))
        shape = (num_envs, num_steps, 1)
        ids = len(rewards) + np.arange(num_envs * num_steps).reshape(shape)
        rewards += rng.integers(1, 9, ids.size).tolist()
        done, is_init = rng.random(shape) < 0.15, rng.random(shape) < 0.15
        for env, step in np.ndindex(num_envs, num_steps):
            if latest[env] is not None and not is_init[env, step, 0]:
                following[latest[env]] = ids[env, step, 0]
            latest[env] = None if done[env, step, 0] else ids[env, step, 0]
        same = torch.zeros(shape)
        after = {"observation": same, "reward": torch.tensor(rewards).float()[ids], "done": done, "terminated": done}
        buffer.add(TensorDict(observation=same, action=ids[..., 0], is_init=is_init, next=after, batch_size=shape[:2]))
        kept = [*kept, *ids.ravel().tolist()][-capacity:]
        if capacity < num_envs:
            following, latest = {}, [None] * num_envs

    (sample,) = buffer.sample(1, 400, gamma=0.5)
    assert set(sample["action",].tolist()) == set(kept)
    found = zip(
        *(sample[key].ravel().tolist() for key in [("action",), ("next", "reward"), ("steps_to_next_obs",)]),
        strict=True,
    )
    for first, reward, num_steps in set(found):
        path = [first]
        while len(path) < n_steps and path[-1] in following:
            path.append(following[path[-1]])
        assert (reward, num_steps) == (sum(0.5**step * rewards[each] for step, each in enumerate(path)), len(path))


def test_the_loss_discounts_by_the_steps_really_taken():
    factory = partial(q_network, hidden_sizes=[])
    with make(partial(toy_envs.Counter, 3, True), policy_factory=factory, steps=3, num_workers=0) as collector:
        last = collector.policy.network.mlp.layers[-1]
        last.weight.data.zero_(), last.bias.data.fill_(16)
        dqn = DQN(collector.policy, collector.specs, gamma=0.5, n_steps=4)
        dqn.replay_buffer.add(take(collector))
    minibatch = TensorDict(next(dqn.replay_buffer.sample(1, 50, gamma=0.5)), [50])
    dqn.loss(minibatch)
    # The targets are 1 + 16 / 2, 1.5 + 16 / 4 and 1.75 + 16 / 8, since a truncation is no termination.
    assert (16 - minibatch["td_error"].sqrt()).unique().tolist() == [3.75, 5.5, 9]


def test_a_loss_that_would_not_discount_by_the_steps_is_refused():
    def with_td1(qvalue):
        loss = DQNLoss(qvalue, action_space="categorical")
        loss.make_value_estimator(ValueEstimators.TD1)
        return loss

    with pytest.raises(ValueError, match=r"n_steps needs a loss that .* steps_to_next_obs"):
        DQN(q_network(SPECS), SPECS, n_steps=2, loss=with_td1)
