"""`rollspec export`"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from ..stored_run import add_checkpoint_arguments, exiting_on_sigterm, stored_policy


@exiting_on_sigterm()
def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "rollspec export", description="Write a run's greedy policy as a file that runs without rollspec."
    )
    add_checkpoint_arguments(parser, "best")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="a new .onnx or .pt2 file")
    args = parser.parse_args(argv)
    from ...specs import EnvSpecs
    from ...training import export_policy
    from ...training.runs.checkpoints import read_checkpoint
    from ...training.runs.folder import locate

    folder, path = locate(args.run, args.checkpoint)
    policy = stored_policy(description := folder.description(), read_checkpoint(path))
    names = export_policy(policy, EnvSpecs.from_dict(description["specs"]), args.output)
    print(f"wrote {args.output}, which maps {', '.join(names['inputs'])} to {', '.join(names['outputs'])}")
