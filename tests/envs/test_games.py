"""Each game through its preset. A test is skipped only when its game, or a system library of that, is missing."""

import json
import sys
from ctypes.util import find_library
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import make, take

from rollspec.cli import main
from rollspec.collectors import check
from rollspec.envs import Tetris, lux, mario, procgen
from rollspec.envs.lux_views import MovesView
from rollspec.specs import EnvRecipe

pytestmark = pytest.mark.filterwarnings("ignore:.*cut off at max_steps")


def needs(module):
    return pytest.mark.skipif(find_spec(module) is None, reason=f"{module} is not installed")


def train(experiment, frames, *overrides):
    size = [f"total_frames={frames}", f"checkpoint.every={frames}", "eval.episodes=0", "replays.count=1"]
    main(["train", f"experiment={experiment}", *size, *overrides, "hydra.run.dir=run"])
    main(["replay", str(min(Path("run/replays").glob("*[0-9].json")))])
    return json.loads(Path("run/summary.json").read_text())


@needs("tetris_gymnasium")
def test_tetris_foresees_what_the_game_then_does():
    env, rng = Tetris(), np.random.default_rng(0)
    observation, info = env.reset(seed=0)
    for _ in range(150):
        action = np.where(info["action_mask"], observation @ [1, -4, -2, -1, 0, 0] + rng.random(40), -np.inf).argmax()
        foreseen = observation[action]
        observation, reward, lost, _, info = env.step(action)
        board = env._game.crop_padding(env._game.board) > 0
        heights = np.maximum.accumulate(board).sum(0)
        assert not lost and reward.tolist() == [foreseen[0], -0.5 * foreseen[1], 0]
        assert foreseen[4:].tolist() == pytest.approx([heights.mean() / 10, heights.max() / 10])
    assert board.sum() == 4 * 150 - 10 * info["lines"]
    assert check("rollspec.envs.Tetris", steps=40, num_envs=2).ok


@needs("tetris_gymnasium")
@pytest.mark.slow
def test_tetris_learns_to_clear_lines():
    summary = train(
        "ppo_tetris", 12_288, "algo.schedules.lr=constant", "eval.final_episodes=8", "env.kwargs.max_pieces=100"
    )
    assert summary["eval_lines_mean"] > 10 and summary["score_p90"] >= summary["score_p10"]


@needs("pettingzoo")
@pytest.mark.slow
def test_connect_four_trains_against_itself():
    summary = train("ppo_connect_four", 6144, "callbacks.self_play.every=4096", "eval.final_episodes=100")
    assert summary["eval_win_mean"] > 0.65 and len(list(Path("run/opponents").iterdir())) == 1


@needs("luxai_s3")
def test_lux_collects_and_writes_the_games_own_replay():
    env, seen = lux(render_mode="rgb_array"), []
    for env.side in (0, 1):
        env.reset(seed=3)
        seen.append([env.step(np.full(16, 3))[0][:4] for _ in range(5)])
    # The map is symmetric, so the same moves look the same to either side. Moving down goes down.
    assert np.array_equal(*seen) and seen[0][-1][2] > 0
    native = json.loads(env.native_replay()[".lux.json"])
    assert len(native["actions"]) == 5 and len(native["observations"]) == 6
    assert env.render().shape == (240, 240, 3)


def lux_turn(step, place, points, mirrored):
    """One unit, a relic at (6, 3), and an asteroid above the unit."""

    def at(x, y):
        return (23 - y, 23 - x) if mirrored else (x, y)

    tiles, first = np.zeros((24, 24), int), np.arange(16) == 0
    tiles[at(place[0], place[1] - 1)] = 2
    return {
        "units": {"position": np.tile(at(*place), (2, 16, 1))},
        "units_mask": np.stack([first, first]),
        "relic_nodes": np.tile(at(6, 3), (6, 1)),
        "relic_nodes_mask": first[:6],
        "map_features": {"tile_type": tiles, "energy": np.zeros((24, 24))},
        "sensor_mask": np.zeros((24, 24), bool),
        "team_points": [points, points],
        "match_steps": step,
    }


@pytest.mark.parametrize("team", [0, 1])
def test_a_lux_units_moves_are_described_alike_for_both_sides(team):
    view = MovesView(team)
    rows = view.observe(lux_turn(0, (3, 3), 0, team))  # stay, up, right, down, left
    assert not rows[5:].any()
    assert rows[:5, :3].T.tolist() == [[1, 0, 0, 0, 0], [0, 1, 0, 0, 0], [0, -1, 1, -1, -1]]
    view.observe(lux_turn(1, (4, 3), 0, team))
    assert view.observe(lux_turn(2, (5, 3), 1, team))[:5, -1].tolist() == [1, 0.2, 0.2, 0.2, 0]


@needs("envpool")
@pytest.mark.skipif(sys.platform == "linux" and not find_library("Qt5Gui"), reason="Procgen needs libqt5gui5")
def test_a_procgen_level_can_be_played_again_from_its_episode():
    recipe = EnvRecipe("rollspec.envs.procgen", kwargs={"game": "StarpilotEasy-v0"}, batched=True)
    with make(recipe, num_envs=4, steps=300, num_workers=2, info_keys=["level_seed"]) as collector:
        batch, episodes = take(collector), collector.episodes
    assert len({episode.info["level_seed"] for episode in episodes}) == len(episodes) > 4
    for episode in episodes:
        played = batch[batch["collector", "traj_ids"] == episode.traj_id]
        env = procgen(1, 0, "StarpilotEasy-v0", level=episode.info["level_seed"])
        frames = [env.reset()[0], *(env.step(action.numpy()[None])[0] for action in played["action"][:-1])]
        assert np.array_equal(np.concatenate(frames), played["observation"])


def test_procgen_warns_of_a_start_level_that_envpool_would_ignore(monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool", SimpleNamespace(make_gymnasium=lambda game, **options: options))
    with pytest.warns(UserWarning, match="start_level has no effect without num_levels") as caught:
        procgen(1, 0, start_level=1000)
        procgen(1, 0, start_level=1000, num_levels=10)
        procgen(1, 0, level=1000)
    assert len(caught) == 1


@needs("gym_super_mario_bros")
def test_mario_reports_how_far_it_got():
    small = [
        "collector.num_envs=2",
        "collector.frames_per_batch=32",
        "eval.final_episodes=1",
        "eval.max_steps=20",
    ]
    assert train("ppo_mario", 32, *small)["eval_x_pos_mean"] > 40
    assert json.loads(Path("run/run.json").read_text())["specs"]["observation_space"]["shape"] == [4, 84, 84]


@pytest.mark.parametrize(
    ("build", "module"),
    [
        (Tetris, "tetris_gymnasium.envs"),
        (lux, "pettingzoo"),
        (mario, "gym_super_mario_bros.actions"),
        (lambda: procgen(1, 0), "envpool"),
    ],
)
def test_a_missing_game_names_its_install_command(build, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(Exception, match="Run: pip install"):
        build()
