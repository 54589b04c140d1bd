"""What a run stores of the functions and objects that it was given."""

import copy
import dataclasses
import json
import os
import time
from argparse import Namespace
from fractions import Fraction
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rollspec.training.runs.sketches import sketch

RATE = 0.1


class Settings:
    gamma = 0.9


class Notifier:
    def __init__(self, url, api_key):
        self.url = url
        self.api_key = api_key


def test_a_function_is_known_by_its_code_and_the_values_that_it_reads(monkeypatch):
    def function(epochs=3):
        return RATE * Settings.gamma * np.ones(epochs)

    before = sketch(function)
    assert (before["RATE"], before["Settings"], before["epochs"]) == (0.1, {"gamma": 0.9}, 3)
    monkeypatch.setitem(globals(), "RATE", 0.2)
    assert sketch(function) == before | {"RATE": 0.2}
    assert sketch(lambda: 1) == sketch(lambda: 1) != sketch(lambda: 2)


def test_a_network_is_known_by_its_layers_and_not_its_weights():
    assert sketch(torch.nn.Linear(2, 3)) == sketch(torch.nn.Linear(2, 3)) != sketch(torch.nn.Linear(2, 4))


def test_secrets_tell_objects_apart_and_are_not_stored(monkeypatch):
    monkeypatch.setenv("PLAIN_NAME", "hunter22")
    notifier = Notifier("https://example.invalid/hunter22", "hunter22")
    assert "hunter22" not in json.dumps(sketch([notifier, partial(print, os.environ, password="hunter22")]))
    assert sketch(notifier) != sketch(Notifier(notifier.url, "another"))


def test_any_value_gives_json():
    class Unreadable(dict):
        def items(self):
            raise RuntimeError

    circle = []
    circle.append(circle)
    values = [circle, Unreadable(), {(1, 2): {3j, b"x"}}, torch.ones(2), np.ones(2), iter([]), "".join, [0] * 1000]
    assert len(json.dumps(sketch(values))) < 1000


@dataclasses.dataclass(slots=True)
class Slotted:
    rate: float


class Curriculum:
    def __init__(self, pace):
        self.rate = pace
        self.start_time = time.perf_counter_ns()


@pytest.mark.parametrize(
    "holding",
    [
        lambda number: Namespace(lr=number),
        lambda number: SimpleNamespace(lr=number),
        lambda number: torch.tensor([number, 0]),
        lambda number: [torch.float16, torch.bfloat16][number - 1],
        Slotted,
        Curriculum,
        Fraction,
        range,
        bytes,
    ],
)
def test_a_setting_tells_objects_apart_wherever_it_is_kept(holding):
    assert sketch(holding(1)) == sketch(holding(1)) != sketch(holding(2))


def test_a_function_of_pythons_own_is_known_by_its_name_and_not_by_its_caches():
    assert sketch(copy.deepcopy) == {"_target_": "copy.deepcopy"}
