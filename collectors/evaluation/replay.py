"""Episode replays: writing one as a file, and playing it again on a fresh env. It imports no torch."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...common.files import read_json, write_json, write_text
from ...common.opponents import SCRIPTED_ACTIONS
from ...common.secrets import MissingSecretError, reveal
from ...common.serializable import from_serializable, to_typed_json
from ...specs import EnvRecipe, EnvSource, SpecRegistry
from ...specs.describe import describe
from ...specs.errors import BadDataError, env_error
from ...specs.leaves import Array, Leaf
from ...specs.recipe import stored_recipe
from ...specs.registry import EnvLike
from ...specs.source import environ_of
from ...specs.store import MALFORMED
from ...specs.versions import installed_version
from ..adapters.interfaces import EnvAdapter
from ..batches.layout import Layout
from ..batches.nesting import join_leaves
from ..env_groups.attributes import set_attrs
from ..parallel.env_scope import EnvScope
from .episode_recorder import Recording, digest
from .single_member import adapt_single_env, build_single_env
from .video import VideoWriter

FORMAT = "rollspec-replay"
VERSION = 2  # Version 1 had fewer kinds of marked values in `env_attrs` and `reset_options`, and reads as it is.


class ReplayMismatchError(ValueError):
    """The env did not do what the replay recorded."""


def stored_settings(attrs: Mapping[str, Any], reset_options: Mapping[str, Any] | None) -> dict[str, Any]:
    """What the env was given, as fields of a replay. Raises `TypeError` for a value that cannot be stored."""
    settings = {"env_attrs": to_typed_json(attrs, "env_attrs")}
    if reset_options:
        settings["reset_options"] = to_typed_json(reset_options, "reset_options")
    return settings


def write_replay(
    folder: Path,
    prefix: str,
    recording: Recording,
    source: EnvSource,
    settings: Mapping[str, Any],
    versions: Mapping[str, str],
) -> list[Path]:
    """Write the replay, and beside it the game's own if it has one. Return their paths."""
    body: dict[str, Any] = {
        "recipe": None if source.factory else source.recipe.to_dict(),
        "versions": dict(versions),
        **settings,
        "seed": recording.seed,
        "actions": recording.actions,
        "rewards": recording.rewards,
        "digests": recording.digests,
        "opponent_actions": recording.opponent_actions,
    }

    stem = f"{prefix}seed{recording.seed}"
    paths = [folder / f"{stem}.json"]
    write_json(paths[0], FORMAT, VERSION, body, indent=None)
    for suffix, contents in recording.native_files.items():
        paths.append(folder / f"{stem}{suffix}")
        write_text(paths[-1], contents)
    return paths


class _Batch(NamedTuple):
    """How the batched env was built whose first member played the episode."""

    num_envs: int
    seed: int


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
    _digests: list[str]  # Of the reset, and then of each step.
    _versions: dict[str, str]
    _attrs: dict[str, Any]
    _reset_keywords: dict[str, Any]
    _batch: _Batch | None = None

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Replay:
        """Raises `ValueError` for a file that is damaged or too new, or that needs a secret which is not set."""
        data = read_json(Path(path), FORMAT, VERSION)
        try:
            return cls._from_json(data)
        except MissingSecretError:
            raise
        except MALFORMED as error:
            raise ValueError(f"{path} is damaged: {type(error).__name__}: {error}") from None

    @classmethod
    def _from_json(cls, data: Mapping[str, Any]) -> Replay:
        attrs = dict(from_serializable(data["env_attrs"]))
        if data["opponent_actions"] is not None:
            attrs[SCRIPTED_ACTIONS] = reveal(data["opponent_actions"])
        actions = list(reveal(data["actions"]))
        rewards = [np.array(reward, float) for reward in data["rewards"]]
        if not len(actions) == len(rewards) == len(data["digests"]) - 1:
            raise ValueError("its actions, rewards and digests differ in number")
        recipe = stored_recipe(data["recipe"]) if data["recipe"] else None
        keywords = {"options": from_serializable(data["reset_options"])} if "reset_options" in data else {}
        batch = _Batch(int(data["batch"]["num_envs"]), int(data["batch"]["seed"])) if "batch" in data else None
        versions = dict(data["versions"])
        return cls(recipe, int(data["seed"]), actions, rewards, data["digests"], versions, attrs, keywords, batch)

    def verify(self, env: EnvLike | None = None) -> None:
        """Play it on a fresh env, by default its own. Raises `ValueError` at the first step that differs."""
        self._play(self._source(env), lambda env: None)

    def write_video(self, path: str | os.PathLike[str], env: EnvLike | None = None, fps: float | None = None) -> None:
        """As `verify`, and render it to a `.gif` or an `.mp4`. If it fails, the video shows it up to there."""
        with contextlib.closing(VideoWriter(Path(path), fps)) as video:
            self._play(_with_rendering(self._source(env)), video.add_frame_of)

    def _source(self, env: EnvLike | None) -> EnvSource:
        if env is not None:
            return SpecRegistry().resolve(env)
        if self.recipe is None:
            raise ValueError("this replay's env was built by a function, which is not stored. Name it, as with --env.")
        return EnvSource(self.recipe)

    def _play(self, source: EnvSource, show: Callable[[Any], None]) -> None:
        """`show` is given the env after the reset, and after each step."""
        self._warn_of_other_versions()
        batch = _Batch(1, self.seed) if self._batch is None else self._batch
        with EnvScope(environ_of(source)), contextlib.closing(_build_fresh_env(source, batch)) as env:
            set_attrs(env, self._attrs)
            adapter = adapt_single_env(env)
            keywords = copy.deepcopy(self._reset_keywords)  # Some envs change their options.
            observation, info = adapter.reset(seed=self.seed, **keywords)
            show(env)
            # A batched env had played before, and its reset may show that: VMAS's infos hold the last rewards.
            if self._batch is None and digest(observation) != self._digests[0]:
                raise ReplayMismatchError("step 0 (the reset) differs: it gave another observation")

            layout = Layout(describe(env, info))
            steps = zip(self.actions, self.rewards, self._digests[1:], strict=True)
            for number, (action, recorded_reward, recorded_digest) in enumerate(steps, 1):
                observation, reward, terminated, truncated, _ = _take_step(adapter, action, layout, number)
                show(env)
                if not np.array_equal(reward, recorded_reward):
                    raise ReplayMismatchError(f"step {number} differs: its reward is {reward}, not {recorded_reward}")
                if digest(observation, terminated, truncated) != recorded_digest:
                    raise ReplayMismatchError(f"step {number} differs: it gave another observation or end flag")

    def _warn_of_other_versions(self) -> None:
        for package, version in self._versions.items():
            installed = installed_version(package) if package else None
            if installed not in (None, version):
                warnings.warn(f"this was recorded with {package} {version}, but {installed} is installed", stacklevel=1)


def _take_step(adapter: EnvAdapter, stored_action: Any, layout: Layout, number: int) -> Any:
    try:
        values = [_leaf_from_json(stored_action, leaf, layout) for leaf in layout.action]
        return adapter.step(join_leaves(layout.specs.action_space, layout.action, values))
    except Exception as error:
        raise ReplayMismatchError(f"step {number} differs: it raised {error!r}") from error


def _leaf_from_json(stored_action: Any, leaf: Leaf, layout: Layout) -> Any:
    """In JSON, tuples have become lists and keys text. A TorchRL env's nested key may have become one dotted name."""
    is_dotted = layout.specs.action_space is None and leaf.name in stored_action
    path = (leaf.name,) if is_dotted else leaf.path
    value = stored_action
    for part in path:
        value = value[part] if isinstance(value, list) else value[str(part)]
    array = np.array(value, leaf.env_dtype)
    return array if leaf.kind == "box" else array[()]


def _build_fresh_env(source: EnvSource, batch: _Batch) -> Any:
    try:
        return build_single_env(source, batch.seed, batch.num_envs)
    except BadDataError as error:
        raise env_error(0, source.label, "constructor", error) from None


def _with_rendering(source: EnvSource) -> EnvSource:
    """The same env, built to give frames."""
    if source.factory is not None:
        return source
    is_linux_without_screen = os.path.exists("/proc") and not os.environ.get("DISPLAY")
    if is_linux_without_screen:
        os.environ.setdefault("MUJOCO_GL", "egl")
    kwargs = {**source.recipe.kwargs, "render_mode": "rgb_array"}
    return EnvSource(dataclasses.replace(source.recipe, kwargs=kwargs))
