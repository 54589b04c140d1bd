from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from support import acts, collect, make, take
from toy_envs import Echo
from toy_spaces import LISTED, nested_spaces

from rollspec.policies import actor_critic
from rollspec.specs import SpecRegistry


def assert_holds(stored, value, space):
    """That a batch's entry is the env's value in the batch's terms."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, item in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            assert_holds(stored[str(key)], value[key], item)
    elif isinstance(space, spaces.Text):
        assert stored == value
    else:
        assert stored.shape == space.shape and stored.float().isfinite().all()
        assert np.array_equal(stored.numpy(), np.asarray(value - getattr(space, "start", 0), stored.numpy().dtype))


def assert_survives(space, **mode):
    with make(partial(Echo, space), steps=4, **mode) as collector:  # the env checks each action against its space
        batch, received = take(collector), collector.call_env("actions")
        keys = set(collector.specs.observation_spec.keys(True, True))
    assert keys and all(batch.get(key, None) is not None for key in keys)
    for env in range(3):
        for step in range(4):
            assert_holds(batch[env, step]["action"], received[env][step], space)
            assert_holds(batch[env, step]["next", "observation"], received[env][step], space)
        assert_holds(batch[env, 1]["observation"], received[env][0], space)


@pytest.mark.parametrize("name", LISTED)
def test_listed_spaces_go_from_env_to_batch_to_env(mode, name):
    assert_survives(LISTED[name], **mode)


@pytest.mark.slow
@settings(max_examples=30)
@given(nested_spaces)
def test_generated_spaces_go_from_env_to_batch_to_env(mode, space):
    assert_survives(space, **mode)


@pytest.mark.parametrize("name", ["discrete start", "multi start", "uint16", "nested", "text"])
def test_a_policy_can_send_an_observation_back(mode, name):
    def echo(data):
        return data.set("action", data.get("observation"))

    with make(partial(Echo, LISTED[name]), echo, steps=2, **mode) as collector:
        batch, received = take(collector), collector.call_env("actions")
    assert_holds(batch[2, 0]["observation"], received[2][0], LISTED[name])


def test_box_actions_are_recorded_as_given_and_clipped_for_the_env(mode):
    batch = collect(partial(Echo, spaces.Box(-1, 1, (2,))), acts(lambda x: x * 0 + torch.tensor([5, -0.5])), **mode)
    assert batch["action"][0, 0].tolist() == [5, -0.5] and batch["next", "observation"][0, 0].tolist() == [
        1,
        -0.5,
    ]


FAMILIES = tuple(f"gymnasium.envs.{name}" for name in ("classic_control", "toy_text", "box2d", "mujoco"))
BUILT_IN = [id for id, spec in gym.registry.items() if str(spec.entry_point).startswith(FAMILIES)]


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize("id", [*BUILT_IN, "ALE/Pong-v5", "MiniGrid-Empty-5x5-v0"])
def test_gymnasiums_own_envs_collect(id):
    if id == "Pusher-v4":
        pytest.skip("gymnasium builds it only with mujoco<3")
    batch = collect(id, policy_factory=actor_critic, steps=4, num_envs=2, num_workers=2)
    specs = SpecRegistry().lookup(id)
    for key, spec in specs.observation_spec.items(True, True):
        assert batch.get(key).shape[2:] == spec.shape
    assert batch["action"].shape[2:] == specs.action_spec.shape and batch["action_log_prob"].isfinite().all()


def test_minigrids_mission_is_non_tensor_data(mode):
    batch = collect("MiniGrid-Empty-5x5-v0", **mode)
    assert batch[1, 2]["next", "observation", "mission"] == "get to the green goal square"
