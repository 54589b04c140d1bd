"""Keeping secrets out of all that rollspec stores or logs. The writers in `files.py` call this.

`conceal` replaces a string that holds a secret with a template, which names an environment variable in its place:
`"db://me:hunter22@host"` becomes `{"rollspec.environ": "db://me:${DB_PASSWORD}@host"}`. `reveal` fills the template in
again, or says which variable to set. In a template, `$$` stands for a dollar sign. `mask` is for what is only read by
people, and leaves text as text. `secret_patterns.py` says what counts as a secret.

A secret that was *typed*, and so is in no variable, is given one: `ROLLSPEC_PASSWORD`, then `ROLLSPEC_PASSWORD_2` and
so on. The files of one run must agree on which is which, so they are written inside `same_variables_throughout`.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from .secret_patterns import MIN_SECRET_LENGTH, find_typed_secrets, is_secret_entry, is_secret_variable

TEMPLATE = "rollspec.environ"  # This is the only key of a dict that stands for a concealed string.

_PLACEHOLDER = re.compile(r"\$\$|\$\{(?P<variable>\w+)\}")
_FIRST_TYPED_VARIABLE = "ROLLSPEC_PASSWORD"
_TYPED_VARIABLE = re.compile(_FIRST_TYPED_VARIABLE + r"(_\d+)?")

# The environment variables that are known to be secret in this process, whatever their names and values look like.
_declared_variables: set[str] = set()
# Inside `same_variables_throughout`, this has the variable that each typed secret has been given.
_typed_secrets: ContextVar[dict[str, str] | None] = ContextVar("typed secrets", default=None)


class MissingSecretError(ValueError):
    """Stored data names an environment variable in the place of a secret, and that variable is not set."""


def declare_secret(variables: Iterable[str]) -> None:
    """From now on, treat the values of these environment variables as secrets."""
    _declared_variables.update(variables)


def declared_variables() -> list[str]:
    """Return all that have been given to `declare_secret`, for another process to declare."""
    return sorted(_declared_variables)


@contextlib.contextmanager
def same_variables_throughout() -> Iterator[None]:
    """In this block, a typed secret keeps the variable that it is first given. An inner block changes nothing."""
    token = _typed_secrets.set(_typed_so_far())
    try:
        yield
    finally:
        _typed_secrets.reset(token)


def typed_variables() -> dict[str, str]:
    """Return what another process needs in its environment, to reveal the secrets that were typed in this block."""
    return {variable: secret for secret, variable in _typed_so_far().items()}


def _typed_so_far() -> dict[str, str]:
    typed = _typed_secrets.get()
    return {} if typed is None else typed


def conceal(data: Any, typed: bool = True) -> Any:
    """Return nested dicts, lists and tuples with a template for each string that holds a secret.

    The data is not changed, and each part of it that holds no secret is returned itself. With `typed=False`, only the
    values of environment variables count.
    """
    return _map_strings(data, _Secrets(data, _typed_so_far() if typed else None).concealed, on_template=dict)


def reveal(data: Any, given: Any = None) -> Any:
    """The reverse of `conceal`.

    Args:
        data: What was stored.
        given: What the program has typed again. A string of it serves for an unset variable, if it fits a template that
            the data has under the same key.

    Raises:
        MissingSecretError: A template names a variable that is not set.
    """
    retyped = _retyped_secrets(data, given) if given else {}
    return _map_strings(data, lambda text: text, on_template=lambda marked: _filled_in(marked[TEMPLATE], retyped))


def reveal_own(data: Any) -> Any:
    """As `reveal`, for what was concealed in this `same_variables_throughout`, whose typed secrets are still known."""
    typed = typed_variables()
    return _map_strings(data, lambda text: text, on_template=lambda marked: _filled_in(marked[TEMPLATE], typed))


def mask(data: Any, placeholder: str = "${{{}}}", typed: bool = True) -> Any:
    """As `conceal`, but every string stays a string, and every template becomes one. This cannot be reversed.

    `placeholder` is formatted with the name of a secret's variable.
    """
    masked = functools.partial(_Secrets(data, _typed_so_far() if typed else None).masked, placeholder=placeholder)
    return _map_strings(data, masked, on_template=lambda marked: marked[TEMPLATE])


def comparable(data: Any) -> Any:
    """Return JSON data without its secrets, in a form that is the same whether or not it has been stored meanwhile."""
    concealed = _map_strings(data, _Secrets(data, typed={}).concealed, on_template=dict)
    return json.loads(_TYPED_VARIABLE.sub(_FIRST_TYPED_VARIABLE, json.dumps(concealed)))


class _Found(NamedTuple):
    """The place of a secret in a string."""

    start: int
    end: int
    variable: str | None  # None for a typed secret.


class _Secrets:
    """The secrets of the environment as it is now, and those that were typed into some data.

    Args:
        typed: The variables that typed secrets have been given, to which this adds. With None, it finds none of those.
    """

    def __init__(self, data: Any, typed: dict[str, str] | None) -> None:
        self._finds_typed = typed is not None
        self._typed = {} if typed is None else typed
        # Such a value is a secret also where it has no key beside it, as among the saved arguments of a call.
        self._entry_values = _secret_entries(data) if self._finds_typed else []

    @functools.cached_property
    def _variables(self) -> dict[str, str]:
        """Each secret in the environment, and its variable. Data that has no strings never pays for this."""
        variables = {}
        for name, value in os.environ.items():
            is_declared = name in _declared_variables or _TYPED_VARIABLE.fullmatch(name) is not None
            if value and (is_declared or is_secret_variable(name, value)):
                variables[value] = name
        # The longest go first, since one secret may begin with another.
        return {secret: variables[secret] for secret in sorted(variables, key=len, reverse=True)}

    def concealed(self, text: str) -> str | dict[str, str]:
        found = self._find(text)
        if not found:
            return text
        return {TEMPLATE: self._replace(text, found, "${{{}}}", dollar="$$")}

    def masked(self, text: str, placeholder: str) -> str:
        return self._replace(text, self._find(text), placeholder, dollar="$")

    def _find(self, text: str) -> list[_Found]:
        """The places are in order, and do not overlap."""
        candidates = []
        for secret, variable in self._variables.items():
            candidates += [_Found(start, end, variable) for start, end in _places_of(secret, text)]
        if self._finds_typed:
            for secret in self._entry_values:
                if secret == text:
                    candidates.append(_Found(0, len(text), None))
            candidates += [_Found(start, end, None) for start, end in find_typed_secrets(text)]

        found: list[_Found] = []
        for candidate in sorted(candidates, key=lambda place: place.start):  # Of two at one place, the first is kept.
            if not found or candidate.start >= found[-1].end:
                found.append(candidate)
        return found

    def _replace(self, text: str, found: list[_Found], placeholder: str, dollar: str) -> str:
        parts = []
        position = 0
        for start, end, variable in found:
            if variable is None:
                variable = self._variable_for(text[start:end])
            parts.append(text[position:start].replace("$", dollar))
            parts.append(placeholder.format(variable))
            position = end
        parts.append(text[position:].replace("$", dollar))
        return "".join(parts)

    def _variable_for(self, typed_secret: str) -> str:
        """A new secret gets the first variable that stands for no other, here or in the environment."""
        if typed_secret not in self._typed:
            numbered = (f"{_FIRST_TYPED_VARIABLE}_{number}" for number in itertools.count(2))
            for variable in itertools.chain([_FIRST_TYPED_VARIABLE], numbered):
                if variable not in self._typed.values() and os.environ.get(variable, typed_secret) == typed_secret:
                    self._typed[typed_secret] = variable
                    break
        return self._typed[typed_secret]


def _places_of(secret: str, text: str) -> list[tuple[int, int]]:
    """A short secret could be part of any word, so it counts only as a whole string."""
    if secret not in text or (len(secret) < MIN_SECRET_LENGTH and secret != text):
        return []
    return [match.span() for match in re.finditer(re.escape(secret), text)]


def _secret_entries(data: Any) -> list[str]:
    """Return each string that is the value of a key such as `password`."""
    return list(dict.fromkeys(item for key, item in _entries_in(data) if is_secret_entry(key, item)))


def _entries_in(data: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the keys and values of every dict in nested data."""
    if isinstance(data, dict):
        for key, item in data.items():
            yield key, item
            yield from _entries_in(item)
    elif isinstance(data, list | tuple):
        for item in data:
            yield from _entries_in(item)


def _retyped_secrets(stored: Any, given: Any) -> dict[str, str]:
    """Return them by variable. One that several of the given strings could fill is left out."""
    templates = {(key, item[TEMPLATE]) for key, item in _entries_in(stored) if _is_template(item)}
    texts = {(key, item) for key, item in _entries_in(given) if isinstance(item, str)}
    candidates: dict[str, set[str]] = {}
    for (key, template), (given_key, text) in itertools.product(templates, texts):
        if key == given_key:
            for variable, secret in _secrets_that_fill(template, text).items():
                candidates.setdefault(variable, set()).add(secret)
    return {variable: secrets.pop() for variable, secrets in candidates.items() if len(secrets) == 1}


def _is_template(value: object) -> bool:
    return isinstance(value, dict) and TEMPLATE in value


def _secrets_that_fill(template: str, text: str) -> dict[str, str]:
    """Return the typed secrets with which the template becomes this text, by variable. Empty if none would do."""
    pattern = ""
    variables = []
    position = 0
    for placeholder in _PLACEHOLDER.finditer(template):
        pattern += re.escape(template[position : placeholder.start()])
        position = placeholder.end()
        if placeholder["variable"] is None:
            pattern += re.escape("$")
        else:
            pattern += "(.+)"
            variables.append(placeholder["variable"])
    match = re.fullmatch(pattern + re.escape(template[position:]), text)
    if match is None:
        return {}
    filled = zip(variables, match.groups(), strict=True)
    return {variable: secret for variable, secret in filled if _TYPED_VARIABLE.fullmatch(variable)}


def _map_strings(data: Any, on_text: Callable[[str], Any], on_template: Callable[[Mapping[str, str]], Any]) -> Any:
    """A container in which nothing changes is not copied, so a module's `state_dict` keeps its class and metadata."""

    def visit(value: Any) -> Any:
        if isinstance(value, str):
            result = on_text(value)
            return value if result == value else result
        if isinstance(value, dict):
            if TEMPLATE in value:
                return on_template(value)
            entries = {key: item if _are_specs(key, item) else visit(item) for key, item in value.items()}
            return value if _are_identical(entries.values(), value.values()) else entries
        if isinstance(value, list | tuple):
            items = [visit(item) for item in value]
            if _are_identical(items, value):
                return value
            return tuple(items) if isinstance(value, tuple) else items
        return value

    return visit(data)


def _are_identical(items: Iterable[object], others: Iterable[object]) -> bool:
    return all(item is other for item, other in zip(items, others, strict=True))


def _are_specs(key: object, value: object) -> bool:
    """Stored specs must stay as they are, to be compared. A `Text` space's alphabet holds the password 123456."""
    if key not in ("specs", "policy_specs") or not isinstance(value, dict):
        return False
    return "observation_space" in value or "torchrl" in value


def _filled_in(template: str, typed: Mapping[str, str]) -> str:
    def fill_in(match: re.Match[str]) -> str:
        variable = match["variable"]
        if variable is None:
            return "$"
        if variable not in os.environ:
            if variable in typed:
                return typed[variable]
            raise MissingSecretError(
                f"{template!r} holds a secret that was not stored. Set the environment variable {variable}."
            )
        declare_secret([variable])  # What was left out of one file must not reach the next.
        return os.environ[variable]

    return _PLACEHOLDER.sub(fill_in, template)
