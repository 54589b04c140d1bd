"""`rollspec replay`"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from ...collectors import Replay
from ..env_argument import ENV_HELP, env_from


def main(argv: Sequence[str]) -> None:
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
    if args.fps is not None and not args.fps > 0:
        parser.error("--fps must be positive")
    replay, env = Replay.read(args.file), env_from(args.env) if args.env else None
    if args.video:
        replay.write_video(args.video, env, args.fps)
    else:
        replay.verify(env)
    print(f"all {len(replay.actions)} steps match; the return is {sum(reward.sum() for reward in replay.rewards):g}")
