"""An `RngScope` and the code around it never change what the other draws."""

import random

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollspec.common.global_rng import RngScope


def draw(distribution="normal"):
    """Draw once from each global generator. Two of them make normal numbers in pairs, and keep the second."""
    of_python = random.gauss() if distribution == "normal" else random.random()
    return getattr(np.random, distribution)(), of_python, torch.rand(()).item()


def draws_around(scope, events):
    np.random.seed(1)
    random.seed(1)
    torch.manual_seed(1)
    draws = []
    for event in events:
        if event != "enter":
            draws.append(draw(event))
        elif scope is not None:
            with scope:
                draw()
    return draws


@given(st.lists(st.sampled_from(["normal", "uniform", "enter"]), max_size=12))
def test_a_scope_leaves_the_global_generators_exactly_as_they_were(events):
    assert draws_around(RngScope(5), events) == draws_around(None, events)


def test_a_scope_goes_on_from_its_last_exit_and_so_does_one_made_from_its_state():
    with RngScope(5):
        expected = [draw(), draw()]
    scope = RngScope(5)
    with scope, scope:
        assert draw() == expected[0]
    draw()
    with RngScope(0, scope.state()):
        assert draw() == expected[1]
    with scope:
        assert draw() == expected[1]


def test_the_user_may_give_numpy_another_kind_of_generator_between_entries():
    with RngScope(5):
        expected_inside = [np.random.random(), np.random.random()]
    expected_outside = np.random.RandomState(np.random.PCG64(1)).random()

    scope = RngScope(5)
    with scope:
        assert np.random.random() == expected_inside[0]
    usual_generator = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(1))
    try:
        with scope:
            assert np.random.random() == expected_inside[1]
        assert np.random.random() == expected_outside
    finally:
        np.random.set_bit_generator(usual_generator)
