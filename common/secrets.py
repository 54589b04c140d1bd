"""Keeping secrets out of what a run stores or logs.

`conceal` replaces a string that holds a secret with a template, which names the environment variable in its place:
`"db://me:hunter22@host"` becomes `{"rollspec.environ": "db://me:${DB_PASSWORD}@host"}`. `reveal` fills the template in
again when a run is resumed. In a template, `$$` stands for a dollar sign.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping
from typing import Any

TEMPLATE = "rollspec.environ"  # This is the only key of a dict that stands for a concealed string.

# This finds the names of environment variables and config keys that probably hold a secret.
SECRET_NAME = re.compile(
    r"""
    (^|[_.]) ((api|access)?key|token|secret|pass|credentials?|auth) ([_.]|$)  # one of these as a whole word
    | passw(or)?d
    """,
    re.IGNORECASE | re.VERBOSE,
)

# This finds a password in a URI, with the text that leads up to it. One that is already a `${VARIABLE}` does not count.
_URI_PASSWORD = re.compile(
    r"""
    (?P<user> ://[^/@:\s]*: ) (?!\$\{) [^\s]+ (?=@[^@]*$)                           # ://user:PASSWORD@host
    | (?P<parameter> [?&;]\w*(?:password|pwd|token|secret|key)= ) (?!\$\{) [^&;\s]+  # ?token=PASSWORD
    """,
    re.IGNORECASE | re.VERBOSE,
)
_URI_WITH_USER = re.compile("://[^/]+@")  # The user's name may itself be a token.
_PLACEHOLDER = re.compile(r"\$\$|\$\{(?P<variable>\w+)\}")

_FALLBACK_VARIABLE = "ROLLSPEC_PASSWORD"  # A template names this for a password that no variable holds.
_MIN_SECRET_LENGTH = 6  # A shorter value could be part of any word.


def conceal(data: Any, variables: Collection[str] = (), typed: bool = True) -> Any:
    """Return a copy of nested data in which each string that holds a secret is a template. Tuples become lists.

    Args:
        data: Dicts, lists and tuples, with anything inside.
        variables: Environment variables that are secret, besides those that look so by their names or values.
        typed: Whether to hide also a password that was typed into a URI, and so is in no variable.
    """
    secrets = _secrets_in_environment(variables)

    def visit(value: Any) -> Any:
        if isinstance(value, Mapping):
            if TEMPLATE in value:
                return dict(value)
            return {key: visit(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [visit(item) for item in value]
        if isinstance(value, str):
            return _conceal_text(value, secrets, typed)
        return value

    return visit(data)


def _secrets_in_environment(known_variables: Collection[str]) -> dict[str, str]:
    """Map each secret value to the name of the variable that holds it."""
    secrets = {}
    for name, value in os.environ.items():
        is_known = name in known_variables and value != ""
        if is_known or _looks_secret(name, value):
            secrets[value] = name
    return secrets


def _looks_secret(name: str, value: str) -> bool:
    if len(value) < _MIN_SECRET_LENGTH:
        return False
    return bool(SECRET_NAME.search(name) or _URI_PASSWORD.search(value) or _URI_WITH_USER.search(value))


def _conceal_text(text: str, secrets: Mapping[str, str], typed: bool) -> str | dict[str, str]:
    """Return the dict with a template, or the text itself if it holds no secret."""
    present = {secret: name for secret, name in secrets.items() if _holds(text, secret)}
    template = _as_template(text, present)
    masked = template
    if typed:
        masked = mask_uri_passwords(template, _placeholder(_FALLBACK_VARIABLE))
    if present or masked != template:
        return {TEMPLATE: masked}
    return text


def _holds(text: str, secret: str) -> bool:
    if len(secret) < _MIN_SECRET_LENGTH:
        return text == secret
    return secret in text


def _as_template(text: str, secrets: Mapping[str, str]) -> str:
    """Put its variable in the place of each secret, and double every other dollar sign."""
    replacements = {"$": "$$"}
    for secret, name in secrets.items():
        replacements[secret] = _placeholder(name)
    # The longest go first, since one secret may begin with another.
    longest_first = sorted(replacements, key=len, reverse=True)
    pattern = "|".join(re.escape(part) for part in longest_first)
    return re.sub(pattern, lambda match: replacements[match.group()], text)


def _placeholder(variable: str) -> str:
    return "${" + variable + "}"


def mask_uri_passwords(text: str, mask: str = "***") -> str:
    """Put `mask` in the place of each password in a URI."""

    def replace(match: re.Match[str]) -> str:
        if match["user"] is not None:
            return match["user"] + mask
        return match["parameter"] + mask

    return _URI_PASSWORD.sub(replace, text)


def reveal(template: str) -> str:
    """Fill in a template from the environment.

    Raises:
        ValueError: It names a variable that is not set.
    """

    def fill_in(match: re.Match[str]) -> str:
        variable = match["variable"]
        if variable is None:
            return "$"
        if variable not in os.environ:
            raise ValueError(
                f"{template!r} holds a secret that was not stored. Set the environment variable {variable}."
            )
        return os.environ[variable]

    return _PLACEHOLDER.sub(fill_in, template)
