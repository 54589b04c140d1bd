"""On a real Ray cluster on loopback: two nodes, and a third that the first test kills."""

import contextlib
import ipaddress
import os
import shutil
import threading
import time
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
import toy_envs
from support import SAMPLES, acts, assert_counts, assert_same, collect, counting_policy, python, rows, script, take

from rollspec.collectors import EnvError, RayCollector
from rollspec.collectors.processes.backend import Lost, Request
from rollspec.collectors.ray.cluster import keeping_to_this_machine
from rollspec.collectors.ray.ray_backend import ActorResources, RayBackend
from rollspec.common.opponents import copy_of
from rollspec.policies import actor_critic
from rollspec.specs import EnvRecipe, SpecRegistry
from rollspec.training import PPO, SelfPlay, train

ray = pytest.importorskip("ray")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]


def on_ray(env, policy=None, *, steps=12, num_envs=3, **options):
    options = {
        "num_workers": 0,
        "seed": 0,
        "num_envs": num_envs,
        "frames_per_batch": steps * num_envs,
    } | options
    return RayCollector(env, policy, **options)


def test_an_embedded_cluster_trains_resumes_and_leaves_nothing():
    source = """
    import psutil
    from rollspec.cli import main
    short = ["algo.epochs=1", "eval.episodes=0", "eval.final_episodes=0", "replays.count=0", "collector.num_workers=0"]
    main(["train", "collector=ray", "collector.num_actors=1", "total_frames=256", "hydra.run.dir=run", *short])
    main(["train", "resume=run", "total_frames=512"])
    print(psutil.wait_procs(psutil.Process().children(recursive=True), 10)[1])
    """
    result = python(script(source))
    assert result.stdout.endswith("[]\n") and "could not be restored" not in result.stderr
    assert [row["frames"] for row in rows("run/metrics.csv")] == ["256", "512"]


def test_rays_head_is_kept_from_asking_where_it_runs(tmp_path, monkeypatch):
    from ray._common.usage import usage_lib

    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: "asked")
    assert "asked" in usage_lib.get_cluster_config_to_report(tmp_path / "absent.yaml").cloud_provider
    with keeping_to_this_machine(tmp_path):
        assert usage_lib.get_cluster_config_to_report(Path.home() / "ray_bootstrap_config.yaml").cloud_provider is None


@contextlib.contextmanager
def apart(folder):
    """A node that starts here has a working folder and a spec cache of its own."""
    with contextlib.chdir(folder), mock.patch.dict(os.environ, ROLLSPEC_CACHE_DIR=str(folder / "cache")):
        yield


@pytest.fixture(scope="class")
def cluster(tmp_path_factory):
    from ray.cluster_utils import Cluster

    quick = {
        "health_check_initial_delay_ms": 0,
        "health_check_period_ms": 500,
        "health_check_failure_threshold": 4,
    }
    with keeping_to_this_machine(tmp_path_factory.mktemp("home")):
        with apart(tmp_path_factory.mktemp("head")):
            nodes = Cluster(True, head_node_args={"num_cpus": 2, "include_dashboard": False, "_system_config": quick})
        try:
            with apart(tmp_path_factory.mktemp("second")):
                nodes.add_node(num_cpus=2)
            with apart(tmp_path_factory.mktemp("doomed")):
                nodes.add_node(num_cpus=2)
            yield nodes
        finally:
            nodes.shutdown()


class TestOnTwoNodes:
    def test_a_node_that_dies_under_a_starting_actor_costs_no_restart(self, cluster):
        class Doomed(toy_envs.Counter):
            def __init__(self):
                super().__init__()
                self.place = os.getcwd(), os.environ["ROLLSPEC_CACHE_DIR"]
                if Path.cwd().name.startswith("doomed"):
                    next(parent for parent in psutil.Process().parents() if parent.name() == "raylet").kill()
                    time.sleep(60)

        with on_ray(Doomed, num_actors=3, address=cluster.address) as collector:
            assert_counts(take(collector))
            assert collector.stats()["restarts"] == 0 and sum(node["Alive"] for node in ray.nodes()) == 2
            places = {*collector.get_env_attr("place"), (os.getcwd(), os.environ["ROLLSPEC_CACHE_DIR"])}
            assert [len(set(each)) for each in zip(*places, strict=True)] == [3, 3]

    def test_a_deterministic_policy_gives_the_local_batch(self, cluster):
        policy = acts(network := torch.nn.Sequential(torch.nn.Linear(3, 1), torch.nn.Hardtanh()))
        network[0].weight.data = torch.tensor([[1.0, 0, 0]])  # exact, for any number of rows
        with on_ray("Pendulum-v1", policy, num_workers=1, address=cluster.address) as collector:
            assert SpecRegistry().lookup("Pendulum-v1") == collector.specs
            assert_same(take(collector, 2), collect("Pendulum-v1", policy, batches=2, num_workers=0))
            network[0].weight.data.zero_(), network[0].bias.data.zero_()
            assert not take(collector)["action"].any()
            assert ray.available_resources()["CPU"] == 2
            for process in psutil.Process().children(recursive=True):
                assert all(
                    ipaddress.ip_address(c.laddr.ip.removeprefix("::ffff:")).is_loopback
                    for c in process.net_connections()
                )

    def test_attributes_calls_errors_and_an_exact_resume(self, cluster):
        factory = partial(actor_critic, recurrent="gru")
        with on_ray(toy_envs.Walk, policy_factory=factory, address=cluster.address) as collector:
            collector.set_env_attr("drift", 2.0, indices=[2])
            with pytest.raises(AttributeError, match="drift"):
                collector.set_env_attr("drif", 1)
            with pytest.raises(EnvError, match=r"env 2 .*push\(\)"):
                collector.call_env("push", "far", indices=[2])
            take(collector)
            state, expected = collector.state_dict(), take(collector, 2)
            collector.set_seed(5)
            collector.load_state_dict(state)
            assert collector.call_env("drift") == [0, 0, 2]
            assert_same(take(collector, 2), expected)

    def test_ray_address_is_used_and_an_opponent_reaches_a_node_without_our_disk(self, cluster, monkeypatch):
        class Opposed(toy_envs.Counter):
            opponents, board = (), None

            def opponent(self):
                self.board += 1  # which must be writable
                return copy_of(self.opponents[0]).read_bytes()

        shutil.copytree(SAMPLES / "run-v1", "run")
        weights = (path := next(Path("run/checkpoints").iterdir())).read_bytes()
        monkeypatch.setenv("RAY_ADDRESS", cluster.address)
        with on_ray(Opposed, num_actors=1) as collector:
            collector.set_env_attr("opponents", [str(path)]), collector.set_env_attr("board", np.zeros(2))
            shutil.rmtree("run")
            assert sum(node["Alive"] for node in ray.nodes()) == 2 and collector.call_env("opponent", indices=[0]) == [
                weights
            ]

    def test_overlap_several_agents_and_pictures_give_the_local_batches(self, cluster):
        for env, options in [("toy_agents:Shifts", {"overlap": True}), (partial(toy_envs.Pictures, 8), {})]:
            with on_ray(env, address=cluster.address, **options) as collector:
                assert_same(take(collector, 3), collect(env, batches=3, num_workers=0))

    def test_self_play_works_on_nodes_that_cannot_see_the_run(self, cluster):
        game = EnvRecipe("rollspec.envs.TwoPlayer", kwargs={"game": "pettingzoo.classic.tictactoe_v3:env"})
        quick = {"evaluation": {"episodes": 0, "final_episodes": 0}, "replays": {"count": 0}, "progress": False}
        options = {"policy_factory": actor_critic, "total_frames": 72, "num_actors": 1, "address": cluster.address}
        with on_ray(game, **options) as collector:
            train(collector, partial(PPO, epochs=1), "run", callbacks=[SelfPlay(every=36)], **quick)
            shutil.rmtree("run")
            collector.total_frames += 36
            assert take(collector)["next", "done"].any()

    def test_an_actor_that_is_lost_while_its_reply_is_on_the_way_is_not_waited_for(self, cluster):
        backend = RayBackend(cluster.address, 1, ActorResources(1, 0), 60, None)
        try:
            backend.start(0, lambda context: os)
            backend.submit(0, Request("getpid"))
            [(_, pid)] = backend.results([0])
            # Loopback cannot stop half-way through a reply, so another task's late result stands for that.
            late = backend._pending_replies[0] = ray.remote(lambda: time.sleep(60)).remote()
            threading.Timer(2.5, psutil.Process(pid).kill).start()
            [(_, reply)] = backend.results([0])
            assert isinstance(reply, Lost) and reply.died
            ray.cancel(late, force=True)
        finally:
            backend.close(0)

    def test_a_removed_node_is_a_restart_and_past_the_limit_an_error(self, cluster):
        with on_ray(
            partial(toy_envs.Counter, 50), counting_policy, max_restarts=1, address=cluster.address
        ) as collector:
            collector.set_env_attr("pay", 7.0)
            before = take(collector)
            cluster.remove_node(
                next(node for node in cluster.worker_nodes if node.remaining_processes_alive()), allow_graceful=False
            )
            with pytest.warns(RuntimeWarning, match="Ray actor"):
                batch = torch.cat([before, take(collector, 2)], 1)
            assert_counts(batch)
            assert not batch["is_init"][:, 1:].any()
            assert (batch["next", "reward"] == 7).all() and torch.equal(batch["count"], batch["observation"][..., 0])
            psutil.Process(collector.call_env("pid")[0]).kill()
            with pytest.raises(EnvError, match="max_restarts=1"):
                take(collector)
