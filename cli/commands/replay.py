"""`rollspec replay`: check that an episode replay still plays as it was recorded, and render it if asked."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from ...collectors import Replay
from ..env_argument import ENV_HELP, env_from_argument
from ..run_arguments import check_fps


def main(argv: Sequence[str]) -> None:
    args = _parse_arguments(argv)
    replay = Replay.read(args.file)
    env = env_from_argument(args.env) if args.env else None
    if args.video:
        replay.write_video(args.video, env, args.fps)  # This verifies it too.
    else:
        replay.verify(env)
    episode_return = sum(reward.sum() for reward in replay.rewards)
    print(f"all {len(replay.actions)} steps match; the return is {episode_return:g}")


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "rollspec replay",
        description="Play a replay again on a fresh env, and exit with 1 at the first step that differs. A replay "
        "names code to import, so play only those that you trust.",
    )
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--video", type=Path, metavar="OUT", help="also render it, to an .mp4 or a .gif")
    parser.add_argument("--fps", type=float, help="of the video (default: the env's own)")
    parser.add_argument("--env", help=f"in place of the replay's: {ENV_HELP}")
    args = parser.parse_args(argv)
    check_fps(parser, args.fps)
    return args
