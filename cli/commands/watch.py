"""`rollspec watch`"""

from __future__ import annotations

import argparse
import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...common.arguments import whole_number
from ...common.imports import require
from ...common.rendering import as_frame
from ...common.seeds import distinct_seeds
from ...specs import EnvSource, SpecRegistry
from ..stored_run import add_run_arguments, open_run

_LEAST_SIDE = 480  # smaller frames are enlarged


class Window:
    """Shows frames in real time. Closing it ends the command."""

    def __init__(self, pygame: Any, fps: float) -> None:
        self._pygame, self._fps, self._clock, self._screen = pygame, fps, pygame.time.Clock(), None

    def show(self, frame: Any) -> None:
        pygame = self._pygame
        picture = pygame.surfarray.make_surface(as_frame(frame).swapaxes(0, 1))
        picture = pygame.transform.scale_by(picture, max(1, _LEAST_SIDE // max(picture.get_size())))
        screen = self._screen = self._screen or pygame.display.set_mode(picture.get_size())
        screen.blit(picture, (0, 0))
        pygame.display.flip()
        if pygame.event.get(pygame.QUIT):
            raise SystemExit(0)
        pygame.event.clear()
        self._clock.tick(self._fps)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("rollspec watch", description="Play a run's policy in a window, in real time.")
    add_run_arguments(parser, "latest")
    parser.add_argument("--episodes", type=int, default=3, help="(default: %(default)s)")
    parser.add_argument("--fps", type=float, help="(default: the env's own)")
    args = parser.parse_args(argv)
    if args.fps is not None and not args.fps > 0:
        parser.error("--fps must be positive")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    pygame = require("pygame", 'pip install "rollspec[video]"')
    pygame.display.init()
    if pygame.display.get_driver() == "offscreen" and "SDL_VIDEODRIVER" not in os.environ:
        raise ValueError('there is no screen. For a video instead, run "rollspec replay FILE --video out.mp4".')
    from ...collectors import PolicyRunner, VectorEnv

    stored = open_run(args)
    source = SpecRegistry().resolve(stored.envs[0])
    if source.factory is None:
        source = EnvSource(
            dataclasses.replace(source.recipe, kwargs={**source.recipe.kwargs, "render_mode": "rgb_array"})
        )
    pygame.display.set_caption(f"{source.label} at {stored.frames:,} frames")
    with VectorEnv(source, 1, num_workers=int(source.recipe.isolated), reset_options=stored.reset_options) as envs:
        exploration = "random" if args.sample else "deterministic"
        runner = PolicyRunner(stored.policy.eval(), envs.specs, seed=args.seed, exploration_type=exploration)
        window = Window(pygame, args.fps or envs.metadata.get("render_fps") or 30)
        if stored.env_attrs:
            envs.reset()  # which is where some envs first make an attribute
        for name, value in stored.env_attrs.items():
            envs.get_attr(name)  # a mistyped one is an error
            envs.set_attr(name, [value])
        for seed in distinct_seeds(args.seed, whole_number("episodes", args.episodes, 1)):
            total, length = _play(envs, runner, window, seed, stored.max_steps)
            print(f"seed {seed}: return {total:g} in {length} steps")


def _play(envs: Any, runner: Any, window: Window, seed: int, max_steps: int | None) -> tuple[float, int]:
    (observations, infos), total, length, done = envs.reset(seed=seed), 0.0, 0, False
    masked = "action_mask" in infos
    runner.reset()
    window.show(envs.render()[0])
    while not done and length != max_steps:
        actions = runner.act(observations, action_mask=infos["action_mask"] if masked else None)
        observations, rewards, terminated, truncated, infos = envs.step(actions)
        total, length, done = total + np.sum(rewards), length + 1, terminated[0] or truncated[0]
        window.show(envs.render()[0])
    return total, length
