"""`rollspec watch`"""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from typing import Any

import gymnasium as gym

from ..collectors.groups.planned import build_single
from ..collectors.replay import frame_of, rendering
from ..envs.optional import require
from ..specs import SpecRegistry
from .stored import add_run_arguments, open_run

_LEAST_SIDE = 480  # smaller frames are enlarged


class Window(gym.Wrapper[Any, Any, Any, Any]):
    """Shows each frame in real time. Closing the window ends the command."""

    def __init__(self, env: gym.Env[Any, Any], pygame: Any, fps: float | None) -> None:
        super().__init__(env)
        self._pygame, self._clock, self._screen = pygame, pygame.time.Clock(), None
        self._fps = fps or env.metadata.get("render_fps") or 30

    def reset(self, **options: Any) -> Any:
        return self._show(self.env.reset(**options))

    def step(self, action: Any) -> Any:
        return self._show(self.env.step(action))

    def _show(self, result: Any) -> Any:
        pygame = self._pygame
        picture = pygame.surfarray.make_surface(frame_of(self.env).swapaxes(0, 1))
        picture = pygame.transform.scale_by(picture, max(1, _LEAST_SIDE // max(picture.get_size())))
        screen = self._screen = self._screen or pygame.display.set_mode(picture.get_size())
        screen.blit(picture, (0, 0))
        pygame.display.flip()
        if pygame.event.get(pygame.QUIT):
            raise SystemExit(0)
        pygame.event.clear()
        self._clock.tick(self._fps)
        return result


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
    from ..collectors import evaluate

    stored = open_run(args)
    source = rendering(SpecRegistry()._resolve(stored.envs[0]))
    os.environ.update(source.recipe.environ)
    pygame.display.set_caption(f"{source.label} at {stored.frames:,} frames")
    result = evaluate(
        lambda: Window(build_single(source, 0), pygame, args.fps),
        stored.policy,
        episodes=args.episodes,
        seed=args.seed,
        num_envs=1,
        greedy=not args.sample,
        max_steps=stored.max_steps,
        env_attrs=stored.env_attrs,
    )
    for seed, total, length in zip(result.seeds, result.returns, result.lengths, strict=True):
        print(f"seed {seed}: return {total.sum():g} in {length} steps")
