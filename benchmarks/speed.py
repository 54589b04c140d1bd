"""Collection speed, start-up and memory beside every peer: python benchmarks/speed.py

Run it on an idle machine. It prints Markdown tables, and draws the README's chart.
"""

import argparse
import json
import statistics
from pathlib import Path

from arena import Entry, footprint, race, ratio, spread
from workloads import WORKLOADS

from rollspec.common.machine import usable_cores

OURS, SAME, NATIVE, LIMIT = (
    "rollspec",
    "rollspec, ProbabilisticActor",
    "rollspec, native vector env",
    "the limit",
)
PEERS = ["TorchRL", "Stable-Baselines3", "gymnasium loop", "EnvPool loop"]


def setups(workload, cores, device):
    """Every set-up worth trying. A contestant's best is found first, and only that one races."""

    def entry(name, function, num_envs=None, workers=cores, **options):
        return Entry(name, function, workload, workers, options, num_envs)

    if device != "cpu":
        return [
            entry("TorchRL", "torchrl", 64),
            entry("TorchRL", "torchrl", 64, policy_device=device),
            entry(OURS, "rollspec", 64, device=device),
            entry("rollspec, graphs", "rollspec", 64, device=device, cudagraph_policy=True),
            entry("rollspec, halves", "rollspec", 64, 2 * cores, device=device, inference="halves"),
            entry(
                "rollspec, both", "rollspec", 64, 2 * cores, device=device, inference="halves", cudagraph_policy=True
            ),
            entry("the envs alone", "limit", 64, with_network=False),
        ]
    threads = sorted({1, cores})
    entries = [
        entry("TorchRL", "torchrl"),
        entry(OURS, "rollspec"),
        entry(SAME, "rollspec", policy="same"),
        entry(LIMIT, "limit"),
    ]
    for name, function in [("Stable-Baselines3", "stable_baselines3"), ("gymnasium loop", "gymnasium")]:
        entries += [entry(name, function, threads=count) for count in threads]
        if workload == "Pong":  # on the cheap envs, a process for each is several times slower
            entries.append(entry(name, function, subprocesses=True, threads=cores))
    entries += [entry("EnvPool loop", "envpool", env_threads=e, threads=t) for e in threads for t in threads if t <= e]
    if workload == "CartPole":
        entries += [
            entry(NATIVE, "rollspec", native=True),
            entry("TorchRL, native vector env", "torchrl", native=True),
        ]
    return entries


def measure(workload, args):
    entries = setups(workload, usable_cores(), args.device)
    rates = race(entries, args.rounds, args.seconds, trials=args.trials)
    results = {}
    for entry, own in zip(entries, rates, strict=True):
        if isinstance(own, str):
            print(f"{entry.name} cannot run {workload}: {own}")
        elif own:
            results[entry.name] = {"setup": entry.options, "rates": own}
            if entry.name in (OURS, *PEERS):
                launches = [footprint(entry) for _ in range(args.launches)]
                results[entry.name] |= {
                    "seconds": [s for s, _ in launches],
                    "megabytes": [m for _, m in launches],
                }
    return results


def print_table(workload, results):
    print(
        f"\n| {workload} | set-up | frames a second | times TorchRL | first batch, s | PSS, MB |\n" + "|---" * 6 + "|"
    )
    for name, own in results.items():
        setup = ", ".join(f"{key}={value}" for key, value in own["setup"].items() if key not in ("policy", "native"))
        start = [spread(own["seconds"], 1), spread(own["megabytes"])] if own.get("seconds") else ["", ""]
        times = f"{ratio(own['rates'], results['TorchRL']['rates']):.2f}"
        print("|", " | ".join([name, setup, spread(own["rates"]), times, *start]), "|")
    for bound in {LIMIT, "the envs alone"} & results.keys():
        print(
            f"\nrollspec reaches {ratio(results[OURS]['rates'], results[bound]['rates']):.0%} of {bound}.",
            flush=True,
        )


def draw(everything, path):
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(11, 2.9), layout="constrained")
    names = [OURS, SAME, *PEERS]
    for axes, (workload, results) in zip(
        figure.subplots(1, len(everything), sharey=True, squeeze=False)[0], everything.items(), strict=True
    ):
        for row, name in enumerate(names):
            if rates := results.get(name, {}).get("rates"):
                middle = statistics.median(rates)
                whisker = [[middle - min(rates)], [max(rates) - middle]]
                axes.barh(
                    row,
                    middle,
                    xerr=whisker,
                    color="#1f6fb2" if "rollspec" in name else "#b8bcc2",
                    ecolor="#555",
                )
        if LIMIT in results:
            axes.axvline(statistics.median(results[LIMIT]["rates"]), color="#c0392b", linestyle="--", linewidth=1)
        axes.set(
            title=workload,
            xlabel="frames a second",
            yticks=range(len(names)),
            yticklabels=names,
            ylim=(len(names) - 0.4, -0.6),
        )
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("Median and range. Dashed: the limit for Python envs. EnvPool runs its own C++ envs.", fontsize=10)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--trials", type=int, default=2, help="rounds that choose each peer's set-up")
    parser.add_argument("--seconds", type=float, default=0.5, help="the least length of a turn")
    parser.add_argument("--launches", type=int, default=2, help="for start-up and memory")
    parser.add_argument("--device", default="cpu", help="cuda runs 64 envs beside TorchRL and the envs alone")
    parser.add_argument("--chart", type=Path, default=Path(__file__).parent.parent / "docs" / "speed.png")
    parser.add_argument("--json", type=Path, help="also write every measurement here")
    args = parser.parse_args()
    everything = {}
    for workload in args.workloads:
        everything[workload] = measure(workload, args)
        print_table(workload, everything[workload])
    if args.json:
        args.json.write_text(json.dumps(everything))
    if args.device == "cpu":
        draw(everything, args.chart)
