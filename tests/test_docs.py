"""The examples, and every Python block and `rollspec` command of the README and the manual, run."""

import ast
import importlib
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from support import ROOT, SAMPLES, acts, rows

import rollspec
import rollspec.training
from rollspec.cli import main
from rollspec.collectors import collect_dataset

DOCS = ROOT / "docs"
MANUAL = sorted(DOCS.rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *MANUAL]
# The pages show runs of a real length. Here each is cut to one batch, and one short episode for each evaluation.
FRAMES = 128
EVALUATION = {"episodes": 1, "final_episodes": 1, "max_steps": 20, "num_envs": 1}
SHORT = {
    "total_frames": FRAMES,
    "collector.frames_per_batch": FRAMES,
    "collector.num_workers": 0,
    "checkpoint.every": FRAMES,
    "replays.count": 0,
    **{f"eval.{key}": value for key, value in EVALUATION.items()},
}
pytestmark = pytest.mark.filterwarnings("ignore:.*cut off at max_steps")


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    """A block that opens with a comment naming a file is that file. `text` blocks are not run."""
    return re.findall(r"^```(python|sh|yaml)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def command(line):
    words = shlex.split(line, comments=True)
    if words[:1] != ["rollspec"]:
        return
    if any(word.startswith("resume=") for word in words):
        words.append(f"total_frames={2 * FRAMES}")
    elif words[1] == "train":
        words += [f"{key}={value}" for key, value in SHORT.items()]
    try:
        main(words[1:])
    except SystemExit as stop:
        assert not stop.code, line


@pytest.fixture
def short_trainings(monkeypatch):
    train, train_collector = rollspec.train, rollspec.training.train

    def short_train(*args, total_frames=None, overrides=None, **options):
        return train(*args, overrides={**(overrides or {}), **SHORT}, **options)

    def short_train_collector(collector, *args, **options):
        short = {"checkpoint_every": collector.total_frames, "evaluation": EVALUATION, "replays": {"count": 0}}
        return train_collector(collector, *args, **(options | short))

    monkeypatch.setattr(rollspec, "train", short_train)
    monkeypatch.setattr(rollspec.training, "train", short_train_collector)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=name_of)
@pytest.mark.slow
def test_a_pages_examples_run(page, monkeypatch, short_trainings):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path.cwd())])  # As a script's own folder is.
    shutil.copytree(SAMPLES / "run-v1", "RUN")
    shutil.copy(SAMPLES / "replay-v1.json", "REPLAY.json")
    names = {"__name__": "__main__"}
    for language, text in blocks(page):
        if named := re.match(r"# (\S+\.(yaml|py))\n", text):
            Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(named[1]).write_text(text)
            importlib.invalidate_caches()
        elif language == "python":
            exec(compile(text, page.name, "exec"), names)
        elif language == "sh":
            for line in text.splitlines():
                command(line)


def test_links_lead_somewhere_and_the_manuals_stay_inside_it():
    """`make docs` checks the manual's anchors too, but it reads neither the other pages nor links that leave it."""
    for page in PAGES:
        for link, anchor in re.findall(r"\]\(([^)#:]+)#?([^):]*)\)", page.read_text()):
            target = (page.parent / link).resolve()
            assert target.exists(), (page, link)
            if page in MANUAL:
                assert target.is_relative_to(DOCS.resolve()), (page, link)
            elif anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor.replace("-", " ") in headings, (page, link, anchor)


def test_every_page_is_in_the_contents_and_in_the_sites_navigation():
    contents = (DOCS / "index.md").read_text()
    site = (ROOT / "zensical.toml").read_text()
    for page in set(MANUAL) - {DOCS / "index.md"}:
        assert f"({page.relative_to(DOCS)})" in contents, page
        assert f'"{page.relative_to(DOCS)}"' in site, page


def test_the_guide_to_errors_quotes_real_messages():
    first_cells = re.findall(r"^\| (`.*?`) \|", (DOCS / "guides" / "errors.md").read_text(), re.MULTILINE)
    quotes = re.findall(r"`(.*?)`", "".join(first_cells))
    folders = ["cli", "collectors", "common", "policies", "specs", "training"]
    trees = [ast.parse(path.read_text()) for folder in folders for path in (ROOT / folder).rglob("*.py")]
    constants = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if type(node) is ast.Constant)
    assert quotes
    assert [quote for quote in quotes if quote not in constants] == []


def example(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


@pytest.mark.slow
def test_the_spec_query_example(monkeypatch, capsys):
    example("spec_query.py", monkeypatch)
    assert "(4, 4)" in capsys.readouterr().out


@pytest.mark.slow
def test_the_pipeline_example_learns(monkeypatch, capsys):
    example("custom_pipeline.py", monkeypatch)
    assert float(capsys.readouterr().out.split()[-1]) > 60


@pytest.mark.slow
def test_the_cloning_example_learns_from_a_dataset(monkeypatch, capsys):
    collect_dataset("CartPole-v1", acts(lambda x: (x[:, 2] + x[:, 3] > 0).long()), "expert", episodes=4)
    example("behaviour_cloning.py", monkeypatch, "expert")
    assert float(capsys.readouterr().out.split()[-1]) > 300


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*runs plainly")
def test_the_example_of_a_new_algorithm_learns(monkeypatch, capsys):
    example("discrete_sac.py", monkeypatch)
    assert float(capsys.readouterr().out.split()[-1]) > 60


@pytest.mark.slow
def test_the_hydra_example(monkeypatch):
    example("hydra_launch.py", monkeypatch, "hydra.run.dir=run", "replays.count=0")
    assert float(rows("run/metrics.csv")[-1]["effort"]) > 0


@pytest.mark.parametrize(("name", "least"), [("ppo.py", 25), ("dqn.py", 2), ("dqn.py --recurrent", 2), ("sac.py", 1)])
@pytest.mark.slow
def test_the_torchrl_scripts_make_progress(name, least, monkeypatch, capsys):
    example(f"torchrl/{name.split()[0]}", monkeypatch, *name.split()[1:])
    assert float(capsys.readouterr().out.split()[-1]) >= least
