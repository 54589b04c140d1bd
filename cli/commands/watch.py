"""`rollspec watch`: play a run's policy in a window, in real time."""

from __future__ import annotations

import argparse
import dataclasses
import os
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...common.arguments import whole_number
from ...common.imports import require
from ...common.rendering import as_frame
from ...common.seeds import distinct_seeds
from ...specs import EnvSource, SpecRegistry
from ..play_setup import Env
from ..run_arguments import add_checkpoint_arguments, add_play_arguments, check_fps

if TYPE_CHECKING:
    from ...collectors import PolicyRunner, VectorEnv

_DEFAULT_FPS = 30
_WINDOW_SIDE = 480  # A smaller frame is enlarged by a whole factor, to at most this many pixels a side.


class _WatchedEpisode(NamedTuple):
    return_: float
    length: int


class _Window:
    """Shows frames at a steady rate. It opens at the first frame, and closing it ends the command."""

    def __init__(self, pygame: ModuleType, fps: float) -> None:
        self._pygame = pygame
        self._fps = fps
        self._clock = pygame.time.Clock()
        self._screen: Any = None

    def show(self, rendered: Any) -> None:
        """Show what an env has rendered, and wait until the next frame is due."""
        pygame = self._pygame
        picture = pygame.surfarray.make_surface(as_frame(rendered).swapaxes(0, 1))
        scale = max(1, _WINDOW_SIDE // max(picture.get_size()))
        picture = pygame.transform.scale_by(picture, scale)
        if self._screen is None:
            self._screen = pygame.display.set_mode(picture.get_size())
        self._screen.blit(picture, (0, 0))
        pygame.display.flip()

        if pygame.event.get(pygame.QUIT):
            raise SystemExit(0)
        pygame.event.clear()
        self._clock.tick(self._fps)


def main(argv: Sequence[str]) -> None:
    args = _parse_arguments(argv)
    pygame = _start_pygame()
    # These are slow, so they come after --help, any error in the arguments, and the check for a screen.
    from ...collectors import PolicyRunner, VectorEnv
    from ..stored_run import StoredRun

    setup = StoredRun(args.run, args.checkpoint).play_setup(args)
    source = _rendering_source(setup.envs[0])
    pygame.display.set_caption(f"{source.label} at {setup.frames:,} frames")
    num_workers = 1 if source.recipe.isolated else 0
    with VectorEnv(source, 1, num_workers=num_workers, reset_options=setup.reset_options) as envs:
        exploration_type = "random" if args.sample else "deterministic"
        runner = PolicyRunner(setup.policy.eval(), envs.specs, seed=args.seed, exploration_type=exploration_type)
        window = _Window(pygame, _frame_rate(args.fps, envs))
        _set_env_attrs(envs, setup.env_attrs)
        num_episodes = whole_number("episodes", args.episodes, 1)
        for seed in distinct_seeds(args.seed, num_episodes):
            episode = _play_episode(envs, runner, window, seed, setup.max_steps)
            print(f"seed {seed}: return {episode.return_:g} in {episode.length} steps")


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("rollspec watch", description="Play a run's policy in a window, in real time.")
    add_checkpoint_arguments(parser, default="latest")
    add_play_arguments(parser)
    parser.add_argument("--episodes", type=int, default=3, help="(default: %(default)s)")
    parser.add_argument("--fps", type=float, help="(default: the env's own)")
    args = parser.parse_args(argv)
    check_fps(parser, args.fps)
    return args


def _start_pygame() -> ModuleType:
    """Raises `ValueError` if there is no screen."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    pygame: ModuleType = require("pygame", 'pip install "rollspec[video]"')
    pygame.display.init()
    user_chose_driver = "SDL_VIDEODRIVER" in os.environ
    if pygame.display.get_driver() == "offscreen" and not user_chose_driver:
        raise ValueError('there is no screen. For a video instead, run "rollspec replay FILE --video out.mp4".')
    return pygame


def _rendering_source(env: Env) -> EnvSource:
    """Have the env render to arrays. A function takes no arguments, so it must see to that itself."""
    source = SpecRegistry().resolve(env)
    if source.factory is not None:
        return source
    kwargs = {**source.recipe.kwargs, "render_mode": "rgb_array"}
    return EnvSource(dataclasses.replace(source.recipe, kwargs=kwargs))


def _frame_rate(given_fps: float | None, envs: VectorEnv) -> float:
    if given_fps is not None:
        return given_fps
    env_fps: float | None = envs.metadata.get("render_fps")
    return env_fps if env_fps else _DEFAULT_FPS


def _set_env_attrs(envs: VectorEnv, env_attrs: Mapping[str, Any]) -> None:
    if env_attrs:
        envs.reset()  # Some envs first make an attribute here.
    for name, value in env_attrs.items():
        try:
            envs.get_attr(name)  # This raises for a mistyped name, which setting would create.
        except AttributeError as error:
            raise ValueError(f"cannot set {name}: {error}") from None
        envs.set_attr(name, [value])


def _play_episode(
    envs: VectorEnv, runner: PolicyRunner, window: _Window, seed: int, max_steps: int | None
) -> _WatchedEpisode:
    """`envs` has one env."""
    observations, infos = envs.reset(seed=seed)
    has_mask = "action_mask" in infos
    runner.reset()
    window.show(envs.render()[0])

    episode_return = 0.0
    length = 0
    done = False
    while not done and length != max_steps:
        mask = infos["action_mask"] if has_mask else None
        actions = runner.act(observations, action_mask=mask)
        observations, rewards, terminated, truncated, infos = envs.step(actions)
        window.show(envs.render()[0])
        episode_return += np.sum(rewards)
        length += 1
        done = terminated[0] or truncated[0]
    return _WatchedEpisode(episode_return, length)
