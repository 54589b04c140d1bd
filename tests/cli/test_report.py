"""The table of `rollspec report`."""

import json
import shutil
from pathlib import Path

import numpy as np
from support import SAMPLES

from rollspec.cli import main
from rollspec.cli.reports.results_table import estimate


def test_the_table_has_each_groups_evaluations_frames_and_time(capsys):
    for seed, scores in enumerate([(5, 1), (6, 2), (7, 9)]):
        shutil.copytree(SAMPLES / "run-v1", run := Path(f"runs/{seed}"))
        rows = ["frames,seconds,return_mean,eval_return_mean", f"10,1,0,{scores[0]}", f"20,{2 + seed},0,{scores[1]}"]
        (run / "metrics.csv").write_text("\n".join(rows))
    (run / "summary.json").unlink()
    main(["report", "runs", "--json"])
    (group,) = json.loads(capsys.readouterr().out)["groups"]
    assert group["final"] == {"mean": 4, "interval": [1, 9], "values": [1, 2, 9]}
    assert (group["seeds"], group["best"]["values"], group["frames"], group["seconds"]) == (3, [5, 6, 9], 20, 3)
    main(["report", "runs"])
    assert "4 (1 to 9)" in (text := capsys.readouterr().out) and " of 2" in text


def test_an_interval_holds_the_true_mean_about_as_often_as_it_says():
    samples = np.random.default_rng(0).normal(size=(100, 30))
    assert 88 <= sum(low < 0 < high for low, high in (estimate(list(row))["interval"] for row in samples)) < 100
    assert estimate([3.0])["interval"] is None
