from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from support import make, run, take

from rollspec.policies import q_network
from rollspec.training import DQN, HindsightBuffer


class Line(gym.Env):
    """Walks from 1000 * env + 100 * episode, one step at a time. It wants to be 3 further, and pays less when far."""

    def __init__(self, length=5, ends_at_goal=False):
        goals = {name: toy_envs.box(1) for name in ("observation", "achieved_goal", "desired_goal")}
        self.observation_space, self.action_space = gym.spaces.Dict(goals), gym.spaces.Discrete(2)
        self.length, self.ends_at_goal, self.episode, self.offset, self.price = length, ends_at_goal, -1, 0, 1.0

    def observe(self):
        start = np.float32([self.offset + 100 * self.episode])
        return {"observation": start + self.t, "achieved_goal": start + self.t, "desired_goal": start + 3}

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        seen = self.observe()
        goals = (seen["achieved_goal"], seen["desired_goal"], {})
        return seen, self.compute_reward(*goals), self.compute_terminated(*goals), self.t == self.length, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -self.price * np.linalg.norm(achieved_goal - desired_goal, axis=-1)

    def compute_terminated(self, achieved_goal, desired_goal, info):
        """Like some of Gymnasium-Robotics', it gives one answer for a whole batch."""
        return self.ends_at_goal and bool(np.linalg.norm(achieved_goal - desired_goal) == 0)


def transitions(buffer):
    """Each kind of sample, as its position, goal, next position, reward and whether it is terminated."""
    (sample,) = buffer.sample(1, 1500, gamma=0.5)
    assert (sample["observation", "desired_goal"] == sample["next", "observation", "desired_goal"]).all()
    keys = [("observation", "achieved_goal"), ("observation", "desired_goal"), ("next", "observation", "achieved_goal")]
    table = torch.cat([sample[key].float() for key in [*keys, ("next", "reward"), ("next", "terminated")]], 1)
    return set(map(tuple, table.tolist()))


def filled(collector, batches, capacity=100, **options):
    buffer = HindsightBuffer(collector.specs, capacity, **{"relabel_fraction": 1} | options)
    buffer.attach_collector(collector)
    for _ in range(batches):
        buffer.add(take(collector))
    return buffer


def test_goals_come_from_the_rest_of_the_episode_across_batches_wraps_restarts_and_a_saved_state():
    with make(Line, num_envs=2, steps=2, num_workers=0) as collector:
        collector.set_env_attr("offset", 1000, indices=[1])
        collector.set_seed(0)
        buffer = filled(collector, 2, capacity=16)
        state, buffer = buffer.state_dict(), filled(collector, 0, capacity=16)
        buffer.load_state_dict(state)
        for number in range(3):
            if number == 2:
                collector.set_seed(1)
            buffer.add(take(collector))
        first = collector.get_env_attr("episode")[0] - 2
    # The first episode has lost its first two steps, the second was interrupted, and the third is under way.
    steps = {first: range(2, 5), first + 1: range(3), first + 2: range(2)}
    expected = set()
    for episode, kept in steps.items():
        for start in (100 * episode, 1000 + 100 * episode):
            expected |= {(start + t, start + u + 1, start + t + 1, t - u, 0) for t in kept for u in kept if u >= t}
    assert transitions(buffer) == expected


def test_a_new_goal_decides_the_termination_and_the_rewards_of_all_n_steps():
    with make(partial(Line, ends_at_goal=True), num_envs=1, steps=3, num_workers=0) as collector:
        buffer = filled(collector, 1, n_steps=2)
    assert transitions(buffer) == {
        (0, 1, 1, 0, 1),
        (0, 2, 2, -1 + 0.5 * 0, 1),
        (0, 3, 2, -2 + 0.5 * -1, 0),
        (1, 2, 2, 0, 1),
        (1, 3, 3, -1 + 0.5 * 0, 1),
        (2, 3, 3, 0, 1),
    }


def test_an_end_that_the_old_goal_caused_is_no_termination_under_another_goal():
    with make(partial(Line, ends_at_goal=True), num_envs=1, steps=3, num_workers=0) as collector:
        buffer = filled(collector, 1)
    outcomes = buffer._outcomes(np.array([2, 2]), relabeled=np.array([1]), goals=np.float32([[1]]))
    assert [each.tolist() for each in outcomes] == [[0, -2], [True, False], [True, True]]


def test_a_termination_that_no_goal_caused_stays():
    class Falling(Line):
        def step(self, action):
            seen, reward, _, over, info = super().step(action)
            return seen, reward, over, False, info

    with make(partial(Falling, 2), num_envs=1, steps=2, num_workers=0) as collector:
        assert transitions(filled(collector, 1)) == {(0, 1, 1, 0, 0), (0, 2, 1, -1, 0), (1, 2, 2, 0, 1)}


def test_the_share_asked_for_is_relabelled_with_the_attributes_that_the_envs_have():
    with make(partial(Line, 1), num_envs=1, steps=1, num_workers=0) as collector:
        collector.set_env_attr("price", 5.0)
        buffer = filled(collector, 1, relabel_fraction=0.8)
    assert transitions(buffer) == {(0, 1, 1, 0, 0), (0, 3, 1, -10, 0)}
    (sample,) = buffer.sample(1, 2000, gamma=1)
    assert (sample["next", "reward"] == 0).float().mean() == pytest.approx(0.8, abs=0.03)


class Unpaid(Line):
    compute_reward = property()


class NeedsInfo(Line):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["bonus"]


class Lopsided(Line):
    def __init__(self):
        super().__init__()
        self.observation_space["desired_goal"] = toy_envs.box(2)

    def observe(self):
        return super().observe() | {"desired_goal": np.zeros(2, np.float32)}


def hindsight_run(env):
    algorithm = partial(DQN, buffer=HindsightBuffer)
    run(env=env, factory=partial(q_network, hidden_sizes=[]), algorithm=algorithm, evaluation={"final_episodes": 0})


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("CartPole-v1", "one array named achieved_goal"),
        (Lopsided, "goals of one shape"),
        (Unpaid, "compute_reward.*has none"),
        (NeedsInfo, "with an empty info"),
        ([Line, Line, Line, partial(Line, 9)], "envs differ"),
    ],
)
def test_an_env_that_does_not_fit_is_refused_before_the_first_batch(env, message):
    with pytest.raises(ValueError, match=message):
        hindsight_run(env)
    assert not Path("run/metrics.csv").exists()


def test_a_wrapper_that_changes_rewards_is_refused_at_the_first_batch():
    with pytest.raises(ValueError, match="one is -4 where that gives -2"):
        hindsight_run(lambda: gym.wrappers.TransformReward(Line(), lambda reward: 2 * reward))


def test_outside_train_it_takes_an_env_or_says_how_to_give_one():
    with make(partial(Line, 1), num_envs=1, steps=1, num_workers=0) as collector:
        batch = take(collector)
    with pytest.raises(ValueError, match="env=, or first call attach_collector"):
        HindsightBuffer(collector.specs, 9).add(batch)
    buffer = HindsightBuffer(collector.specs, 9, env=Line(), relabel_fraction=1)
    buffer.add(batch)
    assert transitions(buffer) == {(0, 1, 1, 0, 0)}
