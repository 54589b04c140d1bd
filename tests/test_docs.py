"""The examples, and every Python block and `rollspec` command of the README and the docs, run."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from support import ROOT, SAMPLES, acts, rows

from rollspec.cli import main
from rollspec.collectors import collect_dataset

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SHORT = ["total_frames=256", "collector.frames_per_batch=256", "collector.num_workers=0", "checkpoint.every=256"]
SHORT += ["eval.episodes=0", "eval.final_episodes=1", "eval.max_steps=20", "replays.count=0"]
pytestmark = pytest.mark.filterwarnings("ignore:.*cut off at max_steps")


def blocks(page):
    """A block that opens with a comment naming a file is that file. `text` blocks are not run."""
    return re.findall(r"^```(python|sh|yaml)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def command(line):
    words = shlex.split(line, comments=True)
    if words[:1] == ["rollspec"]:
        short = SHORT if words[1] == "train" else []
        short = ["total_frames=512"] if any(word.startswith("resume=") for word in words) else short
        try:
            main([*words[1:], *short])
        except SystemExit as stop:
            assert not stop.code, line


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
@pytest.mark.slow
def test_a_pages_examples_run(page, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path.cwd())])  # As a script's own folder is.
    shutil.copytree(SAMPLES / "run-v1", "RUN")
    shutil.copy(SAMPLES / "replay-v1.json", "REPLAY.json")
    names = {"__name__": "__main__"}
    for language, text in blocks(page):
        if named := re.match(r"# (\S+\.(yaml|py))\n", text):
            Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(named[1]).write_text(text)
        elif language == "python":
            exec(compile(text, page.name, "exec"), names)
        elif language == "sh":
            for line in text.splitlines():
                command(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^)#:]+)[^):]*\)", page.read_text()):
        assert (page.parent / target).exists(), target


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
