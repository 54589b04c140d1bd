import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from torchrl.data import Categorical
from toy_spaces import LISTED, nested_spaces

from rollspec.specs import EnvSpecs


def assert_identical(one, other):
    assert type(one) is type(other)
    if isinstance(one, spaces.Dict):
        assert list(one.keys()) == list(other.keys())
        one, other = one.values(), other.values()
    elif not isinstance(one, spaces.Tuple):
        assert one == other and one.dtype == other.dtype
        for bound in ("low", "high"):
            assert np.array_equal(getattr(one, bound, 0), getattr(other, bound, 0))
        return
    for pair in zip(one, other, strict=True):
        assert_identical(*pair)


def round_trip(space):
    return EnvSpecs.from_dict(json.loads(json.dumps(EnvSpecs(space, space).to_dict(), allow_nan=False)))


@given(nested_spaces)
def test_the_round_trip_is_exact(space):
    assert_identical(round_trip(space).observation_space, space)


@pytest.mark.parametrize("name", LISTED)
def test_listed_spaces_survive_and_their_specs_sample(name):
    specs = round_trip(LISTED[name])
    assert_identical(specs.action_space, LISTED[name])
    sample = specs.observation_spec.expand(50).clone().rand()
    assert all(value.float().isfinite().all() for value in sample.values(True, True) if torch.is_tensor(value))
    assert name == "uint16" or specs.observation_spec.is_in(sample)  # torch cannot compare uint16


def test_equality_sees_what_gymnasium_does_not():
    action = spaces.Discrete(2)
    one, other = (spaces.Box(0, high, (1,), np.float64) for high in (1, 1 + 1e-9))
    assert one == other and EnvSpecs(one, action) != EnvSpecs(other, action)
    items = [("a", action), ("b", action)]
    assert EnvSpecs(spaces.Dict(items), action) != EnvSpecs(spaces.Dict(items[::-1]), action)


def test_torchrl_specs_are_keyed_and_typed_as_the_batch():
    specs = EnvSpecs(spaces.Tuple([LISTED["float64"]]), LISTED["discrete start"], spaces.Box(0, 1, (3,)))
    assert specs.observation_spec["observation", "0"].dtype == torch.float32
    assert specs.action_spec == Categorical(3)
    assert specs.reward_spec.shape == (3,)
