"""An episode replay gives a fresh env what the recorded one was given."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from support import SAMPLES

from rollspec.collectors import Replay, record_replays
from rollspec.specs import EnvRecipe

TYPED = {
    "walls": {3: (1, [2]), (0, 1): None},
    "gravity": np.float32(0.1),
    "arrays": [np.ones((1, 2), np.int8), np.zeros((0, 3)), np.array([(1,), "a"], object)],
    "map": Path("maps/first"),
}


def recorded(env, **arguments):
    return record_replays(env, None, "replays", episodes=1, max_steps=3, **arguments)[0]


@pytest.mark.parametrize("arguments", [{"env_attrs": {"setting": TYPED}}, {"reset_options": TYPED}])
def test_keys_tuples_and_numpy_types_come_back_as_they_were(arguments):
    Replay.read(recorded("toy_envs:Particular", **arguments)).verify()


def test_a_version_2_replay_plays():
    Replay.read(SAMPLES / "replay-v2.json").verify()


def test_what_cannot_be_stored_is_named_before_any_env_is_built():
    with pytest.raises(TypeError, match=r"reset_options\['keys'\]\[0\] is a set, which cannot be stored"):
        recorded(lambda: 1 / 0, reset_options={"keys": [{1}]})


def test_an_env_that_changes_its_options_can_be_replayed_twice():
    replay = Replay.read(recorded("toy_envs:Particular", reset_options={"level": 3}))
    replay.verify()
    replay.verify()


def test_the_recipes_variables_are_revealed_and_set_only_while_it_plays(monkeypatch):
    path = recorded(EnvRecipe("toy_envs:Particular", environ={"TOY_SETTING": "hunter22"}))
    data = json.loads(path.read_text())
    data["recipe"]["environ"] = {"TOY_SETTING": {"rollspec.environ": "${TOY_TOKEN}"}}
    path.write_text(json.dumps(data))
    monkeypatch.setenv("TOY_TOKEN", "hunter22")
    Replay.read(path).verify()
    assert "TOY_SETTING" not in os.environ
