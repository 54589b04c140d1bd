"""Replay files: writing one, and playing it again on a fresh env. No torch, unless the env brings it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..specs import EnvRecipe
from ..specs.describe import describe, installed_version
from ..specs.errors import BadDataError, env_error
from ..specs.files import atomic_write, read_json, write_json
from ..specs.leaves import Array, Leaf
from ..specs.source import EnvSource
from ..specs.store import MALFORMED
from .groups.convert import join_actions
from .groups.group import set_attrs
from .groups.planned import build_single
from .groups.recording import digest, jsonable
from .groups.single import player_of
from .layout import Layout

VERSION = 1
_ARRAY = "rollspec.array"


class ReplayMismatchError(ValueError):
    """The env did not do what the replay recorded."""


def write_replay(
    folder: Path,
    frames: int,
    record: Mapping[str, Any],
    source: EnvSource,
    attrs: Mapping[str, Any],
    versions: Mapping[str, str],
) -> list[Path]:
    """Write the replay, and beside it the game's own if it has one. Return their paths."""
    stem, native = f"{frames:012d}-seed{record['seed']}", record["native"]
    body = {
        "recipe": None if source.factory else source.recipe.to_dict(),
        "versions": dict(versions),
        "env_attrs": {
            name: {_ARRAY: value.tolist(), "dtype": str(value.dtype)}
            if isinstance(value, np.ndarray)
            else jsonable(value)
            for name, value in attrs.items()
        },
        **{key: value for key, value in record.items() if key != "native"},
    }
    write_json(path := folder / f"{stem}.json", "rollspec-replay", VERSION, body, indent=None)
    for suffix, data in native.items():
        with atomic_write(folder / f"{stem}{suffix}") as file:
            file.write(data)
    return [path, *(folder / f"{stem}{suffix}" for suffix in native)]


@dataclasses.dataclass(frozen=True)
class Replay:
    recipe: EnvRecipe | None
    versions: dict[str, str]
    seed: int
    attrs: dict[str, Any]
    steps: list[tuple[Any, Array, str]]  # an action, its reward and its digest
    first_digest: str

    @classmethod
    def read(cls, path: Path) -> Replay:
        data = read_json(path, "rollspec-replay", VERSION)
        try:
            attrs = {
                name: np.array(value[_ARRAY], value["dtype"]) if isinstance(value, dict) and _ARRAY in value else value
                for name, value in data["env_attrs"].items()
            }
            if data["opponent_actions"] is not None:
                attrs["scripted_actions"] = data["opponent_actions"]
            rewards = (np.array(reward, float) for reward in data["rewards"])
            steps = list(zip(data["actions"], rewards, data["digests"][1:], strict=True))
            recipe = data["recipe"] and EnvRecipe.from_dict(data["recipe"])
            return cls(recipe, dict(data["versions"]), int(data["seed"]), attrs, steps, data["digests"][0])
        except MALFORMED as error:
            raise ValueError(f"{path} is damaged: {type(error).__name__}: {error}") from None

    def play(self, source: EnvSource, show: Callable[[Any], None] = lambda env: None) -> None:
        """Raises `ReplayMismatchError` at the first step that differs. `show` sees the env after each."""
        for package, version in self.versions.items():
            if package and (installed := installed_version(package)) not in (None, version):
                warnings.warn(f"this was recorded with {package} {version}, but {installed} is installed", stacklevel=1)
        with fresh_env(source, self.seed) as env:
            set_attrs(env, self.attrs)
            observation, info = (player := player_of(env)).reset(seed=self.seed)
            show(env)
            if digest(observation) != self.first_digest:
                raise ReplayMismatchError("step 0 (the reset) differs: it gave another observation")
            layout = Layout(describe(env, info))
            for number, (action, reward, expected) in enumerate(self.steps, 1):
                try:
                    parts = (_leaf_of(action, leaf, layout) for leaf in layout.action)
                    result = player.step(join_actions(layout, parts, layout.specs.action_space))
                except Exception as error:
                    raise ReplayMismatchError(f"step {number} differs: it raised {error!r}") from error
                show(env)
                if not np.array_equal(result[1], reward):
                    raise ReplayMismatchError(f"step {number} differs: its reward is {result[1]}, not {reward}")
                if digest(result[0], result[2], result[3]) != expected:
                    raise ReplayMismatchError(f"step {number} differs: it gave another observation or end flag")


def _leaf_of(action: Any, leaf: Leaf, layout: Layout) -> Any:
    for part in leaf.path if layout.specs.action_space is not None else [leaf.name]:
        action = action[part if isinstance(action, list) else str(part)]
    array = np.array(action, leaf.env_dtype)
    return array if leaf.kind == "box" else array[()]


@contextlib.contextmanager
def fresh_env(source: EnvSource, seed: int) -> Iterator[Any]:
    """For a process that is given over to this env: the recipe's variables stay set."""
    os.environ.update(source.recipe.environ)
    try:
        env = build_single(source, seed)
    except BadDataError as error:
        raise env_error(0, source.label, "constructor", error) from None
    with contextlib.closing(env):
        yield env


def rendering(source: EnvSource) -> EnvSource:
    """The same env, built to give frames."""
    if source.factory is not None:
        return source
    if not os.environ.get("DISPLAY") and os.path.exists("/proc"):  # Linux with no screen
        os.environ.setdefault("MUJOCO_GL", "egl")
    kwargs = {**source.recipe.kwargs, "render_mode": "rgb_array"}
    return EnvSource(dataclasses.replace(source.recipe, kwargs=kwargs))


def frame_of(env: Any) -> Array:
    if (frame := env.render()) is None or np.ndim(frame) != 3:
        raise ValueError('this env gives no frame from render() under render_mode="rgb_array"')
    return np.array(frame, np.uint8)


def write_video(replay: Replay, source: EnvSource, path: Path, fps: float | None = None) -> None:
    """If the replay fails, the video shows it up to there."""
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise ValueError(f"a video is a .gif or an .mp4 file, not {path.name}")
    try:
        import imageio.v2 as imageio
        import imageio_ffmpeg  # noqa: F401
    except ImportError as error:
        raise ImportError(f'videos need {error.name}. Run: pip install "rollspec[video]"') from None
    writers: list[Any] = []

    def add(env: Any) -> None:
        frame = frame_of(env)
        if not writers:
            rate = fps or getattr(env, "metadata", {}).get("render_fps") or 30
            # A GIF counts in hundredths of a second, and viewers slow down anything under two.
            options: Any = (
                {"duration": max(20, 1000 / rate), "loop": 0}
                if path.suffix.lower() == ".gif"
                else {"fps": rate, "macro_block_size": 2}
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            writers.append(stack.enter_context(imageio.get_writer(path.resolve(), mode="I", **options)))
        writers[0].append_data(frame)

    with contextlib.ExitStack() as stack:
        replay.play(rendering(source), add)


def main(argument: str) -> None:
    """Render a replay, in a process of its own."""
    path, video = map(Path, json.loads(argument))
    if (replay := Replay.read(path)).recipe is None:
        raise ValueError("an env that a function builds cannot be rendered in another process")
    write_video(replay, EnvSource(replay.recipe), video)
