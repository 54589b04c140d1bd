"""Keeping secrets out of what is stored or logged. Text that held one becomes a template of environment variables."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping
from typing import Any

TEMPLATE = "rollspec.environ"  # the one key of a dict that stands for such text
SECRET_NAME = re.compile(r"(?i)(^|[_.])((api|access)?key|token|secret|pass|credentials?|auth)([_.]|$)|passw(or)?d")
_TYPED = "ROLLSPEC_PASSWORD"  # stands for a password that no variable holds
_IN_URI = re.compile(
    r"(?i)(://[^/@:\s]*:)(?!\$\{)[^\s]+(?=@[^@]*$)|([?&;]\w*(?:password|pwd|token|secret|key)=)(?!\$\{)[^&;\s]+"
)
_SHORTEST = 6  # a shorter value could be part of any word


def conceal(data: Any, variables: Collection[str] = (), typed: bool = True) -> Any:
    """Hide these variables, any that look secret, and with `typed` any other password in a URI."""
    secrets = {
        value: name
        for name, value in os.environ.items()
        if name in variables or SECRET_NAME.search(name) or _IN_URI.search(value) or re.search("://[^/]+@", value)
        if len(value) >= _SHORTEST or (value and name in variables)
    }

    def visit(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value) if TEMPLATE in value else {key: visit(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(visit, value))
        if not isinstance(value, str):
            return value
        found = sorted((s for s in secrets if (s in value if len(s) >= _SHORTEST else s == value)), key=len)[::-1]
        parts = re.split(f"({'|'.join(map(re.escape, found))})", value) if found else [value]
        text = "".join(f"${{{secrets[part]}}}" if part in found else part.replace("$", "$$") for part in parts)
        hidden = mask_uri_passwords(text, f"${{{_TYPED}}}") if typed else text
        return {TEMPLATE: hidden} if found or hidden != text else value

    return visit(data)


def mask_uri_passwords(text: str, mask: str = "***") -> str:
    return _IN_URI.sub(lambda found: (found[1] or found[2]) + mask, text)


def reveal(template: str) -> str:
    def value(found: re.Match[str]) -> str:
        if found[1] and found[1] not in os.environ:
            raise ValueError(
                f"{template!r} holds a secret that was not stored. Set the environment variable {found[1]}."
            )
        return os.environ[found[1]] if found[1] else "$"

    return re.sub(r"\$\$|\$\{(\w+)\}", value, template)
