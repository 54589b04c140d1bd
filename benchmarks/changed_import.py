"""The same TorchRL script with TorchRL's classes and with rollspec's: python benchmarks/changed_import.py"""

import argparse
import statistics
import subprocess
import sys
import time

from arena import ratio, spread

FRAMES = 2048
# By arrangement: our set-up, and TorchRL's. Each is the library, the collector, and the class of batched env.
ARRANGEMENTS = {
    "`Collector` over 8 in a batched env": [
        "rollspec Collector ParallelEnv",
        "torchrl Collector ParallelEnv",
        "torchrl Collector SerialEnv",
    ],
    "`Collector` over one env": ["rollspec Collector -", "torchrl Collector -"],
    "`MultiSyncCollector`, 2 workers": ["rollspec MultiSyncCollector -", "torchrl MultiSyncCollector -"],
    "`MultiAsyncCollector`, 2 workers": ["rollspec MultiAsyncCollector -", "torchrl MultiAsyncCollector -"],
}


def half_cheetah():
    from torchrl.envs import GymEnv

    return GymEnv("HalfCheetah-v5")


def transformed(batched=None):
    from torchrl.envs import Compose, DoubleToFloat, InitTracker, RewardSum, StepCounter, TransformedEnv

    env = half_cheetah() if batched is None else batched(8, half_cheetah)
    return TransformedEnv(env, Compose(InitTracker(), StepCounter(), DoubleToFloat(), RewardSum()))


def contestant(library, collector, batched):
    """Collects a batch for each line of input."""
    import torch
    import torchrl.collectors
    import torchrl.envs
    from tensordict.nn import TensorDictModule

    if library == "rollspec":
        from rollspec import compat
    collectors, envs = (compat, compat) if library == "rollspec" else (torchrl.collectors, torchrl.envs)
    torch.set_num_threads(1)
    policy = TensorDictModule(torchrl.modules.MLP(17, 6, num_cells=[64, 64]), ["observation"], ["action"])
    env = transformed(getattr(envs, batched, None)) if collector == "Collector" else [transformed] * 2
    collector = getattr(collectors, collector)(env, policy, frames_per_batch=FRAMES if batched != "-" else FRAMES // 4)
    batches = iter(collector)
    next(batches)
    print("=0", flush=True)
    for _ in sys.stdin:
        for _ in range(2 * ("Async" in type(collector).__name__)):
            next(batches)  # which were collected ahead
        start = time.perf_counter()
        print(f"={sum(next(batches).numel() for _ in range(2)) / (time.perf_counter() - start)}", flush=True)
    collector.shutdown()


def answer(process):
    return float(next(line for line in process.stdout if line.startswith("="))[1:])


def race(setups, rounds):
    processes, first, speeds = [], [], [[] for _ in setups]
    for setup in setups:
        start, pipe = time.perf_counter(), subprocess.PIPE
        processes.append(
            subprocess.Popen([sys.executable, __file__, "--as", setup], stdin=pipe, stdout=pipe, text=True)
        )
        answer(processes[-1])
        first.append(time.perf_counter() - start)
    for _ in range(rounds):
        for process, own in zip(processes, speeds, strict=True):
            time.sleep(1.5 * ("Async" in setups[0]))  # until the other's workers have stopped
            print(file=process.stdin, flush=True)
            own.append(answer(process))
    for process in processes:
        process.communicate()
    return speeds, first


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default="", help="rows whose names hold this")
    parser.add_argument("--as", dest="setup", help=argparse.SUPPRESS)
    if (args := parser.parse_args()).setup:
        sys.exit(contestant(*args.setup.split()))
    print("| HalfCheetah | rollspec, frames a second | TorchRL at its best | times | first batch, s | TorchRL's |")
    print("|---|---|---|---|---|---|")
    for name, setups in ((name, setups) for name, setups in ARRANGEMENTS.items() if args.only in name):
        (ours, *others), first = race(setups, args.rounds)
        best = max(others, key=statistics.median)
        print(
            f"| {name} | {spread(ours)} | {spread(best)} | {ratio(ours, best):.2f} | {first[0]:.1f} | {first[1]:.1f} |",
            flush=True,
        )
