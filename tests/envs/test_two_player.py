import json
from functools import partial
from pathlib import Path

import pytest
import torch
from support import At, run

from rollspec.cli import main
from rollspec.collectors import EnvError, VectorEnv, check, evaluate
from rollspec.envs import TwoPlayer
from rollspec.specs import EnvRecipe
from rollspec.training import SelfPlay, load_policy

TIC_TAC_TOE = "pettingzoo.classic.tictactoe.tictactoe:env"
CONNECT_FOUR = "pettingzoo.classic.connect_four.connect_four:env"


def recipe(game, **kwargs):
    return EnvRecipe("rollspec.envs.TwoPlayer", kwargs={"game": game, **kwargs})


def test_sides_are_random_and_a_loss_on_the_opponents_move_is_paid():
    result = evaluate(recipe(TIC_TAC_TOE), None, episodes=200)
    assert 0.35 < result.summary("side")["mean"] < 0.65
    assert {(total, info["win"], info["draw"]) for total, info in zip(result.returns, result.infos, strict=True)} == {
        (1, 1, 0),
        (0, 0, 1),
        (-1, 0, 0),
    }
    first, second = (evaluate(recipe(TIC_TAC_TOE, side=side), None).summary("win")["mean"] for side in (0, 1))
    assert first > 0.45 > second  # random play wins 58% moving first, and 29% second


def test_a_scripted_opponent_in_a_turn_based_game():
    env = TwoPlayer(CONNECT_FOUR, "toy_envs:first_legal", side=1)
    observation, _ = env.reset(seed=0)
    assert observation["observation"][5, 0].tolist() == [0, 1] and observation["action_mask"].all()
    assert [env.step(6)[1:3] for _ in range(3)] == [(0, False), (0, False), (-1, True)]
    assert env.opponent_actions == [0] * 4


@pytest.mark.parametrize("side", [0, 1])
def test_a_parallel_game(side):
    env = TwoPlayer("pettingzoo.classic.rps.rps:parallel_env", "toy_envs:rock", side=side, max_cycles=3)
    env.reset(seed=0)
    steps = [env.step(1) for _ in range(3)]
    assert [step[1] for step in steps] == [1] * 3 and steps[-1][3] and steps[-1][4]["win"] == 1


def test_the_adapter_passes_check():
    assert check(recipe(CONNECT_FOUR), steps=40, num_envs=2).ok


def test_a_saved_state_names_the_generators_as_released_ones_do():
    with VectorEnv(recipe(TIC_TAC_TOE), 1, num_workers=0) as envs:
        envs.reset(seed=0)
        (saved,) = envs.state_dict()["envs"]
    assert saved["outcome"]["random generator"].keys() == {"0 _np_random", "0 _rng"}


@pytest.mark.slow
def test_self_play_refreshes_its_opponents_resumes_exactly_and_replays(capsys):
    def crash():
        raise ZeroDivisionError

    options = {"env": recipe(TIC_TAC_TOE), "evaluation": {"episodes": 0, "final_episodes": 0}}
    self_play = partial(SelfPlay, every=32, recent=2)
    run(
        "whole",
        callbacks=[self_play()],
        replays={"count": 1, "opponent": "self"},
        checkpoint_every=192,
        **options,
    )
    with pytest.raises(ZeroDivisionError):
        run("parts", callbacks=[self_play(), At(160, crash)], **options)
    run("parts", callbacks=[self_play()], resume=True, **options)
    torch.testing.assert_close(*(load_policy(f).state_dict() for f in ("whole", "parts")), rtol=0, atol=0)
    opponents = torch.load("whole/checkpoints/000000000192.pt")["env_attrs"]["opponents"]
    assert [int(Path(path).stem) for path in opponents] == [160, 192]
    for opponent in ("self", "192", "parts"):
        main(
            [
                "eval",
                "whole",
                "--opponent",
                opponent,
                "--set",
                "side=1",
                "--episodes",
                "2",
                "--key",
                "side",
                "--json",
                *["--replays", "games"] * (opponent == "parts"),
            ]
        )
        assert json.loads(capsys.readouterr().out)["statistics"]["side"]["min"] == 1
    Path("parts").rename("gone")  # a replay holds the opponent's moves, and needs no policy
    for path in [*Path("whole/replays").iterdir(), *Path("games").iterdir()]:
        assert json.loads(path.read_text())["opponent_actions"]
        main(["replay", str(path)])
    with pytest.raises(SystemExit, match="not a run folder"):
        main(["eval", "whole", "--opponent", "missing.pt"])


def test_a_checkpoint_opponent_plays_as_its_weights_say():
    run(env=recipe(CONNECT_FOUR), batches=1)
    state = torch.load(path := "run/checkpoints/best.pt")
    state["policy"]["network.mlp.layers.2.bias"][3] = 100
    torch.save(state, path)
    env = TwoPlayer(CONNECT_FOUR, path, side=1)
    env.reset(seed=0), env.step(0), env.step(0)
    assert env.opponent_actions == [3, 3, 3]


def test_a_policy_that_sees_through_a_wrapper_is_refused_as_an_opponent():
    env = EnvRecipe(
        "rollspec.envs.TwoPlayer",
        kwargs={"game": "pettingzoo.classic.rps.rps:parallel_env"},
        wrappers=[{"id": "gymnasium.wrappers.FlattenObservation"}],
    )
    with pytest.raises(ValueError, match="Wrap the PettingZoo game"):
        run(env=env, callbacks=[SelfPlay()])
    run("plain", env=env, batches=1)
    with pytest.raises(EnvError, match="Wrap the PettingZoo game"):
        evaluate(env, None, episodes=1, env_attrs={"opponents": ["plain/checkpoints/best.pt"]})
