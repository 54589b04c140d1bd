"""A fingerprint changes with everything but the numbers in tensors, and its quick check never misses a change."""

import collections
import ctypes
import dataclasses
import functools
import pickle
import random
import types
import weakref

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rollspec.common.fingerprint import Fingerprint


@dataclasses.dataclass(slots=True)
class Options:
    rate: float = 1.0

    def get(self):
        return self.rate


class Holder(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.number = 1
        self.first = [1, 2]
        self.second = [3]
        self.empty = set()
        self.names = {"a": 1}
        self.options = Options()
        self.method = Options().get
        self.partial = functools.partial(max, default=1)
        self.recent = collections.deque([1])
        self.counts = collections.Counter(a=1)
        self.array = np.zeros(2)
        self.shared_number = ctypes.c_double(1)
        self.generator = random.Random(0)
        self.tensors = TensorDict(a=torch.zeros(2)).lock_()
        self.lazy = torch.nn.LazyLinear(2)
        self.sparse = torch.eye(2).to_sparse()
        self.cycle = [self]


CHANGES = {
    "another type of number": lambda holder: setattr(holder, "number", True),
    "a deleted attribute": lambda holder: delattr(holder, "number"),
    "an item that moves to the next list": lambda holder: holder.second.append(holder.first.pop(0)),
    "a first item": lambda holder: holder.empty.add(1),
    "a renamed key": lambda holder: holder.names.update(b=holder.names.pop("a")),
    "a slot": lambda holder: setattr(holder.options, "rate", 2.0),
    "a method's object": lambda holder: setattr(holder.method.__self__, "rate", 2.0),
    "a partial's keyword": lambda holder: holder.partial.keywords.update(default=2),
    "a deque": lambda holder: holder.recent.append(2),
    "a subclass of dict": lambda holder: holder.counts.update("a"),
    "an array": lambda holder: holder.array.fill(1),
    "a number in C": lambda holder: setattr(holder.shared_number, "value", 2),
    "a random generator": lambda holder: holder.generator.random(),
    "a TensorDict's entry": lambda holder: holder.tensors.unlock_().set("a", torch.zeros(2)),
    "a tensor's storage": lambda holder: setattr(holder.weight, "data", holder.weight.data.clone()),
    "a tensor's strides": lambda holder: setattr(holder.weight, "data", holder.weight.data.t()),
    "a lazy module's first call": lambda holder: holder.lazy(torch.zeros(3)),
    "a hook": lambda holder: holder.register_forward_pre_hook(print),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen(name):
    holder = Holder()
    before = Fingerprint(holder)
    assert before.is_untouched()
    CHANGES[name](holder)
    assert not before.is_untouched()
    assert Fingerprint(holder) != before


def test_numbers_in_tensors_equal_values_and_mere_use_are_no_change():
    holder = Holder()
    before = Fingerprint(holder)
    holder.weight.data.zero_()
    holder(torch.ones(2)).sum().backward()
    assert before.is_untouched()

    holder.first = [1, 2]
    holder.options.rate = float("1.0")
    holder.tensors.keys(True, True)
    pickle.dumps(holder.options)
    assert Fingerprint(holder) == before


@pytest.mark.parametrize("holding", [weakref.proxy, lambda item: np.array([item, lambda: 0, random.SystemRandom()])])
def test_a_change_shows_behind_a_proxy_and_in_an_array_that_cannot_be_pickled(holding):
    options = type("Options", (types.SimpleNamespace,), {})(rate=1.0)
    before = Fingerprint(holding(options))
    assert before.is_untouched()
    options.rate = 2.0
    assert not before.is_untouched() and Fingerprint(before.root) != before
