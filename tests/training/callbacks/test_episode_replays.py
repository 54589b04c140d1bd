import json
import shutil
import time
from functools import partial
from pathlib import Path

import imageio.v3 as imageio
import numpy as np
import pytest
import torch
import toy_envs
from support import SAMPLES, At, python, run
from torchrl.envs import GymEnv
from torchrl.record.loggers import TensorboardLogger
from toy_spaces import LISTED

from rollspec.cli import main
from rollspec.collectors import Replay, record_replays
from rollspec.specs import EnvRecipe, SpecRegistry
from rollspec.training import load_policy


def recorded(env, **attrs):
    return record_replays(env, None, "replays", episodes=1, max_steps=30, env_attrs=attrs)[0]


def test_each_checkpoint_has_replays_on_the_same_seeds_and_training_is_unchanged(capsys):
    tune = At(64, lambda: Path("run/tuning.yaml").write_text("env: {drift: 2}"))
    run(env="toy_envs:Native", replays={}, batches=4, callbacks=[tune])
    names = [
        sorted(path.name[12:] for path in Path("run/replays").glob(f"{frames:012d}-*.json")) for frames in (64, 128)
    ]
    assert names[0] == names[1] and len(names[0]) == 5 and len(list(Path("run/replays").glob("*.native.txt"))) == 10
    data = json.loads((path := Path(f"run/replays/{128:012d}{names[1][0]}")).read_text())
    assert (
        names[1][0] == f"-seed{data['seed']}.json"
        and data["env_attrs"] == {"drift": 2}
        and "gymnasium" in data["versions"]
    )
    main(["replay", str(path)])
    assert f"all {len(data['actions'])} steps match" in capsys.readouterr().out
    for folder, count in [("with", 2), ("without", 0)]:
        run(folder, env=toy_envs.GlobalNoise, replays={"count": count})
    torch.testing.assert_close(*(load_policy(f, "latest").state_dict() for f in ("with", "without")), rtol=0, atol=0)


@pytest.mark.parametrize(
    "env",
    [
        "BipedalWalker-v3",
        "Hopper-v5",
        "ALE/Pong-v5",
        "MiniGrid-Empty-5x5-v0",
        "toy_envs:Hoarder",
        "toy_envs:TwoGoals",
        EnvRecipe("CartPole-v1", batched=True),
        partial(GymEnv, "CartPole-v1"),
        *(partial(toy_envs.Echo, LISTED[name]) for name in ("mixed", "text", "scalar", "multi start", "float64")),
    ],
    ids=lambda env: str(env)[:30],
)
def test_any_kind_of_env_replays(env):
    replay, shown = Replay.read(recorded(env)), []
    replay._play(SpecRegistry().resolve(env), shown.append)
    assert len(shown) == len(replay.actions) + 1 > 1


@pytest.mark.parametrize(
    ("key", "index", "value", "message"),
    [
        ("actions", 2, -7, "step 3 differs"),
        ("rewards", 1, 0.5, "step 2 differs: its reward"),
        ("digests", 0, "0", "step 0"),
        ("digests", 3, "0", "step 3"),
    ],
)
def test_the_first_step_that_differs_is_named(key, index, value, message):
    data = json.loads((path := recorded("toy_envs:Walk", drift=np.ones(2))).read_text())
    data[key][index] = value
    path.write_text(json.dumps(data))
    with pytest.raises(SystemExit, match=message):
        main(["replay", str(path)])


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 3}, "newer"), ({"rewards": []}, "damaged"), ({"recipe": None}, "--env")],
)
def test_a_replay_that_cannot_be_played_says_why(change, message):
    Path("bad.json").write_text(json.dumps(json.loads((SAMPLES / "replay-v1.json").read_text()) | change))
    with pytest.raises(SystemExit, match=message):
        main(["replay", "bad.json"])


def test_a_version_1_replay_plays_without_torch():
    code = "import sys; from rollspec.cli import main; main(sys.argv[1:]); print('torch' in sys.modules)"
    assert python("-c", code, "replay", SAMPLES / "replay-v1.json").stdout.endswith("False\n")


@pytest.mark.parametrize("name", ["out.gif", "-o ut.mp4"])
def test_a_video_has_a_frame_for_each_step(name):
    shutil.copy(SAMPLES / "replay-v1.json", "replay.json")
    main(["replay", "replay.json", f"--video={name}"])
    frames = imageio.imread(Path(name).resolve(), index=None)
    steps = len(Replay.read(Path("replay.json")).actions)
    assert frames.shape[1:3] == (400, 600)
    assert (
        len(frames) == steps + 1 if name.endswith("mp4") else 1 < len(frames) <= steps + 1
    )  # a GIF joins equal frames
    assert (frames[0] != frames[-1]).any()


def test_a_video_goes_to_the_logger():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run(replays={"count": 1, "video": True}, batches=2, loggers=[partial(TensorboardLogger, "board", "logs")])
    (image,) = EventAccumulator("logs/board").Reload().Images("replay")
    assert image.step == 64 and image.encoded_image_string.startswith(b"GIF")


def test_a_replay_that_fails_is_reported_and_training_goes_on():
    class Crashes(toy_envs.Walk):
        def native_replay(self):
            toy_envs.os._exit(9)

    with pytest.warns(UserWarning, match="replays at 64 frames failed, and training goes on.*code 9"):
        assert run(env=Crashes, replays={"count": 1}, batches=2)["frames"] == 64


def test_watch_plays_in_a_window_in_real_time(monkeypatch, capsys):
    import pygame

    run(env="CartPole-v1", batches=2)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    shown = []

    def flip():
        shown.append(time.perf_counter())
        assert np.ptp(pygame.surfarray.array3d(pygame.display.get_surface())) > 0

    monkeypatch.setattr(pygame.display, "flip", flip)
    main(["watch", "run", "--episodes", "2", "--fps", "50", "--checkpoint", "best"])
    lengths = [int(line.split()[-2]) for line in capsys.readouterr().out.splitlines()]
    assert len(shown) == sum(lengths) + 2
    assert shown[-1] - shown[0] > 0.9 * (len(shown) - 2) / 50
    with pytest.raises(SystemExit, match=r"cannot set gravty: .*no attribute 'gravty'"):
        main(["watch", "run", "--set", "gravty=1"])


def test_a_batched_envs_replay_keeps_its_attributes(capsys):
    main(["replay", str(recorded(EnvRecipe("CartPole-v1", batched=True), x_threshold=0.0))])
    assert "all 1 steps match" in capsys.readouterr().out


def test_a_run_on_a_shadowed_id_is_evaluated_on_its_own_recipe(capsys):
    wrappers = [{"id": "gymnasium.wrappers.FrameStackObservation", "kwargs": {"stack_size": 2}}]
    SpecRegistry().register("CartPole-v1", EnvRecipe("CartPole-v1", wrappers=wrappers), replace=True)
    run(env="CartPole-v1", batches=1)
    main(["eval", "run", "--episodes", "2", "--json"])
    assert len(json.loads(capsys.readouterr().out)["returns"]) == 2
