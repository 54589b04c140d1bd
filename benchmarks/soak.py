"""Collect 20M frames while killing a worker 100 times, checking every transition, and that every batch is that
of an undisturbed run; then open and close 200 collectors. Exits with an error if anything is wrong or leaks:
python benchmarks/soak.py
"""

import argparse
import gc
import os
import random
import signal
import threading
import time
import warnings
import zlib

import gymnasium as gym
import numpy as np
import psutil

from rollspec.collectors import MultiSyncCollector
from rollspec.policies import actor_critic

ENVS, STEPS = 128, 128
LEAK_MB = 20


class Counter(gym.Env):
    """Observes a random episode number, its step and its length; pays the action."""

    observation_space, action_space = gym.spaces.Box(0, 2**24, (3,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.array([self.np_random.integers(2**24), 0, self.np_random.integers(1, 300)], np.float32)
        self.left = int(self.state[2])
        return self.state, {}

    def step(self, action):
        self.left -= 1
        self.state[1] += 1
        return self.state, float(action), self.left == 0, False, {}

    def pid(self):
        return os.getpid()


def verify(batch, last, num_envs=ENVS):
    """`last` holds the rows before this batch. Return the number of interrupted episodes, and the new `last`."""
    keys = [
        "observation",
        ("next", "observation"),
        ("collector", "traj_ids"),
        ("next", "terminated"),
        ("next", "truncated"),
    ]
    rows = [batch[key].numpy() for key in keys]
    begins = batch["is_init"].numpy()[..., 0]
    assert (rows[1] - rows[0] == [0, 1, 0]).all(), "a transition joins two episodes"
    assert (batch["next", "reward"][..., 0] == batch["action"]).all(), "a reward belongs to another action"
    assert (rows[3][..., 0] == (rows[1][..., 1] == rows[1][..., 2])).all(), "an end flag is wrong"
    assert (begins == (rows[0][..., 1] == 0)).all(), "is_init is wrong"
    assert (begins[:, 1:] == (rows[3] | rows[4])[:, :-1, 0]).all(), "an episode stops without a flag"
    if last is not None:
        rows = [np.concatenate(pair, 1) for pair in zip(last, rows, strict=True)]
    seen, following, ids, terminated, _ = rows
    begins = seen[:, 1:, 1] == 0
    assert (seen[:, 1:] == following[:, :-1])[~begins].all(), "a step is missing"
    assert (np.diff(ids) == begins * num_envs).all(), "a trajectory id is wrong"
    return int((begins & ~terminated[:, :-1, 0]).sum()), [column[:, -1:] for column in rows]


def resources():
    gc.collect()
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    megabytes = round(sum(process.memory_full_info().pss for process in family) / 1e6)
    return {
        "processes": len(family),
        "descriptors": sum(process.num_fds() for process in family),
        "MB": megabytes,
    }


def assert_flat(early, late):
    assert late["MB"] - early["MB"] < LEAK_MB and early | {"MB": 0} == late | {"MB": 0}, f"a leak: {early}, then {late}"


def digest(batch):
    return [
        zlib.crc32(value.numpy().tobytes())
        for _, value in sorted(batch.items(True, True), key=lambda item: str(item[0]))
    ]


def soak(inference, frames, kills):
    options = {"num_envs": ENVS, "num_workers": 2, "frames_per_batch": ENVS * STEPS, "inference": inference}
    options |= {"policy_factory": actor_critic, "total_frames": frames, "seed": 0}
    with MultiSyncCollector(Counter, **options) as collector:
        undisturbed = list(map(digest, collector))
    last, interrupted, samples, chance, took = None, 0, [], random.Random(0), 0.0
    with MultiSyncCollector(Counter, max_restarts=kills, **options) as collector:
        total, batches = len(collector), iter(collector)
        victims = set(np.linspace(2, total - 3, kills).astype(int))
        for number in range(total):
            if number in victims:  # at a random moment of the batch, or just after it
                pid = collector.call_env("pid", indices=[chance.randrange(ENVS)])[0]
                (killer := threading.Timer(chance.random() * took * 1.2, os.kill, (pid, signal.SIGKILL))).start()
            start = time.perf_counter()
            count, last = verify(batch := next(batches), last)
            assert digest(batch) == undisturbed[number], "a batch differs from the undisturbed run's"
            interrupted += count
            if number in victims:
                killer.join()
            else:
                took = time.perf_counter() - start
            if number + 1 >= (len(samples) + 1) * total / 4 and number not in victims:
                samples.append(resources())
                print(
                    f"{inference}: {collector.stats()['frames']:,} frames, {collector.stats()['restarts']} restarts, "
                    f"{interrupted:,} episodes interrupted, {samples[-1]}",
                    flush=True,
                )
        assert collector.stats()["restarts"] == len(victims)
    assert_flat(samples[0], samples[-1])


def open_and_close(count):
    """Most have torch-free workers, which start ten times as quickly."""
    samples = []
    for number in range(1, count + 1):
        inference = "workers" if number % 20 == 1 else "central"
        with MultiSyncCollector(
            Counter, policy_factory=actor_critic, num_workers=2, frames_per_batch=8, inference=inference
        ) as collector:
            next(iter(collector))
        if number in (count // 10, count):
            samples.append(resources())
            print(f"after {number} collectors: {samples[-1]}", flush=True)
    assert_flat(*samples)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=20_000_000)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--collectors", type=int, default=200)
    parser.add_argument("--inference", nargs="+", default=["workers", "central"])
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "replacing a worker")
    for inference in args.inference:
        soak(inference, args.frames, args.kills)
    open_and_close(args.collectors)
