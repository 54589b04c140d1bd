"""What n-step returns and priorities add to a DQN update at a million transitions: python benchmarks/replay_buffers.py

The network and the minibatch are the dqn_cartpole preset's. The rounds are interleaved, on one thread.
"""

import statistics
import time

import torch
from arena import ratio

from rollspec.collectors import MultiSyncCollector
from rollspec.policies import q_network
from rollspec.training import DQN, PrioritizedBuffer

SIZE = 1_000_000
UPDATES = 128  # For each batch of 256 frames.
OPTIONS = {"plain": {}, "n_steps=3": {"n_steps": 3}, "prioritized": {"buffer": PrioritizedBuffer}}


def seconds_for_one_update(dqn, batch):
    start = time.perf_counter()
    dqn.update(batch, 0.5)
    return (time.perf_counter() - start) / UPDATES


def main():
    torch.set_num_threads(1)
    with MultiSyncCollector("CartPole-v1", num_envs=8, num_workers=0, frames_per_batch=10_000, seed=0) as collector:
        large_batch, specs = collector.next(), collector.specs
    batch = large_batch[:, :32]
    learners = {name: DQN(q_network(specs), specs, buffer_size=SIZE, **options) for name, options in OPTIONS.items()}
    for dqn in learners.values():
        while len(dqn.replay_buffer) < SIZE:
            dqn.replay_buffer.add(large_batch)
        dqn.update(batch, 0.5)

    times = {name: [] for name in learners}
    for _ in range(21):
        for name, dqn in learners.items():
            times[name].append(seconds_for_one_update(dqn, batch))
    for name, seconds in times.items():
        extra = ratio(seconds, times["plain"]) - 1
        print(f"{name}: {statistics.median(seconds) * 1e6:,.0f} microseconds an update, {extra:+.0%}")


if __name__ == "__main__":
    main()
