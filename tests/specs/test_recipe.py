import dataclasses
import json
import pickle

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from rollspec.specs import EnvRecipe, SpecRegistry

plain = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(st.text(max_size=3), plain, max_size=3))
def test_round_trip_through_json_and_pickle(kwargs):
    recipe = EnvRecipe("X-v0", kwargs=kwargs, wrappers=[("a.B", kwargs)], imports=["m"], environ={"A": "1"})
    assert EnvRecipe.from_dict(json.loads(json.dumps(recipe.to_dict()))) == recipe
    assert hash(pickle.loads(pickle.dumps(recipe))) == hash(recipe)


def test_a_recipe_is_frozen_all_the_way_down():
    recipe = EnvRecipe("X-v0", kwargs=(kwargs := {"sizes": [1]}))
    kwargs["sizes"].append(2)
    assert recipe.kwargs == {"sizes": (1,)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.id = "Y-v0"
    with pytest.raises(TypeError):
        recipe.kwargs["more"] = 1


def test_python_and_yaml_share_an_entry_and_lists_reach_wrappers_as_tuples():
    typed = """
    id: Pendulum-v1
    wrappers: [{_target_: "gymnasium.wrappers:ReshapeObservation", shape: [3, 1]}]
    kwargs: {max_episode_steps: 7, g: 1e1}
    """
    wrappers = [(gym.wrappers.ReshapeObservation, {"shape": (3, 1)})]
    recipe = EnvRecipe("Pendulum-v1", kwargs={"g": 10.0, "max_episode_steps": np.int64(7)}, wrappers=wrappers)
    registry = SpecRegistry()
    assert registry.get(EnvRecipe.from_dict(OmegaConf.create(typed))).observation_space.shape == (3, 1)
    assert registry.lookup(recipe) is not None
    assert registry.lookup(dataclasses.replace(recipe, wrappers=())) is None
    assert registry.lookup(dataclasses.replace(recipe, kwargs={"g": 9.0, "max_episode_steps": 7})) is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kwargs": {"a": [object()]}}, r"kwargs.a\[0\]"),
        ({"kwargs": {"a": {1: 2}}}, "string keys"),
        ({"kwargs": json.loads('{"a":' * 50 + "1" + "}" * 50)}, "nesting limit"),
        ({"wrappers": [lambda env: env]}, "closure"),
        ({"wrappers": [{"id": "a.B", "size": 1}]}, '"id" and "kwargs"'),
        ({"batched": "no"}, "true or false"),
        ({"batched": True, "seed_each_episode": True}, "batched=False"),
    ],
)
def test_what_is_not_plain_data_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        EnvRecipe("X-v0", **options)


def test_lists_tuples_and_arrays_reach_the_env_as_they_were_given():
    kwargs = {"features": ["x", ("y", [1])], "shape": [2, 2], "table": np.eye(2, dtype=np.int8)}
    registry = SpecRegistry()
    registry.register("mine", EnvRecipe("toy_envs:Listed", kwargs=kwargs))
    features, shape, table = registry.resolve("mine").build().given
    assert features == kwargs["features"] and shape == (2, 2)  # whose default is a tuple
    assert table.dtype == np.int8 and (table == np.eye(2)).all()


def test_a_name_from_version_1_still_gives_tuples():
    (registry := SpecRegistry()).register("mine", EnvRecipe("toy_envs:Listed", kwargs={"features": ["x"]}))
    data = json.loads((path := next(registry.folder.glob("names/*.json"))).read_text())
    del data["recipe"]["tuples"]
    path.write_text(json.dumps(data))
    assert registry.resolve("mine").build().given[0] == ("x",)


def test_imports_may_name_a_function():
    assert SpecRegistry().get(EnvRecipe("Registered-v0", imports=["toy_envs:register_envs"])).action_space.n == 2


def test_both_spellings_of_an_import_path_share_an_entry():
    specs = (registry := SpecRegistry()).get("toy_envs:Counter")
    assert registry.lookup("toy_envs.Counter") == specs and len(registry.contents()["entries"]) == 1


@pytest.mark.parametrize("path", ["toy_envs.py:Walk", "tests/toy_envs.py:Walk"])
def test_a_file_in_the_place_of_a_module_is_named_as_that(path):
    with pytest.raises(ValueError, match="name a module, such as my_envs:Maze, and not a file"):
        SpecRegistry().resolve(path).build()
