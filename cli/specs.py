"""`rollspec specs`"""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..specs import EnvRecipe, EnvSpecs, SpecRegistry
from ..specs.leaves import Array
from .env_argument import ENV_HELP, env_from
from .text import print_table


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
        for entry in registry._store.entries() if args.refresh else ():
            if isinstance(entry.env, EnvRecipe):
                registry.refresh(entry.env)
        _list(registry, args.json)


def _show(names: Sequence[str], found: Sequence[EnvSpecs], as_json: bool) -> None:
    if as_json:
        data = [specs.to_dict() for specs in found]
        return print(json.dumps(data[0] if len(data) == 1 else data, indent=2))
    for name, specs in zip(names, found, strict=True):
        print(name)
        rows: list[Sequence[Any]] = [("key", "kind", "shape", "dtype", "low", "high")]
        for leaf in (leaf for leaves in specs._leaves.values() for leaf in leaves):
            numbers = ("", "", "") if leaf.kind == "text" else (leaf.dtype, _bound(leaf.low), _bound(leaf.high))
            kind = f"{leaf.kind} of {leaf.choices[0]}" if len(set(leaf.choices)) == 1 else leaf.kind
            rows.append((leaf.name, kind, leaf.shape, *numbers))
        print_table(rows)


def _bound(values: Array) -> str:
    if len(distinct := np.unique(values)) == 1:
        return f"{distinct[0]:.4g}"
    if 0 < values.size <= 6:
        return f"[{' '.join(f'{value:.4g}' for value in values.ravel())}]"
    return f"{distinct[0]:.4g} to {distinct[-1]:.4g}" if values.size else ""


def _list(registry: SpecRegistry, as_json: bool) -> None:
    entries, names = registry._store.entries(), registry._store.names()
    if as_json:
        data = [entry.to_dict() | {"outdated": entry.outdated} for entry in entries]
        return print(json.dumps({"entries": data, "names": {k: r.to_dict() for k, r in names.items()}}, indent=2))
    rows = [("env", "names", "state", "packages")]
    for entry in entries:
        own = ", ".join(name for name, recipe in names.items() if recipe == entry.env)
        packages = ", ".join(f"{package} {version}" for package, version in entry.versions.items())
        rows.append((_label(entry.env), own, "outdated" if entry.outdated else "cached", packages))
    cached = [entry.env for entry in entries]
    rows += [(_label(recipe), name, "not built yet", "") for name, recipe in names.items() if recipe not in cached]
    print(f"{registry.folder}: {len(entries)} entries")
    if len(rows) > 1:
        print_table(rows)


def _label(env: EnvRecipe | str) -> str:
    return env if isinstance(env, str) else env.id if env == EnvRecipe(env.id) else repr(env)
