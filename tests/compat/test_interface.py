"""Each public name and argument of TorchRL's classes behaves as it does there, or is refused and is in the docs."""

import contextlib
import dataclasses
import inspect
import random
from functools import partial

import numpy as np
import pytest
import torch
import torchrl.collectors
import torchrl.envs as rl
import toy_envs
from support import COMPATIBILITY_PAGE, acts, assert_same, assert_stands_in_for, public_names
from tensordict import TensorDict
from torchrl.data import Composite, LazyTensorStorage, ReplayBuffer, Unbounded
from torchrl.weight_update import SharedMemWeightSyncScheme

from rollspec import compat
from rollspec.collectors import EnvError, WorkerPool
from rollspec.compat import torchrl_arguments
from rollspec.compat.rollout_options import Devices

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
IDS = ("collector", "traj_ids")


@pytest.fixture(autouse=True)
def torchrl_forks_its_workers(monkeypatch):
    fork = torch.multiprocessing.get_context("fork")
    monkeypatch.setattr("torchrl.collectors._multi_base._get_mp_ctx", lambda *_: fork)


def pendulum(**options):
    return rl.TransformedEnv(rl.GymEnv("Pendulum-v1", **options), rl.StepCounter(7))


def linear():
    return acts(torch.nn.Linear(3, 1))


@contextlib.contextmanager
def opened(kind, *args, **options):
    collector = kind(*args, **options)
    try:
        yield collector
    finally:
        collector.shutdown()


@contextlib.contextmanager
def both(name, *args, **options):
    with (
        opened(getattr(compat, name), *args, **options) as ours,
        opened(getattr(torchrl.collectors, name), *args, **options) as theirs,
    ):
        yield ours, theirs


def assert_plain_attributes_are_equal(ours, theirs):
    names = public_names(theirs) - {"num_threads"}  # Which TorchRL lowers in the caller.
    values = {name: inspect.getattr_static(theirs, name) for name in names}
    plain = [name for name in names if isinstance(values[name], int | float | str | tuple | None)]
    compared = [name for name in plain if hasattr(ours, name)]
    assert {name: getattr(ours, name) for name in compared} == {name: values[name] for name in compared}


@pytest.mark.parametrize(
    ("name", "env", "frames"),
    [
        ("Collector", pendulum, 10),
        ("MultiSyncCollector", [pendulum] * 2, 10),
        ("MultiAsyncCollector", [pendulum] * 2, [4, 6]),
        ("AsyncCollector", pendulum, 10),
    ],
)
def test_a_collector_has_or_refuses_each_public_name_of_torchrls(name, env, frames):
    with both(name, env, linear(), frames_per_batch=frames, total_frames=100, device="cpu") as (ours, theirs):
        assert ours.next().shape == theirs.next().shape
        assert_stands_in_for(ours, theirs)
        assert_plain_attributes_are_equal(ours, theirs)
        assert ours.stats().keys() == theirs.stats().keys()


def test_parallel_env_has_or_refuses_each_public_name_of_torchrls():
    options = {"mp_start_method": "fork", "use_buffers": True, "daemon": True}
    ours, theirs = (kind(2, pendulum, **options) for kind in (compat.ParallelEnv, rl.ParallelEnv))
    try:
        for env in (ours, theirs):
            env.reset()
        assert_stands_in_for(ours, theirs)
        assert_plain_attributes_are_equal(ours, theirs)
        assert (
            list(ours.unwrapped.max_speed) == ours.unwrapped.max_speed() == list(theirs.unwrapped.max_speed) == [8, 8]
        )
        assert ours.unwrapped.np_random.random() != ours.unwrapped.np_random.random()
        assert not hasattr(ours.unwrapped, "nothing")
        with pytest.raises(NotImplementedError, match="indexing"):
            ours[0]
    finally:
        ours.close()
        theirs.close()


@pytest.mark.parametrize(
    ("supported", "original"),
    [
        (torchrl_arguments.SingleCollectorArguments, torchrl.collectors.Collector),
        (torchrl_arguments.MultiCollectorArguments, torchrl.collectors.MultiSyncCollector),
        (torchrl_arguments.ParallelEnvArguments, rl.ParallelEnv),
    ],
)
def test_the_docs_list_each_argument_that_is_refused(supported, original):
    names = set(inspect.signature(original.__init__).parameters) - {"self", "kwargs", "num_collectors", "sync"}
    page = COMPATIBILITY_PAGE.read_text()
    for name in names - {field.name for field in dataclasses.fields(supported)}:
        assert f"`{name}`" in page


def test_map_fn_get_distant_attr_and_stats_answer_for_the_workers():
    with both("MultiSyncCollector", [pendulum] * 2, linear(), frames_per_batch=10) as (ours, theirs):
        for collector in (ours, theirs):
            collector.next()
            collector.map_fn("env.transform.__setattr__", [("max_steps", 2), ("max_steps", 3)])
        for path in ("env.transform.max_steps", "worker_idx", "frames_per_batch", "_frames", "policy.out_keys"):
            assert ours.get_distant_attr(path) == theirs.get_distant_attr(path)
        assert ours.stats("both") == theirs.stats("both")
        assert ours.stats("per_worker") == theirs.stats("per_worker")

        for path, error in [("env.nothing", AttributeError), ("rollout", NotImplementedError)]:
            with pytest.raises(error, match=path.split(".")[-1]):
                ours.get_distant_attr(path)
        with pytest.raises(NotImplementedError, match="your policy"):
            ours.map_fn("policy.eval")
        assert ours.next()["next", "step_count"][:, 1:].amax((1, 2)).tolist() == [2, 3]


@pytest.mark.parametrize("mode", [None, "rollout", "trajectory"])
def test_stats_count_what_torchrls_count(mode):
    found = []
    for kind in (compat.Collector, torchrl.collectors.Collector):
        buffer = None if mode is None else ReplayBuffer(storage=LazyTensorStorage(100))
        with opened(kind, pendulum, frames_per_batch=10, replay_buffer=buffer, replay_write_mode=mode) as collector:
            collector.next()
            collector.next()
            found.append(collector.stats())
            collector.load_state_dict(collector.state_dict(), strict=False)
            found.append(collector.stats())
    assert found[:2] == found[2:]


def test_fake_tensordict_rollout_and_policy_weights_are_torchrls():
    policy = acts(lambda observation: (observation[:1], observation.sum()), out_keys=["action", "value"])
    with both("Collector", pendulum, policy, frames_per_batch=4, set_truncated=True) as (ours, theirs):
        assert_same(ours.fake_tensordict(), theirs.fake_tensordict())
        for collector in (ours, theirs):
            collector.set_seed(0)
            collector.reset()
        assert_same(ours.rollout(), theirs.rollout())
        assert ours.stats() == theirs.stats()
    with opened(compat.Collector, pendulum, linear(), frames_per_batch=4) as collector:
        collector.policy_weights.zero_()
        assert not collector.next()["action"].any()


@pytest.mark.parametrize("workers", [{}, {"num_collectors": 2, "sync": True}])
def test_attributes_that_are_set_later_are_obeyed_or_refused(workers):
    with opened(compat.Collector, pendulum, frames_per_batch=4, **workers) as collector:
        collector.next()
        collector.post_collect_hook = lambda batch: batch.set("seen", torch.ones(batch.shape))
        collector.reset_at_each_iter = True
        batch = collector.next()
        assert batch["seen"].all() and not batch["step_count"][..., 0, :].any()
        collector.set_post_collect_hook(None)
        assert "seen" not in collector.next()
        with pytest.raises(NotImplementedError, match="compact_obs"):
            collector.compact_obs = True


def test_weights_are_used_in_each_form_or_refused_by_name():
    policy = linear()
    schemes = {"policy": SharedMemWeightSyncScheme()}
    options = {"frames_per_batch": 4, "weight_sync_schemes": schemes, "use_buffers": True}
    with opened(compat.MultiSyncCollector, [pendulum] * 2, policy, **options) as collector:

        def weights(bias):
            return {"module": {"weight": torch.zeros(1, 3), "bias": torch.tensor([bias])}}

        collector.update_policy_weights_(weights_dict={"policy": TensorDict(weights(0.5))})
        assert (collector.next()["action"] == 0.5).all()
        collector.update_policy_weights_(weights(0.25), worker_ids=[0, 1])
        assert (collector.next()["action"] == 0.25).all()
        for refused, message in [
            ({"worker_ids": 0}, "worker_ids"),
            ({"weights_dict": {"critic": policy}}, "critic"),
            ({"weights": {0: weights(1.0)}}, "by worker"),
        ]:
            with pytest.raises(NotImplementedError, match=message):
                collector.update_policy_weights_(**refused)


def test_device_0_is_a_device(monkeypatch):
    monkeypatch.setattr(torch, "device", str)  # With no accelerator, torch refuses a bare index.
    assert Devices.parse(storing=0, policy=None, env=None, default="cpu") == ("0", "cpu", "cpu")


@pytest.mark.parametrize("kind", [compat.ParallelEnv, rl.SerialEnv])
def test_create_env_kwargs_reach_a_batch_of_envs_and_are_refused_for_any_other_env(kind):
    env = kind(2, pendulum)
    with opened(compat.Collector, env, frames_per_batch=4, create_env_kwargs={"g": 3.0}) as collector:
        assert [env.g for env in collector.env.unwrapped] == [3, 3]
    with pytest.raises(ValueError, match="already built"):
        compat.Collector(pendulum(), frames_per_batch=4, create_env_kwargs={"g": 3.0})


def test_parallel_env_refuses_create_env_kwargs_for_an_env_that_is_built():
    with pytest.raises(EnvError, match="already built"):
        compat.ParallelEnv(1, pendulum(), create_env_kwargs={"g": 3.0})


def noisy(data):
    draws = [torch.rand((), dtype=torch.float64).item(), np.random.random(), random.random()]
    return data.update({"action": torch.zeros(1), "draws": torch.tensor(draws, dtype=torch.float64)})


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("policy", [noisy, None])
def test_unseeded_workers_never_draw_the_same_numbers(policy, sync):
    """The collectors share a fork server, and the first one's workers have copies of one env."""
    options = {"frames_per_batch": 4, "num_collectors": 2, "sync": sync}
    numbers = []
    for env in (pendulum(), pendulum):
        with opened(compat.Collector, env, policy, **options) as collector:
            rows = torch.cat([collector.next().reshape(-1) for _ in range(3)])
        numbers += rows["draws" if policy else "action"].flatten().tolist()
        numbers += rows["observation"][:, 2].tolist()
    assert len(set(numbers)) == len(numbers)


def test_copies_of_one_env_in_a_parallel_env_play_different_episodes():
    original = rl.GymEnv("Pendulum-v1")
    env = compat.ParallelEnv(4, lambda: original)
    assert len(env.reset()["observation"].unique(dim=0)) == 4
    env.close()


class Interrupted:
    """Raises as Ctrl-C would, at its second call."""

    calls = 0

    def __call__(self, data):
        self.calls += 1
        if self.calls == 2:
            raise KeyboardInterrupt
        return data


class InterruptedStep(rl.Transform):
    calls = 0

    def _step(self, data, results):
        self.calls += 1
        if self.calls == 6:
            raise KeyboardInterrupt
        return results


@pytest.mark.parametrize("place", ["step", "postproc", "postproc of workers"])
def test_new_episodes_begin_after_ctrl_c(place):
    env = rl.TransformedEnv(rl.GymWrapper(toy_envs.Counter(50)))
    options = {"postproc": Interrupted()}
    if place == "step":
        env.append_transform(InterruptedStep())
        options = {}
    elif place == "postproc of workers":
        options |= {"num_collectors": 1, "sync": True}
    with opened(compat.Collector, env, frames_per_batch=4, **options) as collector:
        before = collector.next()
        with pytest.raises(KeyboardInterrupt):
            collector.next()
        after = collector.next().reshape(-1)
        assert (after["observation"][:, 0] % 100).tolist() == [0, 1, 2, 3]
        assert (after["next", "observation"] - after["observation"] == 1).all()
        assert after[IDS].min() > before[IDS].max()
        assert (collector.stats()["frames"], collector.stats()["batches"]) == (8, 2)


def test_ctrl_c_in_a_call_to_the_workers_leaves_the_next_batch_whole(monkeypatch):
    def interrupt(pool):
        raise KeyboardInterrupt

    with opened(compat.MultiSyncCollector, [pendulum] * 2, frames_per_batch=4) as collector:
        collector.next()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(WorkerPool, "result", interrupt)
            collector.getattr_env("batch_size")
        assert collector.next()["step_count"][..., 0].tolist() == [[2, 3]] * 2


class Growing(rl.EnvBase):
    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(history=Unbounded((-1, 2)))
        self.action_spec = Unbounded((1,))

    def _reset(self, data):
        return TensorDict(history=torch.zeros(1, 2))

    def _step(self, data):
        history = torch.zeros(len(data["history"]) + 1, 2)
        return TensorDict(history=history, reward=torch.zeros(1), done=torch.zeros(1, dtype=torch.bool))

    def _set_seed(self, seed):
        pass


def test_a_shape_that_changes_is_refused_by_its_key():
    with pytest.raises(NotImplementedError, match="history"):
        compat.Collector(Growing, frames_per_batch=3).next()
    with pytest.raises(EnvError, match="history has a shape that changes"):
        compat.ParallelEnv(1, Growing)


def test_workers_with_different_tasks_give_torchrls_lazy_stack():
    envs = [pendulum, partial(rl.GymEnv, "MountainCarContinuous-v0")]
    with both("MultiSyncCollector", envs, frames_per_batch=4) as collectors:
        ours, theirs = (collector.next() for collector in collectors)
        assert (type(ours), ours.shape, ours.names) == (type(theirs), theirs.shape, theirs.names)
        assert [row["observation"].shape for row in ours] == [(2, 3), (2, 2)]
