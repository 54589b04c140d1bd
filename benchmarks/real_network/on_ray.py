"""A `RayCollector` on host A, whose actors are on host B. Ray's timeouts are its defaults."""

import contextlib
import os
import secrets
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from checked_training import NUM_ENVS, RowCheck, assert_same_run, batches_done, train
from hosts import wait_until
from ray_node import HEAD
from soak import Counter
from tensordict.nn import TensorDictModule

from rollspec.collectors import EnvError, RayCollector
from rollspec.collectors.ray.cluster import connected, import_ray, keeping_to_this_machine

FRAMES_PER_BATCH = 2048
PICTURE = (4, 84, 84)  # As Pong's.
SHORT_CUTS = (5, 30)
NOTICE_LIMIT = 90  # Ray gives up on a node after 5 health checks, 3 s apart, of at most 10 s each.
RECOVERY_LIMIT = 180


class Cluster:
    def __init__(self, link):
        self._link = link
        self._nodes = {}

    def start_node(self, host):
        """In place of any that the host has. Ray never takes back a node that it has given up on."""
        self.stop_node(host)
        self._nodes[host] = host.start(sys.executable, "-m", "ray_node", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._nodes[host].stdout.readline(), f"Ray has not started on {host.name}"

    def stop_node(self, host):
        if host in self._nodes:
            self._nodes.pop(host).communicate()

    def wait_until_host_b_is_given_up(self):
        ray = import_ray()
        return wait_until(lambda: sum(node["Alive"] for node in ray.nodes()) == 1, NOTICE_LIMIT, "Ray to notice")


@contextlib.contextmanager
def ray_cluster(link):
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())
    cluster = Cluster(link)
    with keeping_to_this_machine(Path(tempfile.mkdtemp())):
        for host in link.hosts:
            cluster.start_node(host)
        with connected(HEAD, cpus=0):
            yield cluster
        for host in reversed(link.hosts):
            cluster.stop_node(host)


def in_background(function, *arguments):
    return ThreadPoolExecutor(1).submit(function, *arguments)


class Pictures(Counter):
    """It also shows a picture, whose every pixel follows from the episode's number and the step."""

    observation_space = gym.spaces.Dict(
        {"counter": Counter.observation_space, "pixels": gym.spaces.Box(0, 255, PICTURE, np.uint8)}
    )

    def reset(self, **options):
        _, info = super().reset(**options)
        return self._observe(), info

    def step(self, action):
        _, *rest = super().step(action)
        return self._observe(), *rest

    def _observe(self):
        shade = (int(self.state[0]) + int(self.state[1])) % 256
        return {"counter": self.state, "pixels": np.full(PICTURE, shade, np.uint8)}

    def host(self):
        return socket.gethostname()


class Constant(torch.nn.Module):
    """Its one weight is its action, so a row shows which weights it was collected with."""

    def __init__(self):
        super().__init__()
        self.action = torch.nn.Parameter(torch.zeros(()))

    def forward(self, observation):
        return self.action.long().repeat(len(observation))


class CheckedBatches:
    """Collects with other weights each time, and checks every row and pixel."""

    def __init__(self, **options):
        self._network = Constant()
        policy = TensorDictModule(self._network, [("observation", "counter")], ["action"])
        options |= {"num_envs": NUM_ENVS, "frames_per_batch": FRAMES_PER_BATCH, "num_workers": 0, "seed": 0}
        self.collector = RayCollector(Pictures, policy, address=HEAD, **options)
        assert set(self.collector.call_env("host")) == {"host-b"}
        self._batches = iter(self.collector)
        self._rows = RowCheck()

    def take(self):
        """Return the seconds that collecting took."""
        action = 1 - int(self._network.action.detach())
        self._network.action.data.fill_(action)
        began = time.perf_counter()
        batch = next(self._batches)
        seconds = time.perf_counter() - began

        assert (batch["action"] == action).all(), "a row was collected with old weights"
        for moment in (batch, batch["next"]):
            observation = moment.pop("observation")
            shades = observation["counter"][..., :2].long().sum(-1, keepdim=True).byte()
            assert (observation["pixels"].flatten(2) == shades).all(), "a pixel is wrong"
            moment["observation"] = observation["counter"]
        self._rows.check(batch)
        return seconds


def measure_speed(link):
    with ray_cluster(link):
        batches = CheckedBatches()
        with batches.collector:
            batches.take()
            for megabits, rounds in [(10_000, 5), (1000, 5), (100, 2)]:
                link.limit(megabits)
                bytes_before = link.bytes_received()
                rates = [FRAMES_PER_BATCH / batches.take() for _ in range(rounds)]
                frame_bytes = (link.bytes_received() - bytes_before) / (rounds * FRAMES_PER_BATCH)
                print(
                    f"{megabits:,} Mbit/s: {statistics.median(rates):,.0f} frames a second "
                    f"({min(rates):,.0f} to {max(rates):,.0f}), {frame_bytes:,.0f} bytes a frame"
                )


def cut_collection(link):
    """Each cut comes while a batch is on the link."""
    link.limit(200)
    with ray_cluster(link) as cluster:
        batches = CheckedBatches(max_restarts=4)
        with batches.collector:
            print(f"With no cut, a batch takes {[batches.take() for _ in range(2)][-1]:.1f} s.")

            for seconds in SHORT_CUTS:
                batch = in_background(batches.take)
                link.wait_for_traffic(10_000_000)
                with link.cut():
                    time.sleep(seconds)
                    assert not batch.done()
                print(f"With a cut of {seconds} s, it takes {batch.result(RECOVERY_LIMIT):.1f} s.")
                print(f"There have been {batches.collector.stats()['restarts']} restarts.")

            batch = in_background(batches.take)
            link.wait_for_traffic(10_000_000)
            with link.cut():
                print(f"Ray gives up on the node after {cluster.wait_until_host_b_is_given_up():.0f} s.")
            cluster.start_node(link.host_b)
            print(f"With a new node, that batch takes {batch.result(RECOVERY_LIMIT):.0f} s.")
            batches.take()
            print(f"Every row is right, after {batches.collector.stats()['restarts']} restarts.")


def cut_training(link):
    """No restart is allowed, so a long cut ends the run."""
    link.limit(20)
    overrides = {"collector": "ray", "collector.address": HEAD, "collector.num_actors": 1}
    with ray_cluster(link) as cluster:
        train("ray-unbroken", overrides)

        run = in_background(train, "ray-cut", overrides)
        wait_until(lambda: batches_done("ray-cut") >= 5 or run.done(), RECOVERY_LIMIT, "the run to start")
        with link.cut():
            seconds = wait_until(run.done, NOTICE_LIMIT, "the run to end")
            cluster.wait_until_host_b_is_given_up()
        assert isinstance(run.exception(), EnvError), run.exception()
        print(f"The run ends {seconds:.0f} s after the cut, with: {run.exception()}")

        cluster.start_node(link.host_b)
        train("ray-cut", overrides)
    assert_same_run("ray-cut", "ray-unbroken")
