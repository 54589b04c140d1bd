"""Each encoder and head learns a tiny env that cannot be solved without it."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import make
from toy_encoders import Pixels, Small
from toy_envs import Alternate, Quiz, box

from rollspec.collectors import evaluate
from rollspec.policies import actor_critic, q_network, soft_actor_critic
from rollspec.training import DQN, PPO, SAC

pytestmark = pytest.mark.slow
SIGNS = np.float32([[-1], [1]])


def pictures(shape, where):
    """Two that differ only in where a bright square is."""
    images = np.zeros((2, *shape), np.uint8)
    images[0][where(slice(0, 3))] = images[1][where(slice(-3, None))] = 255
    return spaces.Box(0, 255, shape, np.uint8), images


def mixed():
    """The answer is whether the picture and the vector agree."""
    space, images = pictures((6, 6, 3), lambda part: np.s_[part, part])
    questions = [{"picture": image, "rest": (sign, "text")} for image in images for sign in SIGNS]
    return Quiz(
        spaces.Dict(picture=space, rest=spaces.Tuple([box(1), spaces.Text(4)])),
        questions,
        answers=(0, 1, 1, 0),
    )


def remembered():
    return Quiz(box(1), SIGNS, delay=3, blank=np.zeros(1, np.float32))


def offset():
    return Quiz(box(1), 1000 + SIGNS / 100)


TASKS = {
    "discrete": (partial(Quiz, spaces.Discrete(4, start=3), [3, 4, 5, 6], answers=(0, 1, 1, 0)), {}),
    "multi-discrete observation": (
        partial(Quiz, spaces.MultiDiscrete([2, 3]), np.array([[1, 0], [1, 2]])),
        {},
    ),
    "channels first": (partial(Quiz, *pictures((2, 8, 10), lambda part: np.s_[1, part, part])), {}),
    "channels last": (partial(Quiz, *pictures((8, 10, 3), lambda part: np.s_[part, part, 2])), {}),
    "large image": (partial(Quiz, *pictures((36, 36), lambda part: np.s_[part])), {}),
    "dict and tuple": (mixed, {}),
    "the user's encoder": (partial(Quiz, *pictures((6, 6, 3), lambda part: np.s_[part, part])), {"encoder": Pixels}),
    "multi-discrete action": (
        partial(Quiz, box(1), SIGNS, spaces.MultiDiscrete([2, 3], start=[1, 0]), [[1, 2], [2, 0]]),
        {},
    ),
    "multi-binary action": (
        partial(Quiz, box(1), SIGNS, spaces.MultiBinary([1, 3]), [[1, 0, 1], [0, 1, 1]]),
        {},
    ),
    "gaussian": (partial(Quiz, box(1), SIGNS, spaces.Box(-3, 3, (2,)), [[-0.5, 0.5], [0.5, 0.0]]), {}),
    "lstm": (remembered, {"recurrent": "lstm"}),
    "gru": (remembered, {"recurrent": "gru"}),
    "previous action": (Alternate, {"previous_action": True}),
    "normalisation": (offset, {"normalize_observations": True}),
}


def score_after_training(env, options):
    torch.manual_seed(0)
    with make(env, policy_factory=partial(actor_critic, **options), num_envs=16, steps=8, num_workers=0) as collector:
        ppo = PPO(collector.policy, collector.specs, lr=2e-3, epochs=4, minibatch_size=128)
        for number, batch in enumerate(collector, 1):
            ppo.update(batch, 0)
            if number % 10 == 0:
                score = evaluate(env, collector.policy, episodes=48).returns.mean()
                if score > 0.85 or number == 50:
                    return score


@pytest.mark.parametrize("task", TASKS)
def test_it_is_learned(task):
    assert score_after_training(*TASKS[task]) > 0.85


@pytest.mark.parametrize("env", [remembered, Alternate, offset])
def test_it_is_not_learned_without_the_feature(env):
    assert score_after_training(env, {}) < 0.75


def offset_with_continuous_answers():
    return Quiz(box(1), 1000 + SIGNS / 100, spaces.Box(-1, 1, (1,)), [[-0.6], [0.6]])


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(
    ("env", "factory", "algorithm"),
    [(offset, partial(q_network, encoder=Small), DQN), (offset_with_continuous_answers, soft_actor_critic, SAC)],
    ids=["dqn", "sac"],
)
def test_an_off_policy_algorithm_learns_from_offset_observations_if_they_are_normalised(
    env, factory, algorithm, normalize
):
    torch.manual_seed(0)
    factory = partial(factory, hidden_sizes=[16], normalize_observations=normalize)
    with make(env, policy_factory=factory, num_envs=16, steps=4, num_workers=0, total_frames=640) as collector:
        learner = algorithm(collector.policy, collector.specs, lr=1e-2, learning_starts=0, updates_per_frame=0.5)
        for batch in collector:
            learner.update(batch, 0)
        score = evaluate(env, collector.policy, episodes=48).returns.mean()
    assert score > 0.85 if normalize else score < 0.75
