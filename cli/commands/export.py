"""`rollspec export`: write a run's policy as a file that runs without rollspec."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from ..run_arguments import add_checkpoint_arguments
from ..sigterm import exiting_on_sigterm


@exiting_on_sigterm()
def main(argv: Sequence[str]) -> None:
    args = _make_parser().parse_args(argv)
    # These are slow, so they come after --help and any error in the arguments.
    from ...training import export_policy
    from ..stored_run import StoredRun

    run = StoredRun(args.run, args.checkpoint)
    names = export_policy(run.policy, run.specs(), args.output)
    inputs = ", ".join(names["inputs"])
    outputs = ", ".join(names["outputs"])
    print(f"wrote {args.output}, which maps {inputs} to {outputs}")


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "rollspec export", description="Write a run's greedy policy as a file that runs without rollspec."
    )
    add_checkpoint_arguments(parser, default="best")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="a new .onnx or .pt2 file")
    return parser
