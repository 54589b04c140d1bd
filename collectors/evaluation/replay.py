"""Replay files: writing one, and playing it again on a fresh env. No torch, unless the env brings it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...common.files import atomic_write, read_json, write_json
from ...common.rendering import as_frame
from ...common.serializable import from_serializable, jsonable
from ...specs import EnvRecipe, EnvSource, SpecRegistry
from ...specs.describe import describe
from ...specs.errors import BadDataError, env_error
from ...specs.leaves import Array, Leaf
from ...specs.recipe import stored_recipe
from ...specs.registry import EnvLike
from ...specs.store import MALFORMED
from ...specs.versions import installed_version
from ..adapters.selection import adapt_env
from ..batches.layout import Layout
from ..batches.nesting import join_leaves
from ..env_groups.attributes import set_attrs
from .episode_env import build_single
from .episode_recorder import digest

VERSION = 1


class ReplayMismatchError(ValueError):
    """The env did not do what the replay recorded."""


def write_replay(
    folder: Path,
    prefix: str,
    record: Mapping[str, Any],
    source: EnvSource,
    attrs: Mapping[str, Any],
    reset_options: Mapping[str, Any] | None,
    versions: Mapping[str, str],
) -> list[Path]:
    """Write the replay, and beside it the game's own if it has one. Return their paths."""
    stem, native = f"{prefix}seed{record['seed']}", record["native"]
    body = {
        "recipe": None if source.factory else source.recipe.to_dict(),
        "versions": dict(versions),
        "env_attrs": jsonable(attrs, keep_arrays=True),
        **({"reset_options": jsonable(reset_options, keep_arrays=True)} if reset_options else {}),
        **{key: value for key, value in record.items() if key != "native"},
    }
    write_json(path := folder / f"{stem}.json", "rollspec-replay", VERSION, body, indent=None)
    for suffix, data in native.items():
        with atomic_write(folder / f"{stem}{suffix}") as file:
            file.write(data)
    return [path, *(folder / f"{stem}{suffix}" for suffix in native)]


@dataclasses.dataclass(frozen=True)
class Replay:
    """A recorded episode. It names code to import, so play only those that you trust.

    Attributes:
        recipe: Of its env; None if a function built that.
        seed: Of its reset.
        actions: As the env got them.
        rewards: Of each step.
    """

    recipe: EnvRecipe | None
    seed: int
    actions: list[Any]
    rewards: list[Array]
    _digests: list[str]  # of the reset, and then of each step
    _versions: dict[str, str]
    _attrs: dict[str, Any]
    _options: dict[str, Any]

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Replay:
        """Raises `ValueError` for a file that is damaged or too new."""
        data = read_json(Path(path), "rollspec-replay", VERSION)
        try:
            attrs = dict(from_serializable(data["env_attrs"]))
            if data["opponent_actions"] is not None:
                attrs["scripted_actions"] = data["opponent_actions"]
            actions, rewards = list(data["actions"]), [np.array(reward, float) for reward in data["rewards"]]
            if not len(actions) == len(rewards) == len(data["digests"]) - 1:
                raise ValueError("its actions, rewards and digests differ in number")
            recipe = data["recipe"] and stored_recipe(data["recipe"])
            options = {"options": from_serializable(data["reset_options"])} if "reset_options" in data else {}
            return cls(
                recipe, int(data["seed"]), actions, rewards, data["digests"], dict(data["versions"]), attrs, options
            )
        except MALFORMED as error:
            raise ValueError(f"{path} is damaged: {type(error).__name__}: {error}") from None

    def verify(self, env: EnvLike | None = None) -> None:
        """Play it on a fresh env, by default its own. Raises `ValueError` at the first step that differs."""
        self._play(self._source(env), lambda env: None)

    def write_video(self, path: str | os.PathLike[str], env: EnvLike | None = None, fps: float | None = None) -> None:
        """As `verify`, and render it to a `.gif` or an `.mp4`. If it fails, the video shows it up to there."""
        with _video(Path(path), fps) as add:
            self._play(_rendering(self._source(env)), add)

    def _source(self, env: EnvLike | None) -> EnvSource:
        if env is not None:
            return SpecRegistry().resolve(env)
        if self.recipe is None:
            raise ValueError("this replay's env was built by a function, which is not stored. Name it, as with --env.")
        return EnvSource(self.recipe)

    def _play(self, source: EnvSource, show: Callable[[Any], None]) -> None:
        """`show` sees the env after each step."""
        for package, version in self._versions.items():
            if package and (installed := installed_version(package)) not in (None, version):
                warnings.warn(f"this was recorded with {package} {version}, but {installed} is installed", stacklevel=1)
        with _fresh_env(source, self.seed) as env:
            set_attrs(env, self._attrs)
            observation, info = (player := adapt_env(env)).reset(seed=self.seed, **self._options)
            show(env)
            if digest(observation) != self._digests[0]:
                raise ReplayMismatchError("step 0 (the reset) differs: it gave another observation")
            layout = Layout(describe(env, info))
            steps = zip(self.actions, self.rewards, self._digests[1:], strict=True)
            for number, (action, reward, expected) in enumerate(steps, 1):
                try:
                    parts = (_leaf_of(action, leaf, layout) for leaf in layout.action)
                    result = player.step(join_leaves(layout.specs.action_space, layout.action, parts))
                except Exception as error:
                    raise ReplayMismatchError(f"step {number} differs: it raised {error!r}") from error
                show(env)
                if not np.array_equal(result[1], reward):
                    raise ReplayMismatchError(f"step {number} differs: its reward is {result[1]}, not {reward}")
                if digest(result[0], result[2], result[3]) != expected:
                    raise ReplayMismatchError(f"step {number} differs: it gave another observation or end flag")


def _leaf_of(action: Any, leaf: Leaf, layout: Layout) -> Any:
    for part in [leaf.name] if layout.specs.action_space is None and leaf.name in action else leaf.path:
        action = action[part if isinstance(action, list) else str(part)]
    array = np.array(action, leaf.env_dtype)
    return array if leaf.kind == "box" else array[()]


@contextlib.contextmanager
def _fresh_env(source: EnvSource, seed: int) -> Iterator[Any]:
    """For a process that is given over to this env: the recipe's variables stay set."""
    os.environ.update(source.recipe.environ)
    try:
        env = build_single(source, seed)
    except BadDataError as error:
        raise env_error(0, source.label, "constructor", error) from None
    with contextlib.closing(env):
        yield env


def _rendering(source: EnvSource) -> EnvSource:
    """The same env, built to give frames."""
    if source.factory is not None:
        return source
    if not os.environ.get("DISPLAY") and os.path.exists("/proc"):  # Linux with no screen
        os.environ.setdefault("MUJOCO_GL", "egl")
    kwargs = {**source.recipe.kwargs, "render_mode": "rgb_array"}
    return EnvSource(dataclasses.replace(source.recipe, kwargs=kwargs))


@contextlib.contextmanager
def _video(path: Path, fps: float | None) -> Iterator[Callable[[Any], None]]:
    """Give a function that adds an env's frame."""
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise ValueError(f"a video is a .gif or an .mp4 file, not {path.name}")
    try:
        import imageio.v2 as imageio
        import imageio_ffmpeg  # noqa: F401
    except ImportError as error:
        raise ImportError(f'videos need {error.name}. Run: pip install "rollspec[video]"') from None
    writers: list[Any] = []

    def add(env: Any) -> None:
        frame = as_frame(env.render())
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
        yield add
