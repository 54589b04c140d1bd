import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import toy_envs
from gymnasium import spaces
from support import SAMPLES, python, script

from rollspec.collectors import EnvError
from rollspec.specs import EnvRecipe, SpecRegistry

COUNTER = EnvRecipe("toy_envs:Counter", kwargs={"log": "built"})


def builds():
    return Path("built").read_text().split() if Path("built").exists() else []


@pytest.fixture
def registry():
    return SpecRegistry()


def test_a_miss_builds_once_in_another_process_and_a_hit_builds_nothing(registry):
    assert registry.lookup(COUNTER) is None and not builds()
    specs = registry.get(COUNTER)
    assert specs.action_space == spaces.Discrete(2)
    assert SpecRegistry().get(COUNTER) == specs
    assert len(builds()) == 1 and builds()[0] != str(toy_envs.Counter().pid())


def test_a_hit_imports_neither_torch_nor_the_simulator(registry):
    registry.get("HalfCheetah-v5")
    code = "import sys; from rollspec.cli import main; main(['specs', 'HalfCheetah-v5']); print(sorted(sys.modules))"
    *table, modules = python("-c", code).stdout.splitlines()
    assert "(17,)" in "".join(table) and "'gymnasium'" in modules
    assert not any(f"'{name}'" in modules for name in ("torch", "mujoco", "hydra"))


def test_a_recipes_name_persists_and_is_not_rebound_by_accident(registry):
    registry.register("task", COUNTER)
    registry.register("task", COUNTER)
    assert not builds()
    python("-c", "from rollspec.specs import SpecRegistry; SpecRegistry().get('task')")
    assert registry.lookup(COUNTER) is not None
    for name, message in [("task", "already stands for"), ("CartPole-v1", "gymnasium id")]:
        with pytest.raises(ValueError, match=message):
            registry.register(name, "Pendulum-v1")
        registry.register(name, EnvRecipe("Pendulum-v1"), replace=True)
        assert registry.get(name).observation_space.shape == (3,)


def test_a_recipe_can_add_to_a_name(registry):
    registry.register("task", EnvRecipe("toy_envs:Sized", environ={"TOY_SIZE": "3"}))
    assert registry.get(EnvRecipe("task", kwargs={"high": 2})).observation_space == spaces.Box(-2, 2, (3,))


def test_a_closure_is_cached_only_under_a_name(registry):
    closure = partial(toy_envs.Counter, log="built")
    registry.get(closure)
    assert registry.lookup(closure) is None
    registry.register("mine", closure)
    registry.get("mine")
    code = "from rollspec.specs import SpecRegistry; print(SpecRegistry().lookup('mine').action_space)"
    assert python("-c", code).stdout == "Discrete(2)\n" and len(builds()) == 2
    registry.register("mine", toy_envs.Hoarder, replace=True)
    assert registry.lookup("mine") is None


def test_an_upgrade_refreshes_the_entry_and_an_absent_package_does_not(registry, tmp_path, monkeypatch):
    (info := tmp_path / "site" / "my_sim-1.0.dist-info").mkdir(parents=True)
    (info / "top_level.txt").write_text("simulator\n")
    (info / "METADATA").write_text("Name: my-sim\nVersion: 1.0\n")
    (info.parent / "simulator.py").write_text("import toy_envs\nclass Env(toy_envs.Counter): pass\n")
    monkeypatch.syspath_prepend(info.parent)
    recipe = EnvRecipe("simulator.Env", kwargs={"log": "built"})
    registry.get(recipe)
    (info / "METADATA").write_text("Name: my-sim\nVersion: 2.0\n")
    assert registry.lookup(recipe) is None
    registry.get(recipe)
    shutil.rmtree(info.parent)
    assert registry.lookup(recipe) is not None and len(builds()) == 2
    assert "simulator" not in sys.modules


@pytest.mark.parametrize(
    "damage", [lambda t: "", lambda t: t[:99], lambda t: "[]", lambda t: t.replace("Discrete", "D")]
)
def test_a_corrupt_entry_is_a_miss(registry, damage):
    specs = registry.get(COUNTER)
    (path,) = registry.folder.glob("*.json")
    path.write_text(damage(path.read_text()))
    assert registry.lookup(COUNTER) is None
    assert registry.get(COUNTER) == specs == registry.lookup(COUNTER)


def test_a_newer_entry_is_refused_and_kept(registry):
    registry.get(COUNTER)
    (path,) = registry.folder.glob("*.json")
    path.write_text(newer := path.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(ValueError, match="Upgrade rollspec"):
        registry.get(COUNTER)
    assert path.read_text() == newer
    assert registry.forget(COUNTER)


@pytest.mark.slow
def test_eight_writers_leave_one_whole_entry(registry):
    code = "from rollspec.specs import SpecRegistry; SpecRegistry().refresh('CartPole-v1')"
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda _: python("-c", code), range(8)))
    assert len(list(registry.folder.iterdir())) == 1 and registry.lookup("CartPole-v1")


def test_an_unwritable_cache_is_a_warning():
    Path("file").touch()  # permissions would not stop root
    registry = SpecRegistry("file/cache")
    with pytest.warns(UserWarning, match="cannot write to the spec cache"):
        registry.register("task", COUNTER)
        assert registry.get("task").action_space.n == 2


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("CartPol-v1", "Did you mean: `CartPole`"),
        ("no_such_module:Env", "cannot import"),
        (EnvRecipe("toy_envs:Faulty", kwargs={"fault": "kill", "where": "constructor"}), "SIGKILL"),
        (EnvRecipe("toy_envs:Faulty", kwargs={"where": "first reset"}), r"reset\(\): RuntimeError: boom"),
        (lambda: 3, "neither a gymnasium nor a TorchRL env"),
    ],
)
def test_an_env_that_cannot_be_built_says_why_and_writes_nothing(registry, env, message):
    with pytest.raises(EnvError, match=message):
        registry.get(env)
    assert not registry.folder.exists()


@pytest.mark.parametrize(
    "space",
    [
        spaces.Sequence(spaces.Discrete(2)),
        spaces.Graph(spaces.Discrete(2), None),
        spaces.OneOf([spaces.Discrete(2)]),
    ],
)
def test_a_space_of_no_fixed_shape_is_refused_by_key(registry, space):
    with pytest.raises(EnvError, match=rf"observation.items is a {type(space).__name__} space.*wrapper"):
        registry.get(partial(toy_envs.Echo, spaces.Dict(items=space)))


def test_a_missing_extra_names_the_install_command(registry, tmp_path, monkeypatch):
    (tmp_path / "ale_py.py").write_text("raise ModuleNotFoundError(\"No module named 'ale_py'\")")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(EnvError, match=r"pip install .*\[atari\]"):
        registry.get("ALE/Pong-v5")


def test_an_export_lets_a_machine_without_the_simulator_build_the_policy(registry, tmp_path, monkeypatch):
    (tmp_path / "simulator.py").write_text("from toy_envs import Masked as Env")
    monkeypatch.syspath_prepend(tmp_path)
    registry.register("task", "simulator:Env")
    registry.export_file("specs.json", ["task"])
    import torch

    from rollspec.policies import actor_critic

    torch.save(actor_critic(registry.get("task")).state_dict(), "weights.pt")
    (tmp_path / "simulator.py").unlink()
    source = """
    import torch
    from rollspec.policies import actor_critic
    from rollspec.specs import SpecRegistry
    registry = SpecRegistry("elsewhere")
    registry.import_file("specs.json")
    print(actor_critic(registry.get("task")).load_state_dict(torch.load("weights.pt")))
    """
    assert "All keys matched" in python(script(source), warm=True).stdout


def huge_box(data):
    data["entries"][-1]["specs"]["observation_space"].update(shape=[10**6, 10**6], low=0, high=1)
    return json.dumps(data)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: json.dumps(data | {"version": 2}), "newer"),
        (lambda data: " " * 2**25 + json.dumps(data), "size limit"),
        (lambda data: "[" * 10**6, "nesting limit"),
        (lambda data: "[" * 200 + "]" * 200, "nesting limit"),
        (huge_box, "size limit"),
        (lambda data: json.dumps(data | {"entries": [*data["entries"], 5]}), "damaged"),
        (lambda data: json.dumps(data)[:-5], "not valid JSON"),
    ],
)
def test_a_bad_export_is_refused_whole(registry, change, message):
    Path("bad.json").write_text(change(json.loads((SAMPLES / "export-v1.json").read_text())))
    with pytest.raises(ValueError, match=message):
        registry.import_file("bad.json")
    assert not registry.folder.exists()


@pytest.mark.filterwarnings("ignore:.*other versions are installed")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_exports_open_however_they_were_saved(registry, encoding):
    Path("specs.json").write_text((SAMPLES / "export-v1.json").read_text(), encoding, newline="\r\n")
    assert registry.import_file("specs.json") == 2
    assert registry._entry("taxi").specs.observation_spec["action_mask"].shape == (6,)


def test_a_version_1_cache_opens():
    registry = SpecRegistry(shutil.copytree(SAMPLES / "cache-v1", "old"))
    assert registry._entry("taxi").specs.observation_space == spaces.Discrete(500)
    assert registry._entry("torchrl-pendulum").specs.observation_spec["observation"].shape == (3,)


def test_shadowing_an_id_again_does_not_stack_its_wrappers():
    recipe = EnvRecipe(
        "Pendulum-v1", wrappers=[{"id": "gymnasium.wrappers.FrameStackObservation", "kwargs": {"stack_size": 4}}]
    )
    registry = SpecRegistry()
    for _ in range(2):
        registry.register("Pendulum-v1", recipe, replace=True)
    registry.register("alias", "Pendulum-v1")
    registry.export_file("specs.json")
    registry.import_file("specs.json", replace=True)
    assert [registry.get(name).observation_space.shape for name in ("Pendulum-v1", "alias")] == [(4, 3)] * 2


def test_a_file_in_place_of_a_module_is_named():
    with pytest.raises(EnvError, match="not a file"):
        SpecRegistry().get("./mazes.py:Maze")
