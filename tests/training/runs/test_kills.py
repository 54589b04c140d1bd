"""Runs that are killed, and files that are damaged or edited."""

import contextlib
import os
import shutil
import tempfile
import tracemalloc
from functools import cache, partial
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import rows, run

from rollspec.policies import q_network
from rollspec.training import DQN, load_policy
from rollspec.training.runs.tables import Table, TableContents

OPTIONS = {
    "factory": partial(q_network, hidden_sizes=[4]),
    "algorithm": partial(DQN, buffer_size=50, learning_starts=0, updates_per_frame=0.05),
    "evaluation": {"episodes": 1, "final_episodes": 0},
    "checkpoint_every": 32,
    "keep_checkpoints": 2,
    "batches": 4,
}


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_at(number):
    """As SIGKILL at the nth rename, removal or sync: no file is renamed or removed after it."""
    calls = iter(range(10**6))

    def dying(real):
        def call(*args, **kwargs):
            if next(calls) >= number:
                raise Killed
            return real(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        for owner, name in [(os, "fsync"), (Path, "replace"), (Path, "unlink")]:
            patch.setattr(owner, name, dying(getattr(owner, name)))
        yield


def outcome(folder):
    tables = [
        [{k: v for k, v in row.items() if "seconds" not in k} for row in rows(f"{folder}/{name}.csv")]
        for name in ("metrics", "episodes")
    ]
    weights = [[t.tolist() for t in load_policy(folder, which).state_dict().values()] for which in ("latest", "best")]
    return tables, weights, sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*"))


@cache
def undisturbed():
    run(folder := tempfile.mkdtemp(dir="."), **OPTIONS)
    return outcome(folder)


@pytest.mark.slow
@settings(max_examples=15)
@given(st.lists(st.integers(0, 60), min_size=1, max_size=3))
def test_a_run_that_is_killed_at_any_writes_ends_as_one_that_never_was(kills):
    folder = Path(tempfile.mkdtemp(dir="."))
    for number in [*kills, 10**6]:
        with killed_at(number):
            run(folder, resume=(folder / "run.json").exists(), **OPTIONS)
    assert outcome(folder) == undisturbed()


def zero(path):
    data = bytearray(Path(path).read_bytes())
    data[len(data) // 2 : len(data) // 2 + 4096] = bytes(4096)
    Path(path).write_bytes(data)


@pytest.mark.parametrize("damage", [zero, partial(os.truncate, length=1000)])
@pytest.mark.parametrize("name", ["000000000096.pt", "best.pt"])
def test_a_damaged_checkpoint_is_refused_and_the_run_goes_on_from_a_whole_one(name, damage):
    run(**OPTIONS | {"batches": 3, "keep_checkpoints": 3})
    damage(path := f"run/checkpoints/{name}")
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        load_policy(path)
    with pytest.warns(UserWarning, match=f"{name} is damaged"):
        assert run(resume=True, **OPTIONS)["frames"] == 128
    assert [row["frames"] for row in rows("run/metrics.csv")] == ["32", "64", "96", "128"] and load_policy("run")


def test_a_run_with_no_whole_checkpoint_is_not_begun_again():
    run(**OPTIONS | {"batches": 1})
    for path in Path("run/checkpoints").iterdir():
        zero(path)
    with pytest.raises(ValueError, match="no whole checkpoint"):
        run(resume=True, **OPTIONS)


def test_the_checkpoint_that_a_run_resumed_from_is_released():
    class Look:
        def after_update(self, progress, metrics):
            assert str(Path.cwd()) not in Path("/proc/self/maps").read_text()

    run(**OPTIONS | {"batches": 1})
    assert run(resume=True, callbacks=[Look()], **OPTIONS)["frames"] == 128


@pytest.mark.parametrize("edit", [None, lambda lines: lines[:1] + lines[2:], lambda lines: [*lines[:2], "64,9\n"]])
def test_a_table_that_was_deleted_or_edited_is_named(edit):
    run(**OPTIONS | {"batches": 2})
    path = Path("run/metrics.csv")
    path.unlink() if edit is None else path.write_text("".join(edit(path.read_text().splitlines(True))))
    with pytest.warns(UserWarning, match=r"metrics.csv (is missing|was edited)"):
        run(resume=True, **OPTIONS)
    assert [row["frames"] for row in rows(path)][-2:] == ["96", "128"]


@pytest.mark.filterwarnings("error")
def test_a_table_that_a_spreadsheet_saved_again_is_not_an_edit():
    run(**OPTIONS | {"batches": 2})
    (path := Path("run/metrics.csv")).write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    run(resume=True, **OPTIONS)
    assert len(rows(path)) == 4


texts = st.text(st.sampled_from('\r\n",\t\0 a=\ufeff\x85é') | st.characters(codec="utf-8"), max_size=6)


@pytest.mark.filterwarnings("error")
@given(st.lists(st.dictionaries(texts.map("k{}".format), texts, max_size=3), min_size=1, max_size=4))
def test_any_text_stays_in_its_cell_across_a_resume(given_rows):
    (table := Table(Path("table.csv"), ["frames"])).create()
    for row in given_rows:
        table.append([{"frames": 1, **row}])
    contents = table.sync()
    table.append([{"frames": 2, "later": "\r" * 200_000 + "\ud800"}])
    Table(Path("table.csv"), ["frames"]).resume(len(given_rows), contents, frames=1)
    for found, row in zip(rows("table.csv"), given_rows, strict=True):
        assert all(found[key] == "'" * value.lstrip().startswith(tuple("=+-@")) + value for key, value in row.items())


def test_a_resume_streams_the_tables():
    Path("table.csv").write_text("frames,return\n" + "1,123.456\n" * 30_000)
    tracemalloc.start()
    Table(Path("table.csv"), ["frames"]).resume(20_000, TableContents(20_000, None), frames=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500_000 and len(rows("table.csv")) == 20_000


def test_a_strangers_table_is_not_written_over():
    Path("run").mkdir()
    shutil.copy(__file__, "run/metrics.csv")
    with pytest.raises(ValueError, match=r"metrics.csv is not from a run"):
        run()
    assert os.listdir("run") == ["metrics.csv"]
