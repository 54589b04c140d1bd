"""The layout's rules, and what an installed copy holds."""

import ast
import gc
import graphlib
import importlib
import re
import shutil
import zipfile
from pathlib import Path

import pytest
from support import ROOT, python, rows, script

from rollspec.common.imports import import_large

MAY_IMPORT = {
    "common": set(),
    "specs": set(),
    "conf": set(),
    "compat": {"specs", "collectors"},
    "collectors": {"specs", "policies"},
    "policies": {"specs"},
    "envs": {"specs"},
    "training": {"specs", "collectors", "policies", "envs"},
    "cli": {"specs", "collectors", "policies", "envs", "training"},
    "api": {"specs", "collectors", "training", "cli"},
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            package = ["rollspec", *path.relative_to(ROOT).parts][: -node.level] if node.level else []
            yield [*package, *(node.module or "").split(".")]
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_go_one_way(folder):
    paths = set((ROOT / folder).rglob("*.py"))
    names = [name for path in paths for name in imports(path)]
    assert {name[1] for name in names if name[0] == "rollspec"} <= MAY_IMPORT[folder] | {folder, "common"}
    libraries = {name[0] for name in names}
    assert folder in ("cli", "api") or "hydra" not in libraries


# Each part of `collectors/` may import only those before it.
PARTS = ["processes", "batches", "adapters", "env_groups", "parallel", "inference", "rollouts"]
PARTS += ["vector_env", "runner", "rollout", "worker_pool", "distributed", "placement", "collector"]
PARTS += ["evaluation", "ray"]


def test_imports_go_one_way_inside_the_collectors():
    for path in set((ROOT / "collectors").rglob("*.py")) - {ROOT / "collectors" / "__init__.py"}:
        own = PARTS.index(path.relative_to(ROOT).parts[1].removesuffix(".py"))
        used = {name[2] for name in imports(path) if name[:2] == ["rollspec", "collectors"]}
        assert used <= set(PARTS[: own + 1]), path
        assert own or not any(name[:2] == ["rollspec", "specs"] for name in imports(path)), path


# Each part of `training/` may import only those before it.
TRAINING_PARTS = [
    "ranks",
    "compiled",
    "algorithms",
    "runs",
    "tracking",
    "callbacks",
    "signals",
    "export",
    "trainer",
    "building",
]


def test_imports_go_one_way_inside_training():
    for path in set((ROOT / "training").rglob("*.py")) - {ROOT / "training" / "__init__.py"}:
        own = TRAINING_PARTS.index(path.relative_to(ROOT).parts[1].removesuffix(".py"))
        used = {name[2] for name in imports(path) if name[:2] == ["rollspec", "training"]}
        assert used <= set(TRAINING_PARTS[: own + 1]), path


@pytest.mark.parametrize("folder", ["training", "cli", "api", "compat"])
def test_these_use_only_the_public_names_of_collectors_and_specs(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for name in imports(path):
            assert len(name) == 2 or name[:2] not in (["rollspec", "collectors"], ["rollspec", "specs"]), path


SOURCE_FILES = [path for folder in MAY_IMPORT for path in (ROOT / folder).rglob("*.py")]


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = {}
    for path in SOURCE_FILES:
        targets = [ROOT.joinpath(*name[1:]) for name in imports(path) if name[0] == "rollspec"]
        graph[path] = [target / "__init__.py" if target.is_dir() else target.with_suffix(".py") for target in targets]
        # `from . import sibling` names the package, but needs only the sibling.
        graph[path] = [target for target in graph[path] if target != path.with_name("__init__.py")]
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCE_FILES)


def test_private_members_are_reached_only_from_beside_their_public_classes():
    exempt = sorted(path.name for path in SOURCE_FILES for _ in re.findall("noqa: SLF001", path.read_text()))
    assert exempt == ["env_specs.py", "rollout.py", "simulator.py", "source.py", "vector_env.py"]


def test_the_source_has_no_assignment_inside_an_expression():
    for path in SOURCE_FILES:
        assert not any(isinstance(node, ast.NamedExpr) for node in ast.walk(ast.parse(path.read_text()))), path


def test_these_import_no_torch():
    modules = "rollspec.api.train, rollspec.specs, rollspec.envs, rollspec.policies, rollspec.collectors.vector_env"
    assert python("-c", f"import sys, {modules}; print('torch' in sys.modules)").stdout == "False\n"


@pytest.mark.parametrize("folder", ["", *sorted(MAY_IMPORT.keys() - {"api", "conf", "common"})])
def test_every_public_name_exists_and_is_in_the_reference(folder):
    package = importlib.import_module(f"rollspec.{folder}".rstrip("."))
    reference = (ROOT / "docs" / "api" / f"{folder or 'rollspec'}.md").read_text().splitlines()
    for name in package.__all__:
        assert getattr(package, name).__doc__ and f"::: {package.__name__}.{name}" in reference


@pytest.mark.parametrize("enabled", [True, False])
def test_a_large_import_leaves_the_garbage_collector_as_it_was_even_if_it_fails(enabled, monkeypatch):
    script("import gc; raise ImportError(f'collecting: {gc.isenabled()}')", "large.py")
    monkeypatch.syspath_prepend(Path.cwd())
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(ImportError, match="collecting: False"):
            import_large("large")
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_wheel_holds_every_source_file_and_trains_beside_the_users_own_modules():
    source = Path("source")
    for folder in MAY_IMPORT:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "__init__.py", "py.typed"):
        shutil.copy(ROOT / name, source)
    expected = {f"rollspec/{path.relative_to(source)}" for path in source.glob("*/**/*") if path.is_file()}
    expected |= {"rollspec/__init__.py", "rollspec/py.typed"}
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", ".", source)
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("rollspec/")} == expected
        wheel.extractall("site")
    Path("policies.py").write_text("raise SystemExit('the user has their own')")
    Path("conf").mkdir()
    Path("conf/train.yaml").write_text("mine: true")
    code = "import sys; sys.path.insert(0, 'site'); import rollspec.cli as cli; print(cli.__file__); cli.main()"
    result = python("-c", code, "train", "total_frames=256", "replays.count=0", "hydra.run.dir=run")
    assert "site/rollspec" in result.stdout and rows("run/metrics.csv")
