"""What torchrun starts on each host: `rank.py exchange`, or `rank.py train RANK_TIMEOUT FOLDER ...`."""

import statistics
import sys
import time

import torch
from checked_training import train
from hosts import Host

from rollspec.training.ranks.ranks import joined_ranks

GRADIENT_SIZE = 1_687_719  # PPO's on Pong, with the Nature CNN.


def time_exchanges():
    gradient = torch.ones(GRADIENT_SIZE)
    with joined_ranks() as ranks:
        for megabits, rounds in [(1000, 20), (100, 5)]:
            Host.this().limit(megabits)
            ranks.sum(gradient)
            times = []
            for _ in range(rounds):
                began = time.perf_counter()
                total = ranks.sum(gradient)
                times.append(1e3 * (time.perf_counter() - began))
                assert (total == 2).all()
            if ranks.rank == 0:
                least = 1e3 * 8 * gradient.nbytes / (megabits * 1e6)
                print(
                    f"{megabits:,} Mbit/s: {gradient.nbytes:,} bytes are averaged in {statistics.median(times):.0f} ms "
                    f"({min(times):.0f} to {max(times):.0f}); the bytes alone take {least:.0f}"
                )


if __name__ == "__main__":
    if sys.argv[1] == "exchange":
        time_exchanges()
    else:
        for folder in sys.argv[3:]:
            train(folder, {"rank_timeout": float(sys.argv[2])})
