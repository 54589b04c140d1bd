"""`rollspec specs`"""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from typing import Any

from ...common.text import format_table
from ...specs import EnvRecipe, EnvSpecs, SpecRegistry
from ..env_argument import ENV_HELP, env_from


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("rollspec specs", description="Show an env's specs. With no ENV, list the cache.")
    parser.add_argument("envs", nargs="*", metavar="ENV", help=ENV_HELP)
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--list", action="store_true", help="list the cached envs and the names")
    action.add_argument("--refresh", action="store_true", help="build the envs again; by default, all cached recipes")
    action.add_argument("--forget", action="store_true", help="remove the envs' entries, and the names given")
    action.add_argument("--register", metavar="NAME", help="let NAME stand for ENV")
    action.add_argument("--export", metavar="FILE", help="write the envs' entries to FILE; by default, all")
    action.add_argument("--import", metavar="FILE", dest="source", help="add the entries of an exported FILE")
    parser.add_argument("--replace", action="store_true", help="let --register or --import rebind a name")
    args = parser.parse_intermixed_args(argv)
    registry, envs = SpecRegistry(), [env_from(argument) for argument in args.envs]
    if (args.list or args.source) and envs:
        parser.error("--list and --import take no ENV")
    if (args.forget and not envs) or (args.register and len(envs) != 1):
        parser.error("name the ENV to forget or register")
    if args.source:
        print(f"imported {registry.import_file(args.source, replace=args.replace)} entries into {registry.folder}")
    elif args.export:
        registry.export_file(args.export, envs or None)
    elif args.register:
        registry.register(args.register, envs[0], replace=args.replace)
    elif args.forget:
        if missing := [given for given, env in zip(args.envs, envs, strict=True) if not registry.forget(env)]:
            raise ValueError(f"{', '.join(missing)} was not in the cache {registry.folder}")
    elif envs:
        _show(
            args.envs,
            [registry.refresh(env) if args.refresh else registry.get(env) for env in envs],
            args.json,
        )
    else:
        for entry in registry.contents()["entries"] if args.refresh else ():
            if not isinstance(entry["env"], str):
                registry.refresh(EnvRecipe.from_dict(entry["env"]))
        _list(registry, args.json)


def _show(names: Sequence[str], found: Sequence[EnvSpecs], as_json: bool) -> None:
    if as_json:
        data = [specs.to_dict() for specs in found]
        return print(json.dumps(data[0] if len(data) == 1 else data, indent=2))
    for name, specs in zip(names, found, strict=True):
        print(f"{name}\n{specs}")


def _list(registry: SpecRegistry, as_json: bool) -> None:
    contents = registry.contents()
    if as_json:
        return print(json.dumps(contents, indent=2))
    entries, names, rows = contents["entries"], contents["names"], [("env", "names", "state", "packages")]
    for entry in entries:
        own = ", ".join(name for name, recipe in names.items() if recipe == entry["env"])
        packages = ", ".join(f"{package} {version}" for package, version in entry["versions"].items())
        rows.append((_label(entry["env"]), own, "outdated" if entry["outdated"] else "cached", packages))
    cached = [entry["env"] for entry in entries]
    rows += [(_label(recipe), name, "not built yet", "") for name, recipe in names.items() if recipe not in cached]
    print(f"{registry.folder}: {len(entries)} entries")
    if len(rows) > 1:
        print(format_table(rows))


def _label(env: dict[str, Any] | str) -> str:
    if isinstance(env, str):
        return env
    return recipe.id if (recipe := EnvRecipe.from_dict(env)) == EnvRecipe(recipe.id) else repr(recipe)
