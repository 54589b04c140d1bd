"""Where the policy runs and how it is called, and that a user can see both."""

import logging
from functools import partial

import pytest
import torch
import toy_envs
from support import acts, counting_policy, make, take

from rollspec.policies import actor_critic
from rollspec.specs import EnvRecipe


@pytest.mark.parametrize(
    ("options", "inference", "reason"),
    [
        ({}, "workers", "one exchange"),
        ({"num_workers": 0}, "central", "there are no workers"),
        ({"steps": 1}, "central", "a batch has one step"),
        ({"steps": 1, "overlap": True}, "workers", "one exchange"),
        ({"inference": "halves"}, "halves", "that was asked for"),
        ({"env": EnvRecipe("toy_envs:Counter", isolated=True)}, "central", "isolated envs"),
    ],
)
def test_the_placement_is_in_the_repr_and_its_reason_in_the_debug_log(options, inference, reason, caplog):
    caplog.set_level(logging.DEBUG, "rollspec")
    with make(**{"env": toy_envs.Counter, "num_workers": 2} | options) as collector:
        assert f"inference={inference!r}" in repr(collector)
    assert reason in caplog.text


def hooked(specs):
    policy = actor_critic(specs)
    policy.register_forward_hook(lambda *_: None)
    return policy


@pytest.mark.parametrize(
    ("factory", "words"),
    [
        (None, "actions are random"),
        (actor_critic, "as a bare network"),
        (hooked, "on a TensorDict"),
        (lambda specs: acts(partial(torch.argmax, dim=1)), "without a TensorDict"),
        (lambda specs: counting_policy, "on a TensorDict"),
    ],
)
def test_the_debug_log_says_once_how_the_policy_is_called(factory, words, mode, caplog):
    caplog.set_level(logging.DEBUG, "rollspec")
    with make(toy_envs.Counter, policy_factory=factory, **mode) as collector:
        take(collector, 2)
    assert caplog.text.count(words) == 1
