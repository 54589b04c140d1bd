"""What counts as a secret, and that it comes back from the environment."""

from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest

from rollspec.common.secrets import TEMPLATE, comparable, conceal, mask, reveal, reveal_own, same_variables_throughout
from rollspec.common.serializable import from_serializable, to_typed_json


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("db://me:{}@host/$x", "pw"),
        ("redis://:{}@host:6379", "a/b@c$d"),
        ("https://{}@host/path", "t0k3n"),
        ("git+https://{}:x-oauth-basic@host", "t0k3n"),
        ("nats://{}@host", "a-long-t0k3n"),
        ("https://host/?a=1&api-key={}&b=2", "k"),
        ("https://host/blob?sig={}", "c2lnbg%3D"),
        ("host=db password={} user=me", "pw"),
        ("+env.kwargs.api_key='{}'", "a-long-key"),
        ("+env.kwargs={{user:me,password:{}}}", "pw"),
    ],
)
def test_a_typed_secret_is_left_out_and_is_asked_for_by_name(text, secret, monkeypatch):
    stored = conceal(text.format(secret))
    assert mask(text.format(secret)) == text.format("${ROLLSPEC_PASSWORD}")
    assert conceal(stored) == stored and conceal(stored[TEMPLATE]) == stored[TEMPLATE]
    with pytest.raises(ValueError, match="Set the environment variable ROLLSPEC_PASSWORD"):
        reveal(stored)
    monkeypatch.setenv("ROLLSPEC_PASSWORD", secret)
    assert reveal(stored) == text.format(secret) and conceal(text.format(secret)) == stored


def test_what_only_resembles_a_secret_is_not_even_copied():
    texts = ["ssh://git@host/repo", "http://host:8080/@me", "me@host", "https://${oc.env:TOKEN}@host", "$5"]
    data = OrderedDict(texts=texts, key="observation", secret="crane", eos_token="<|endoftext|>", password=None)
    assert conceal(data) is data


def test_a_value_under_a_telling_key_is_secret_wherever_it_stands():
    stored = conceal({"calls": [("login", "pw")], "db_password": "pw", "headers": {"Authorization": "Bearer abc"}})
    assert "pw" not in str(stored) and "abc" not in str(stored)


def test_two_passwords_never_share_a_variable(monkeypatch):
    first, second = "db://me:one@here", "db://me:two@there"
    with same_variables_throughout():
        stored = [conceal(first), conceal(second), conceal(first)]
    assert comparable(stored) == comparable([first, second, first])
    monkeypatch.setenv("ROLLSPEC_PASSWORD", "one")
    assert conceal(second) == stored[1]
    with pytest.raises(ValueError, match="ROLLSPEC_PASSWORD_2"):
        reveal(stored)
    monkeypatch.setenv("ROLLSPEC_PASSWORD_2", "two")
    assert reveal(stored) == [first, second, first]


def test_a_secret_in_a_path_a_tuple_or_an_array_comes_back(monkeypatch):
    monkeypatch.setenv("SIM_TOKEN", "s3cr3t")
    given = [Path("keys/s3cr3t"), ("s3cr3t",), np.array(["s3cr3t", "other"]), {1: "s3cr3t"}]
    stored = conceal(to_typed_json(given, "given"))
    assert "s3cr3t" not in str(stored) and repr(from_serializable(stored)) == repr(given)


def test_a_variable_that_was_left_out_of_one_file_is_left_out_of_the_next(monkeypatch):
    monkeypatch.setenv("PLAINLY_NAMED", "s3cr3t")
    stored = {TEMPLATE: "${PLAINLY_NAMED}"}
    assert conceal(reveal(stored)) == stored


@pytest.mark.parametrize(
    ("variable", "value", "is_secret"),
    [
        ("KEY_LAYOUT", "qwerty", False),
        ("TOKEN_LIMIT", "100000", False),
        ("METRIC_KEY", "return", False),
        ("SIM_AUTH_MODE", "disabled", False),
        ("SIM_KEY", "qwerty", True),
        ("API_KEY_PROD", "qwerty", True),
        ("TOKEN_SIM", "s3cr3t", True),
    ],
)
def test_a_variable_that_holds_a_plain_setting_is_no_secret(variable, value, is_secret, monkeypatch):
    monkeypatch.setenv(variable, value)
    assert mask(f"a {value}") == (f"a ${{{variable}}}" if is_secret else f"a {value}")


def test_a_language_models_tokens_and_a_games_are_no_secrets():
    data = {"stop_token": "Observation:", "player_token": "red_circle", "overrides": ["+env.kwargs.pad_token=PADDING!"]}
    assert conceal(data) is data
    assert "red_circle" not in str(conceal({"sim_token": "red_circle"}))


def test_a_secret_that_is_typed_again_in_the_same_place_needs_no_variable():
    given = {"uri": "db://me:a@b@host/$x", "password": "pw"}
    data = {"attrs": given, "calls": [("set", given["uri"])]}
    assert reveal(conceal(data), given=[given]) == data
    for other in [{"uri": "db://me:pw@elsewhere"}, {"url": given["uri"]}, [given, {"uri": "db://me:pw@host/$x"}]]:
        with pytest.raises(ValueError, match="Set the environment variable"):
            reveal(conceal({"uri": given["uri"]}), given=other)


def test_what_a_block_has_concealed_comes_back_in_it_with_no_variable():
    uris = ["db://me:one@here", "db://me:two@there"]
    with same_variables_throughout():
        assert reveal_own([conceal(uri) for uri in uris]) == uris
