"""PPO with the Nature CNN on Pong, on 1 rank and on 2, each with one core: python benchmarks/ranks.py [ROUNDS]

It then works out the most that 8 and 64 ranks could give. The ranks are forks with torchrun's variables, on loopback.
"""

import contextlib
import io
import multiprocessing
import os
import socket
import statistics
import sys
import tempfile
import time

import torch._dynamo  # noqa: F401 (or each rank's first optimiser would import it)
import torch.distributed as dist
from arena import ratio, spread
from workloads import make_pong

import rollspec
from rollspec.training import PPO

FRAMES_PER_BATCH = 512
STEPS_PER_BATCH = 8  # The preset has 4 epochs, and minibatches of 256.
WARM_UP_BATCHES, TIMED_BATCHES = 1, 2
OVERRIDES = {
    "collector": {"num_envs": 8, "frames_per_batch": FRAMES_PER_BATCH, "num_workers": 0},
    "checkpoint.every": 10**9,
    "eval": {"episodes": 0, "final_episodes": 0},
    "replays.count": 0,
    "threads": 1,
    "progress": False,
}


class Stopwatch:
    def __init__(self):
        self.times = []

    def after_update(self, progress, metrics):
        self.times.append(time.perf_counter())
        self.gradient_bytes = sum(parameter.nbytes for parameter in progress.algorithm.loss.parameters())


def run_rank(rank, world_size, port, folder, results):
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCHELASTIC_USE_AGENT_STORE="True")
    watch = Stopwatch()
    options = {"total_frames": FRAMES_PER_BATCH * (WARM_UP_BATCHES + TIMED_BATCHES), "overrides": OVERRIDES}
    with contextlib.redirect_stderr(io.StringIO()):
        rollspec.train(make_pong, PPO, folder, experiment="ppo_pong", callbacks=[watch], **options)
    if rank == 0:
        seconds = watch.times[-1] - watch.times[WARM_UP_BATCHES - 1]
        results.put((seconds / (TIMED_BATCHES * STEPS_PER_BATCH), watch.gradient_bytes))


def measure(world_size, port):
    """Return the seconds for each step of the optimiser, with its share of the collection, and a gradient's bytes."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        arguments = (world_size, port, folder, results)
        processes = [context.Process(target=run_rank, args=(rank, *arguments)) for rank in range(world_size)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    if any(process.exitcode for process in processes):
        sys.exit("a rank has failed")
    return results.get()


def main(rounds):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    seconds = {1: [], 2: []}
    for _ in range(rounds):
        for world_size, times in seconds.items():
            step_seconds, gradient_bytes = measure(world_size, store.port)
            times.append(step_seconds)
    for world_size, times in seconds.items():
        rates = [FRAMES_PER_BATCH / STEPS_PER_BATCH / each for each in times]
        print(f"{world_size} ranks: {spread(rates)} frames a second")
    print(f"2 ranks are {ratio(seconds[1], seconds[2]):.2f} times as fast as 1")

    one, two = (statistics.median(times) for times in seconds.values())
    print(f"A step takes {one * 1e3:.0f} ms on 1 rank and {two * 1e3:.0f} on 2, and has {gradient_bytes:,} bytes")
    undivided = max(0.0, 2 * two - one)  # If `one` is undivided + divided, `two` is undivided + divided / 2.
    for world_size in (8, 64):
        sent_bytes = 2 * (world_size - 1) / world_size * gradient_bytes  # By each rank, in a ring.
        for gigabits in (1, 10, 100):
            network = sent_bytes * 8 / (gigabits * 1e9)
            step = undivided + (one - undivided) / world_size + network
            print(
                f"Worked out, not measured: {world_size} ranks at {gigabits} Gbit/s each send "
                f"{sent_bytes / 1e6:.1f} MB in {network * 1e3:.1f} ms, and are at most {one / step:.1f} times as fast"
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 3)
