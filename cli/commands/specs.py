"""`rollspec specs`: show an env's specs, and manage the registry. A query that the cache answers must stay quick."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from typing import Any

from ...common.text import format_table
from ...specs import EnvRecipe, EnvSpecs, SpecRegistry
from ..env_argument import ENV_HELP, env_from_argument


def main(argv: Sequence[str]) -> None:
    parser = _make_parser()
    args = parser.parse_intermixed_args(argv)
    registry = SpecRegistry()
    envs = [env_from_argument(argument) for argument in args.envs]
    if (args.list or args.import_file) and envs:
        parser.error("--list and --import take no ENV")
    if (args.forget and not envs) or (args.register and len(envs) != 1):
        parser.error("name the ENV to forget or register")

    if args.import_file:
        num_entries = registry.import_file(args.import_file, replace=args.replace)
        print(f"imported {num_entries} entries into {registry.folder}")
    elif args.export:
        registry.export_file(args.export, envs if envs else None)
    elif args.register:
        registry.register(args.register, envs[0], replace=args.replace)
    elif args.forget:
        _forget(registry, args.envs, envs)
    elif envs:
        get_specs = registry.refresh if args.refresh else registry.get
        _print_specs(args.envs, [get_specs(env) for env in envs], args.json)
    else:
        if args.refresh:
            _refresh_all_recipes(registry)
        _print_contents(registry, args.json)


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("rollspec specs", description="Show an env's specs. With no ENV, list the cache.")
    parser.add_argument("envs", nargs="*", metavar="ENV", help=ENV_HELP)
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--list", action="store_true", help="list the cached envs and the names")
    action.add_argument("--refresh", action="store_true", help="build the envs again; by default, all cached recipes")
    action.add_argument("--forget", action="store_true", help="remove the envs' entries, and the names given")
    action.add_argument("--register", metavar="NAME", help="let NAME stand for ENV")
    action.add_argument("--export", metavar="FILE", help="write the envs' entries to FILE; by default, all")
    action.add_argument("--import", metavar="FILE", dest="import_file", help="add the entries of an exported FILE")
    parser.add_argument("--replace", action="store_true", help="let --register or --import rebind a name")
    return parser


def _forget(registry: SpecRegistry, arguments: Sequence[str], envs: Sequence[str | EnvRecipe]) -> None:
    """Forget all that are cached, and then raise if any was not."""
    missing = []
    for argument, env in zip(arguments, envs, strict=True):
        existed = registry.forget(env)
        if not existed:
            missing.append(argument)
    if missing:
        raise ValueError(f"{', '.join(missing)} was not in the cache {registry.folder}")


def _refresh_all_recipes(registry: SpecRegistry) -> None:
    for entry in registry.contents()["entries"]:
        # An entry that has only a name is of a function in some other process, which cannot be built from here.
        if not isinstance(entry["env"], str):
            registry.refresh(EnvRecipe.from_dict(entry["env"]))


def _print_specs(arguments: Sequence[str], all_specs: Sequence[EnvSpecs], as_json: bool) -> None:
    if as_json:
        data = [specs.to_dict() for specs in all_specs]
        print(json.dumps(data[0] if len(data) == 1 else data, indent=2))
        return
    for argument, specs in zip(arguments, all_specs, strict=True):
        print(f"{argument}\n{specs}")


def _print_contents(registry: SpecRegistry, as_json: bool) -> None:
    contents = registry.contents()
    if as_json:
        print(json.dumps(contents, indent=2))
        return
    entries = contents["entries"]
    recipes_by_name = contents["names"]

    rows = []
    for entry in entries:
        names = ", ".join(name for name, recipe in recipes_by_name.items() if recipe == entry["env"])
        state = "outdated" if entry["outdated"] else "cached"
        packages = ", ".join(f"{package} {version}" for package, version in entry["versions"].items())
        rows.append((_env_label(entry["env"]), names, state, packages))
    cached_envs = [entry["env"] for entry in entries]
    for name, recipe in recipes_by_name.items():
        if recipe not in cached_envs:
            rows.append((_env_label(recipe), name, "not built yet", ""))

    print(f"{registry.folder}: {len(entries)} entries")
    if rows:
        print(format_table([("env", "names", "state", "packages"), *rows]))


def _env_label(env: dict[str, Any] | str) -> str:
    """`env` is a name, or a recipe's JSON data. A recipe that has only an id is shown as that id."""
    if isinstance(env, str):
        return env
    recipe = EnvRecipe.from_dict(env)
    if recipe == EnvRecipe(recipe.id):
        return recipe.id
    return repr(recipe)
