"""One step a batch, and `VectorEnv` alone, beside gymnasium and PufferLib: python benchmarks/parts.py"""

import argparse
import statistics

from arena import Entry, race, ratio, spread

from rollspec.common.machine import usable_cores

OURS = {"rollspec": {}, "with `local_worker=True`": {"local_worker": True}}


def by_step(cores):
    for name, options in OURS.items():
        yield Entry(name, "rollspec_by_step", "HalfCheetah", cores, options, num_envs=8)
    for kind in ("SyncVectorEnv", "AsyncVectorEnv"):
        yield Entry("gymnasium", "gymnasium_by_step", "HalfCheetah", cores, {"kind": kind}, num_envs=8)


def vector_envs(workload, cores):
    for name, options in OURS.items():
        yield Entry(name, "vector_steps", workload, cores, {"kind": "rollspec", **options})
    for kind in ("SyncVectorEnv", "AsyncVectorEnv"):
        yield Entry("gymnasium", "vector_steps", workload, cores, {"kind": kind})
    yield Entry("PufferLib", "pufferlib_steps", workload, workers=0)
    # Its caller spins too, so it may do better with fewer workers than cores. They spin on after their last step.
    for workers in {cores, max(cores // 2, 1)}:
        yield Entry("PufferLib", "pufferlib_steps", workload, workers, rest=0.55)


def print_rows(contest, entries, args):
    rates = {}
    for entry, result in zip(entries, race(entries, args.rounds, args.seconds, trials=2), strict=True):
        if isinstance(result, str):
            raise SystemExit(f"{entry} cannot run: {result}")
        if result:
            rates[entry.name] = result
    best_peer = max((rates[name] for name in rates if name not in OURS), key=statistics.median)
    for name, own in rates.items():
        print(f"| {contest} | {name} | {spread(own)} | {ratio(own, best_peer):.2f} |", flush=True)
        contest = ""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=0.5, help="the least length of a turn")
    args = parser.parse_args()
    cores = usable_cores()
    print("| | | frames a second | times the best peer |\n|---|---|---|---|")
    print_rows("1 step a batch, 8 HalfCheetah", list(by_step(cores)), args)
    print_rows("`VectorEnv.step`, 64 CartPole", list(vector_envs("CartPole", cores)), args)
    print_rows("`VectorEnv.step`, 32 HalfCheetah", list(vector_envs("HalfCheetah", cores)), args)
    entries = [Entry("", "rollspec", "CartPole", cores, {"max_restarts": count}) for count in (1, 0)]
    slowdown = ratio(*race(entries, args.rounds, args.seconds))
    print(f"With max_restarts, CartPole is collected at {slowdown:.3f} times the speed.")
