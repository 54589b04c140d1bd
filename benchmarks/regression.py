"""This checkout beside an earlier commit, in one run: python benchmarks/regression.py COMMIT"""

import argparse
import dataclasses
import subprocess
import tempfile
from pathlib import Path

from arena import Entry, footprint, race, ratio

from rollspec.common.machine import usable_cores

ROOT = Path(__file__).parent.parent


def entries(cores):
    for workload in ("CartPole", "HalfCheetah", "Pong"):
        yield Entry(workload, "rollspec", workload, cores)
        yield Entry(f"{workload}, ProbabilisticActor", "rollspec", workload, cores, {"policy": "same"})
    yield Entry("CartPole, native vector env", "rollspec", "CartPole", cores, {"native": True})
    yield Entry("CartPole, 640 envs", "rollspec", "CartPole", cores, num_envs=640)
    yield Entry("CartPole, 1,280 steps", "rollspec", "CartPole", cores, {"steps": 1280})
    yield Entry("CartPole, central", "rollspec", "CartPole", cores, {"inference": "central"})
    yield Entry("CartPole, max_restarts", "rollspec", "CartPole", cores, {"max_restarts": 1})
    yield Entry("simple_spread", "rollspec", "simple_spread", cores)
    yield Entry("1 step a batch, 8 HalfCheetah", "rollspec_by_step", "HalfCheetah", cores, num_envs=8)
    for workload in ("CartPole", "HalfCheetah"):
        yield Entry(f"VectorEnv.step, {workload}", "vector_steps", workload, cores, {"kind": "rollspec"})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--launches", type=int, default=2, help="for start-up and memory")
    parser.add_argument("--only", default="", help="rows whose names hold this")
    args = parser.parse_args()
    print(f"| times {args.commit} | frames a second | first batch | PSS |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for command in (["clone", "--quiet", ROOT, "rollspec"], ["-C", "rollspec", "checkout", "--quiet", args.commit]):
            subprocess.run(["git", *command], cwd=folder, check=True)
        for entry in (entry for entry in entries(usable_cores()) if args.only in entry.name):
            pair = [entry, dataclasses.replace(entry, source=folder)]
            cells = [f"{ratio(*race(pair, args.rounds, 0.5)):.2f}"]
            launches = [[footprint(each) for each in pair] for _ in range(args.launches)]
            for column in range(2) if launches else ():
                cells.append(f"{ratio(*([launch[side][column] for launch in launches] for side in range(2))):.2f}")
            print("|", " | ".join([entry.name, *cells]), "|", flush=True)
