"""The presets of batched simulators."""

import json
from pathlib import Path

import pytest
import torch
from support import collect

from rollspec.cli import main
from rollspec.specs import EnvRecipe


@pytest.mark.slow
def test_gymnax_gives_true_final_observations_and_follows_its_seed():
    pytest.importorskip("gymnax")
    recipe = EnvRecipe("rollspec.envs.gymnax", kwargs={"params": {"max_steps_in_episode": 3}}, batched=True)
    batch, again = (collect(recipe, num_workers=0, steps=7) for _ in range(2))
    seen, following = batch["observation"], batch["next", "observation"]
    torch.testing.assert_close(following[..., 0], seen[..., 0] + 0.02 * seen[..., 1])
    assert batch["next", "truncated"][0, :, 0].nonzero().tolist() == [[2], [5]]
    assert torch.equal(seen, again["observation"]) and len(seen[:, 0, 0].unique()) == 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*cut off at max_steps")
@pytest.mark.parametrize(("package", "preset"), [("vmas", "ppo_vmas_navigation"), ("gymnax", "ppo_gymnax_breakout")])
def test_a_preset_trains_and_is_evaluated(package, preset):
    pytest.importorskip(package)
    short = ["collector.num_envs=4", "collector.frames_per_batch=16", "total_frames=16", "algo.minibatch_size=16"]
    short += ["algo.compile=false", "eval.episodes=0", "eval.final_episodes=2", "eval.max_steps=3", "progress=false"]
    main(["train", f"experiment={preset}", "hydra.run.dir=run", *short])
    assert json.loads(Path("run/summary.json").read_text())["eval_length_mean"] == 3
