"""Several agents, on MPE2's simple_spread: python benchmarks/agents.py"""

import statistics

from arena import Entry, race, ratio, spread

from rollspec.common.machine import usable_cores

if __name__ == "__main__":
    cores = usable_cores()
    entries = [Entry(name, name, "simple_spread", cores) for name in ("rollspec", "limit")]
    entries += [
        Entry("TorchRL", "torchrl_agents", "simple_spread", cores, {"parallel": flag}) for flag in (False, True)
    ]
    ours, bare, *peers = race(entries, rounds=7, seconds=1.0, trials=1)
    best = max((rates for rates in peers if isinstance(rates, list) and rates), key=statistics.median)
    print(f"rollspec: {spread(ours)} frames a second. TorchRL: {spread(best)}. The bare envs: {spread(bare)}.")
    print(f"That is {ratio(ours, best):.2f} times TorchRL, and {ratio(ours, bare):.0%} of the bare envs.")
