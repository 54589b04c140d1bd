"""The table of `rollspec report`, and sizes in configs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from support import SAMPLES, script
from toy_envs import box

from rollspec.cli import main
from rollspec.cli.reports.results_table import estimate
from rollspec.specs import EnvSpecs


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


def test_sizes_are_those_of_a_networks_input_and_output():
    seen = spaces.Dict(x=box(2, 3), level=spaces.Discrete(4), action_mask=spaces.MultiBinary(5), word=spaces.Text(3))
    specs = EnvSpecs(seen, spaces.MultiDiscrete([2, 3]))
    assert (specs.observation_size(), specs.observation_size("x"), specs.action_size()) == (10, 6, 5)
    with pytest.raises(ValueError, match=r"observation\.level"):
        specs.observation_size("y")


def test_a_users_network_gets_its_sizes_from_the_registry_and_its_weights_from_the_seed(capsys):
    Path("mine/policy").mkdir(parents=True)
    code = """
        from rollspec.policies import actor_critic

        def factory(specs, layer):
            print("layer", tuple(layer.weight.shape), layer.weight.sum().item())
            return actor_critic(specs)
    """
    script(code, "mine/sized.py")
    sizes = {"in_features": "${rollspec.observation_size:${env}}", "out_features": "${rollspec.action_size:Acrobot-v1}"}
    config = {"_target_": "sized.factory", "layer": {"_target_": "torch.nn.Linear", **sizes}}
    Path("mine/policy/sized.yaml").write_text(json.dumps(config))
    short = ["total_frames=256", "collector.num_workers=0", "eval.episodes=0", "eval.final_episodes=0", "algo.epochs=1"]
    for _ in range(2):
        main(["train", "-cd", "mine", "policy=sized", "replays.count=0", *short])
    one, other = (line for line in capsys.readouterr().out.splitlines() if line.startswith("layer"))
    assert one == other and "(3, 4)" in one
