import json
from pathlib import Path

import pytest
from support import rollspec

from rollspec.cli import main
from rollspec.specs import EnvRecipe, EnvSpecs, SpecRegistry


@pytest.fixture
def specs(capsys):
    def command(*arguments):
        main(["specs", *arguments])
        return capsys.readouterr().out

    return command


def test_a_table_or_json(specs):
    assert [line.split()[:2] for line in specs("Taxi-v4").splitlines()[2:]] == [
        ["observation", "index"], ["action_mask", "binary"], ["action", "index"], ["reward", "box"],
    ]  # fmt: skip
    assert EnvSpecs.from_dict(json.loads(specs("Taxi-v4", "--json"))) == SpecRegistry().lookup("Taxi-v4")


def test_what_an_env_prints_stays_out_of_the_json():
    Path("noisy.py").write_text("print('hello')\nfrom toy_envs import Counter")
    assert json.loads(rollspec("specs", "noisy:Counter", "--json").stdout)["action_space"]["n"] == 2


def test_register_list_refresh_export_forget_and_import(specs, monkeypatch):
    Path("mine.yaml").write_text("id: toy_envs:Sized\r\nkwargs: {high: 2}\r\n", "utf-8-sig")
    specs("mine.yaml", "--register", "mine")
    assert "not built yet" in specs() and "(1,)" in specs("mine")
    assert SpecRegistry().lookup(EnvRecipe("toy_envs:Sized", kwargs={"high": 2}))
    monkeypatch.setenv("TOY_SIZE", "3")
    assert "(3,)" not in specs("mine") and "cached" in specs("--refresh") and "(3,)" in specs("mine")
    specs("--export", "all.json")
    specs("mine", "--forget")
    assert json.loads(specs("--list", "--json")) == {"entries": [], "names": {}}
    monkeypatch.delenv("TOY_SIZE")
    assert "imported 1" in specs("--import", "all.json") and "(3,)" in specs("mine")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["CartPol-v1"], "Did you mean"),
        (["CartPole-v1", "--forget"], "not in the cache"),
        (["--import", "none.json"], "No such file"),
        (["bad.yaml"], "no field 'wrapper'"),
    ],
)
def test_a_mistake_gets_a_short_message(specs, arguments, message):
    Path("bad.yaml").write_text("id: CartPole-v1\nwrapper: []")
    with pytest.raises(SystemExit, match=message) as caught:
        specs(*arguments)
    assert "Traceback" not in caught.value.code


@pytest.mark.parametrize(("env", "code"), [("CartPole-v1", 0), ("toy_envs:GlobalNoise", 1)])
def test_check_exits_as_it_found(env, code, capsys):
    with pytest.raises(SystemExit) as caught:
        main(["check", env, "--steps", "20"])
    assert caught.value.code == code and ("FAILED" in capsys.readouterr().out) == code
