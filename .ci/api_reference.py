"""Prepares the public names for the site's API reference, and fails the build if one is undocumented.

This is an extension of Griffe, which reads the source for `make docs`. `zensical.toml` names it.
"""

from collections.abc import Iterator
from pathlib import Path

import griffe

PAGES = Path(__file__).parents[1] / "docs" / "api"


class PublicNames(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: object) -> None:
        lines = {line for page in PAGES.glob("*.md") for line in page.read_text().splitlines()}
        problems = []
        for path, definition in public_names(pkg):
            if f"::: {path}" not in lines:
                problems.append(f'no page in {PAGES} has the line "::: {path}"')
            if not definition.docstring:
                problems.append(f"{path} has no docstring")
            if isinstance(definition, griffe.Class):
                hide_private_arguments(definition)
                problems += [f"{path}.{name} has no docstring" for name in undocumented_members(definition)]
        if problems:
            raise ValueError("the API reference is not whole:\n" + "\n".join(problems))


def public_names(root: griffe.Module) -> Iterator[tuple[str, griffe.Object]]:
    """Yield the import path and the definition of each name in the `__all__` of rollspec or one of its packages."""
    for package in [root, *root.modules.values()]:
        for name in package.exports or ():
            member = package.members[str(name)]
            yield f"{package.path}.{name}", member.final_target if member.is_alias else member


def hide_private_arguments(cls: griffe.Class) -> None:
    """A dataclass's private fields are among its constructor's arguments, but users never give them."""
    constructor = cls.members.get("__init__")
    if isinstance(constructor, griffe.Function):
        public = [parameter for parameter in constructor.parameters if not parameter.name.startswith("_")]
        constructor.parameters = griffe.Parameters(*public)


def undocumented_members(cls: griffe.Class) -> Iterator[str]:
    """Yield the public methods and properties that have no docstring, here or in a base class."""
    ancestors = cls.mro()
    # Other libraries are not read, so it cannot be told which members of their subclasses they document.
    has_foreign_base = any(
        base.canonical_path.startswith(("gymnasium.", "torchrl.")) for each in [cls, *ancestors] for base in each.bases
    )
    if has_foreign_base:
        return
    for name, member in cls.members.items():
        if name.startswith("_") or not (member.is_function or "property" in member.labels):
            continue
        if not any(name in each.members and each.members[name].docstring for each in [cls, *ancestors]):
            yield name
