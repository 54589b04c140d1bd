"""What counts as a secret. `secrets.py` takes those out of what is written."""

from __future__ import annotations

import functools
import re

MIN_SECRET_LENGTH = 6  # A shorter value could be part of any word.

# This finds the names of environment variables that probably hold a secret, and of config keys that read such a one.
SECRET_NAME = re.compile(
    r"""
    (^|[_.]) ((api|access)?key|token|secret|pass|credentials?|auth) ([_.]|$)  # one of these as a whole word
    | passw(or)?d
    """,
    re.IGNORECASE | re.VERBOSE,
)

# These names say something about a key or a token, as `KEY_LAYOUT` and `TOKEN_LIMIT` do, or name a key of a dict.
_SETTING_NAME = re.compile(
    r"""
    ^ (key|token|pass|auth) _ [a-z_]+ $
    | _ (layout|limit|length|size|count|name|type|mode|method|format) $
    | (^|_) (obs|observation|action|reward|info|metric|score|sort) _key $
    """,
    re.IGNORECASE | re.VERBOSE,
)
_SETTING_VALUE = re.compile(r"[a-z_]{1,15}|\d{1,9}")  # A word or a number.

# These are a language model's tokens, and a game's.
_WORDS_BEFORE_PLAIN_TOKEN = "bos eos pad unk sep cls mask start stop end first last next action answer goal player"
_TOKEN = "".join(f"(?<!{word}_)" for word in _WORDS_BEFORE_PLAIN_TOKEN.split()) + "token"

# A typed value needs a plainer name than a variable: an env's `key` or `secret` is more likely a part of its game.
_PASSWORD_NAME = r"passw(?:or)?d|passphrase|pwd"
_TOKEN_NAME = rf"{_TOKEN}|authorization|(?:api|access|secret|private|license)[-_]?key|(?:api|app|client)[-_]?secret"
_PASSWORD_KEY = re.compile(rf"(?:{_PASSWORD_NAME})$", re.IGNORECASE)
_TOKEN_KEY = re.compile(rf"(?:{_TOKEN_NAME})$", re.IGNORECASE)
_TOKEN_VALUE = re.compile(r"[^<\[].{7,}")  # A tokenizer's `eos_token` is short, or in brackets.

# In each pattern, the one group is the secret. A `${VARIABLE}` that stands for one is none.
_VALUE = r"""( (?!\$\{) [^&;\s'"] (?: [^&;\s]* [^&;\s'"}] )? )"""
_TYPED_SECRETS = [
    re.compile(pattern, re.IGNORECASE | re.VERBOSE)
    for pattern in (
        # https://TOKEN@host. Other schemes have users with no password, as ssh://git@host does, of short names.
        r"(?:http|ws)s?:// ([^/?\#@:\s{]+) (?: :|:x-oauth-basic )? @",
        r":// ([^/?\#@:\s{]{10,}) @",
        # ://user:PASSWORD@host, but not ://host:8080/@user. The password may itself hold a slash or an at sign.
        r":// (?: \$\{[^}]*\} | [^/@:\s{] )* : (?!\$\{ | \d+[/?\#] | x-oauth-basic@) ((?: (?!://)\S )+) @",
        # ?token=TOKEN
        rf"[?&;] [\w-]* (?: {_PASSWORD_NAME}|token|secret|key|signature|(?<!\w)sig|(?<!\w)auth ) = {_VALUE}",
        # password=PASSWORD, as in an override or a database's connection string.
        rf"""(?: {_PASSWORD_NAME} ) = ['"]? {_VALUE}""",
        rf"""(?: {_TOKEN_NAME} ) = ['"]? (?=[^<\[\s]\S{{7}}) {_VALUE}""",
        # {password:PASSWORD}, as in an override.
        rf"""[{{,] \s* [\w-]* (?: {_PASSWORD_NAME}|{_TOKEN_NAME} ) : \s* ['"]? (?!\$\{{) ([^\s,'"}}]+)""",
    )
]
_URI_WITH_USER = re.compile("://[^/]+@")  # The user's name may itself be a token.


@functools.lru_cache(maxsize=1024)
def is_secret_variable(name: str, value: str) -> bool:
    """Whether an environment variable looks secret, by its name or its value."""
    if len(value) < MIN_SECRET_LENGTH:
        return False
    if _SETTING_NAME.search(name) and _SETTING_VALUE.fullmatch(value):
        return False
    return bool(SECRET_NAME.search(name) or find_typed_secrets(value) or _URI_WITH_USER.search(value))


def is_secret_entry(key: object, value: object) -> bool:
    """Whether an entry of a dict is a secret, as `{"password": "hunter22"}` is."""
    if not isinstance(key, str) or not isinstance(value, str) or not value or "${" in value:
        return False
    if _PASSWORD_KEY.search(key):
        return True
    return bool(_TOKEN_KEY.search(key) and _TOKEN_VALUE.match(value))


def find_typed_secrets(text: str) -> list[tuple[int, int]]:
    """Return the start and the end of each password or token that the text around it gives away. They may overlap."""
    if not any(sign in text for sign in "@={"):
        return []
    return [match.span(1) for pattern in _TYPED_SECRETS for match in pattern.finditer(text)]
