"""Each collector beside TorchRL's, on the same env, seed and deterministic policy."""

import inspect
from functools import partial

import pytest
import torch
import torchrl.collectors
import toy_envs
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import acts, assert_same, wait_until
from tensordict.nn import TensorDictModuleBase
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import (
    Compose,
    DoubleToFloat,
    EnvCreator,
    GymEnv,
    GymWrapper,
    InitTracker,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
)
from torchrl.modules import LSTMModule
from torchrl.weight_update import MultiProcessWeightSyncScheme

from rollspec import compat
from rollspec.collectors import EnvError
from rollspec.compat.numpy_step import select_step_fn
from rollspec.policies import actor_critic

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
IDS = ("collector", "traj_ids")


def pendulum(length=7):
    return TransformedEnv(GymEnv("Pendulum-v1", max_episode_steps=length), RewardSum())


def batched():
    return TransformedEnv(SerialEnv(2, [partial(pendulum, 3), partial(pendulum, 5)]), InitTracker())


def usual(parallel):
    """What `compat` steps in NumPy."""
    make = partial(GymEnv, "Hopper-v5", max_episode_steps=13)
    counters = Compose(InitTracker(), StepCounter(11), DoubleToFloat(), RewardSum())
    return TransformedEnv(make() if parallel is None else parallel(2, make), counters)


def linear():
    torch.manual_seed(0)
    return acts(torch.nn.Linear(3, 1))


def batches(kind, env, policy, count=3, **options):
    collector = kind(env, policy, **options)
    try:
        found = [collector.set_seed(5)]
        collector.reset()
        torch.manual_seed(1)
        for _, batch in zip(range(count), collector, strict=False):
            found.append(batch if batch is None else batch.clone())
            if isinstance(policy, torch.nn.Module):
                collector.update_policy_weights_()
        return found
    finally:
        collector.shutdown()


def assert_alike(ours, theirs, without=()):
    assert ours[0] == theirs[0] and len(ours) == len(theirs)
    for one, other in zip(ours[1:], theirs[1:], strict=True):
        assert (one.shape, one.names, one.device) == (other.shape, other.names, other.device)
        assert_same(one.exclude(*without), other.exclude(*without))


@pytest.mark.parametrize("name", ["Collector", "MultiSyncCollector", "MultiAsyncCollector", "AsyncCollector"])
def test_each_has_the_signature_of_its_namesake_and_is_none(name):
    ours = getattr(compat, name)
    theirs = getattr(torchrl.collectors, name)
    assert inspect.signature(ours.__init__) == inspect.signature(theirs.__init__) and not issubclass(ours, theirs)


OPTIONS = {
    "max_frames_per_traj": st.just(4),
    "reset_at_each_iter": st.just(True),
    "set_truncated": st.just(True),
    "split_trajs": st.just(True),
    "init_random_frames": st.just(10),
    "total_frames": st.just(15),
    "storing_device": st.just("cpu"),
    "device": st.just("cpu"),
    "track_policy_version": st.just(True),
    "postproc": st.just(lambda batch: batch.set("double", 2 * batch["action"])),
}


@settings(max_examples=25, phases=[Phase.generate])
@given(
    st.sampled_from([pendulum, batched]),
    st.sampled_from([linear, type(None)]),
    st.fixed_dictionaries({}, optional=OPTIONS),
)
def test_collector_gives_torchrls_batches(env, policy, options):
    kinds = compat.Collector, torchrl.collectors.Collector
    assert_alike(*(batches(kind, env, policy(), frames_per_batch=9, **options) for kind in kinds))


@pytest.mark.parametrize("kinds", [(None, None), (compat.ParallelEnv, SerialEnv)])
def test_the_usual_transforms_take_a_shortcut_to_the_same_batches(kinds):
    policy = acts(lambda x: x[..., :3].mul(8).round() / 8)
    envs = list(map(usual, kinds))
    assert select_step_fn(envs[0]) != envs[0].step_and_maybe_reset
    collectors = compat.Collector, torchrl.collectors.Collector
    assert_alike(*(batches(kind, env, policy, frames_per_batch=30) for kind, env in zip(collectors, envs, strict=True)))


class Bare(torch.nn.Module):
    def forward(self, observation, episode_reward, is_init):
        return observation[..., :1], observation.sum(-1)


class Optioned(torch.nn.Module):
    def forward(self, observation, episode_reward, is_init, scale=0.5):
        return scale * observation[..., :1]


class Keyless(TensorDictModuleBase):
    def forward(self, data):
        return data.set("action", data["observation"][..., :1])


def function_of_tensors():
    return lambda observation, episode_reward, is_init: observation[..., :1]


def recurrent():
    from tensordict.nn import TensorDictSequential

    torch.manual_seed(0)
    lstm = LSTMModule(3, 4, in_key="observation", out_key="features")
    return TensorDictSequential(lstm, acts(torch.nn.Linear(4, 1), ["features"]))


@pytest.mark.parametrize(
    ("policy", "options"),
    [
        (Bare, {}),
        (Optioned, {}),
        (Keyless, {}),
        (function_of_tensors, {}),
        (linear, {"postproc": lambda batch: batch.set("_scratch", batch["action"]), "use_buffers": True}),
        (type(None), {"policy_factory": linear}),
        (recurrent, {"auto_register_policy_transforms": True}),
        (linear, {"trajs_per_batch": 3}),
        (linear, {"trajs_per_batch": 2, "traj_format": "cat"}),
        (linear, {"compile_policy": {"backend": "eager", "warmup": 1}, "cudagraph_policy": False}),
    ],
)
def test_other_policies_and_whole_trajectories(policy, options):
    kinds = compat.Collector, torchrl.collectors.Collector
    assert_alike(*(batches(kind, batched, policy(), frames_per_batch=8, **options) for kind in kinds))


@pytest.mark.parametrize("options", [{}, {"extend_buffer": False}, {"trajs_per_batch": 1}])
def test_a_replay_buffer_gets_what_it_does_from_torchrl(options):
    buffers = [ReplayBuffer(storage=LazyTensorStorage(100)) for _ in range(2)]
    for kind, buffer in zip([compat.Collector, torchrl.collectors.Collector], buffers, strict=True):
        assert batches(kind, pendulum, linear(), frames_per_batch=8, replay_buffer=buffer, **options)[1:] == [None] * 3
    assert_same(buffers[0][:], buffers[1][:])


@pytest.mark.parametrize(
    ("name", "env", "options"),
    [
        (
            "MultiSyncCollector",
            [batched] * 2,
            {"max_frames_per_traj": 4, "track_policy_version": True, "cat_results": -1},
        ),
        ("AsyncCollector", pendulum, {"reset_at_each_iter": True}),
    ],
)
def test_collectors_with_workers_give_torchrls_batches(name, env, options, monkeypatch):
    monkeypatch.setattr(
        "torchrl.collectors._multi_base._get_mp_ctx", lambda *_: torch.multiprocessing.get_context("fork")
    )
    kinds = getattr(compat, name), getattr(torchrl.collectors, name)
    ours, theirs = (batches(kind, env, linear(), frames_per_batch=20, **options) for kind in kinds)
    assert_alike(ours, theirs, without=[IDS])  # which TorchRL's workers race for
    assert all(
        len(one[IDS].unique()) == len(other[IDS].unique()) for one, other in zip(ours[1:], theirs[1:], strict=True)
    )


@pytest.mark.parametrize("form", [pendulum, EnvCreator(pendulum), pendulum()])
def test_collector_dispatches_and_takes_every_form_of_env(form):
    for sync, shape in [(True, (2, 5)), (False, (10,))]:
        found = batches(compat.Collector, form, None, frames_per_batch=10, num_collectors=2, sync=sync)
        assert [batch.shape for batch in found[1:]] == [shape] * 3


@pytest.mark.parametrize("workers", [{}, {"num_collectors": 2, "sync": True}])
def test_weights_state_hooks_lazy_layers_and_a_factory_of_specs(workers):
    network = torch.nn.LazyLinear(1)
    policy = acts(network)

    def hook(batch):
        batch.set("seen", torch.ones_like(batch["action"]))

    collector = compat.Collector(pendulum, policy, frames_per_batch=8, post_collect_hook=hook, **workers)
    batch = collector.next()
    state = collector.state_dict()
    torch.testing.assert_close(batch["action"], network(batch["observation"]))
    collector.update_policy_weights_({name: 0 * tensor for name, tensor in policy.state_dict().items()})
    assert batch["seen"].all() and not collector.next()["action"].any()
    collector.load_state_dict(state)
    assert collector.next()["action"].all() and collector.stats()["frames"] == 16
    assert collector.getattr_env("action_spec").shape == (1,) and collector.getattr_policy("out_keys") == ["action"]
    collector.shutdown()
    assert (
        "action_log_prob"
        in batches(compat.Collector, pendulum, None, policy_factory=actor_critic, frames_per_batch=8, **workers)[1]
    )


@pytest.mark.parametrize("workers", [{}, {"num_collectors": 2}, {"num_collectors": 2, "sync": True}])
def test_start_fills_the_buffer_with_current_weights_until_it_is_paused(workers):
    buffer = ReplayBuffer(storage=LazyTensorStorage(10_000))
    policy = linear()
    collector = compat.Collector(pendulum, policy, frames_per_batch=10, replay_buffer=buffer, **workers)
    collector.start()
    wait_until(lambda: len(buffer) > 20)
    with collector.pause():
        count = len(buffer)
        assert collector.state_dict()["frames"] == count == len(buffer)
    for parameter in policy.parameters():
        parameter.data.zero_()
    wait_until(lambda: not buffer[len(buffer) - 1]["action"].any())
    collector.async_shutdown()
    assert not collector.is_running()


@pytest.mark.parametrize(
    "options",
    [
        {"compact_obs": True},
        {"backend": "ray"},
        {"num_collectors": 2, "preemptive_threshold": 0.5},
        {"weight_sync_schemes": {"policy": MultiProcessWeightSyncScheme()}},
    ],
)
def test_what_would_be_ignored_is_refused_by_name(options):
    with pytest.raises(NotImplementedError, match=list(options)[-1]):
        compat.Collector(pendulum, frames_per_batch=8, **options)


def faulty(fault):
    return GymWrapper(toy_envs.Faulty(fault))


@pytest.mark.parametrize(
    ("fault", "workers", "message"),
    [("raise", None, "boom"), ("nan", None, "holds nan"), ("raise", 2, "boom"), ("kill", 2, "SIGKILL")],
)
def test_an_envs_fault_is_an_env_error(fault, workers, message):
    with pytest.raises(EnvError, match=message):
        batches(compat.Collector, partial(faulty, fault), None, frames_per_batch=8, num_collectors=workers)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_fault_in_the_background_reaches_the_caller():
    buffer = ReplayBuffer(storage=LazyTensorStorage(100))
    collector = compat.AsyncCollector(partial(faulty, "kill"), frames_per_batch=8, replay_buffer=buffer)
    collector.start()
    wait_until(lambda: not collector.is_running())
    with pytest.raises(EnvError, match="SIGKILL"):
        collector.update_policy_weights_()
