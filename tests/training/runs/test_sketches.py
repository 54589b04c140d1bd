"""What a run stores of the functions and objects that it was given."""

import json
import os
from functools import partial

import numpy as np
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
