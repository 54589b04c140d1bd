"""One step a batch, and `VectorEnv` alone, beside gymnasium: python benchmarks/parts.py"""

import statistics

from arena import Entry, race, ratio, spread

from rollspec.common.machine import usable_cores

if __name__ == "__main__":
    cores = usable_cores()
    contests = {
        "1 step a batch, 8 HalfCheetah": [
            Entry("", function, "HalfCheetah", cores, num_envs=8)
            for function in ("rollspec_by_step", "gymnasium_by_step")
        ]
    }
    for name, workload in [
        ("`VectorEnv.step`, 64 CartPole", "CartPole"),
        ("`VectorEnv.step`, 32 HalfCheetah", "HalfCheetah"),
    ]:
        kinds = ("rollspec", "SyncVectorEnv", "AsyncVectorEnv")
        contests[name] = [Entry("", "vector_steps", workload, cores, {"kind": kind}) for kind in kinds]
    print("| | rollspec, frames a second | gymnasium at its best | times |\n|---|---|---|---|")
    for name, entries in contests.items():
        ours, *others = race(entries, rounds=15, seconds=0.5)
        best = max(others, key=statistics.median)
        print(f"| {name} | {spread(ours)} | {spread(best)} | {ratio(ours, best):.2f} |", flush=True)
    entries = [Entry("", "rollspec", "CartPole", cores, {"max_restarts": count}) for count in (1, 0)]
    print(f"With max_restarts, CartPole is collected at {ratio(*race(entries, 21, 0.5)):.3f} times the speed.")
