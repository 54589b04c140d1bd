"""Any TensorDict module as the policy, and its weights in every worker."""

import pickle
import random
import threading
from functools import partial

import numpy as np
import pytest
import torch
from support import acts, assert_same, collect, counting_policy, make, take
from tensordict import TensorDict
from tensordict.nn import (
    CompositeDistribution,
    NormalParamExtractor,
    TensorDictModule,
    TensorDictSequential,
    set_composite_lp_aggregate,
)
from torch import nn
from torchrl import modules
from torchrl.envs import ExplorationType
from toy_envs import Counter

from rollspec.collectors.batches.layout import Layout
from rollspec.collectors.inference.direct import direct_policy_fn
from rollspec.policies import actor_critic
from rollspec.specs import SpecRegistry


def categorical(network):
    logits = TensorDictModule(network, ["observation"], ["logits"])
    return modules.ProbabilisticActor(
        logits, ["logits"], distribution_class=torch.distributions.Categorical, return_log_prob=True
    )


def gaussian(distribution):
    network = TensorDictModule(
        nn.Sequential(nn.Linear(3, 2), NormalParamExtractor()), ["observation"], ["loc", "scale"]
    )
    return modules.ProbabilisticActor(network, ["loc", "scale"], distribution_class=distribution, return_log_prob=True)


@pytest.mark.parametrize("factory", [actor_critic, lambda specs: categorical(nn.LazyLinear(2))])
def test_every_env_acts_with_the_callers_weights_as_they_are_now(mode, factory):
    with make("CartPole-v1", policy_factory=factory, **mode) as collector:
        for _ in range(2):
            batch = take(collector)
            torch.testing.assert_close(batch["logits"], collector.policy(batch.select("observation"))["logits"])
            for parameter in collector.policy.parameters():
                parameter.data = torch.randn_like(parameter)
        for parameter in collector.policy.parameters():
            parameter.data.zero_()
        assert not take(collector)["logits"].any()


def test_buffers_attributes_and_eval_mode_reach_the_workers_too(mode):
    class Reporter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("buffer", torch.zeros(()))
            self.number = 0

        def forward(self, x):
            report = torch.tensor([self.buffer, self.number, self.training])
            return x[:, 0].long() * 0, report.expand(len(x), 3)

    with make(Counter, acts(network := Reporter(), out_keys=["action", "report"]), **mode) as collector:
        assert take(collector)["report"][2, 0].tolist() == [0, 0, 1]
        network.buffer += 4
        network.eval().number = 5
        assert take(collector)["report"][2, 0].tolist() == [4, 5, 0]


def test_a_policy_can_be_attached_late_and_replaced_in_mid_episode(mode):
    with make(partial(Counter, 99), **mode) as collector:
        assert collector.policy is None and take(collector)["action"].float().std() > 0
        for action in (0, 1):
            collector.set_policy(acts(lambda x, action=action: torch.full((len(x),), action)))
            batch = take(collector)
            assert (batch["action"] == action).all() and not batch["is_init"].any()


def test_weights_from_elsewhere_can_be_copied_in():
    with make("CartPole-v1", policy_factory=actor_critic, num_workers=0) as collector:
        for form in (lambda m: m, TensorDict.from_module, nn.Module.state_dict):
            other = actor_critic(collector.specs)
            collector.update_policy_weights_(form(other))
            torch.testing.assert_close(collector.policy.state_dict(), other.state_dict())
        with pytest.raises(ValueError, match="do not fit"):
            collector.update_policy_weights_(actor_critic(collector.specs, hidden_sizes=[8]))


def test_an_undeclared_state_is_carried_and_zeroed(mode):
    batch = collect([partial(Counter, length) for length in (2, 5, 30)], counting_policy, batches=3, **mode)
    assert torch.equal(batch["count"], batch["observation"][..., 0] % 100)
    assert torch.equal(batch["next", "count"], batch["count"] + 1)


@pytest.mark.parametrize("kind", [modules.LSTMModule, modules.GRUModule])
def test_torchrls_recurrent_modules_agree_with_their_own_unrolling(mode, kind):
    core = kind(input_size=4, hidden_size=8, in_key="observation", out_key="features")
    policy = TensorDictSequential(core, acts(lambda x: (x[..., 0] > 0).long(), in_keys=["features"]))
    batch = collect("CartPole-v1", policy, batches=3, **mode)
    assert batch["is_init"][:, 1:].any() and not batch[core.in_keys[1]][batch["is_init"][..., 0]].any()
    with modules.set_recurrent_mode(True):
        torch.testing.assert_close(core(batch.select("observation", "is_init"))["features"], batch["features"])


def test_a_q_value_actor_explores_as_its_epsilon_says(mode):
    spec = SpecRegistry().get("CartPole-v1").action_spec
    explorer = modules.EGreedyModule(spec, eps_init=1.0, eps_end=0.0, annealing_num_steps=1)
    policy = TensorDictSequential(modules.QValueActor(nn.Linear(4, 2), spec=spec), explorer)

    def is_greedy(batch):
        return torch.equal(batch["action"], batch["action_value"].argmax(-1))

    assert is_greedy(collect("CartPole-v1", policy, exploration_type=ExplorationType.DETERMINISTIC, **mode))
    with make("CartPole-v1", policy, **mode) as collector:
        assert not is_greedy(take(collector))
        explorer.step(1)
        assert is_greedy(take(collector))


def test_ornstein_uhlenbeck_noise_keeps_its_state(mode):
    noise = modules.OrnsteinUhlenbeckProcessModule(SpecRegistry().get("Pendulum-v1").action_spec)
    batch = collect("Pendulum-v1", TensorDictSequential(acts(lambda x: x[:, :1] * 0), noise), batches=2, **mode)
    assert batch["_ou_steps"][0].flatten().tolist() == list(range(1, 25))


@pytest.mark.parametrize(
    ("env", "build", "direct"),
    [
        ("CartPole-v1", lambda: categorical(nn.Linear(4, 2)), True),
        ("Pendulum-v1", lambda: gaussian(modules.IndependentNormal), True),
        ("Pendulum-v1", lambda: gaussian(torch.distributions.Normal), True),
        ("Pendulum-v1", lambda: gaussian(modules.TanhNormal), False),
    ],
)
def test_a_probabilistic_actor_gives_the_same_bits_by_either_route(mode, env, build, direct):
    policy = build()
    batch = collect(env, policy, **mode)
    layout = Layout(SpecRegistry().get(env))
    assert (direct_policy_fn(policy, layout) is not None) == direct
    policy.register_forward_hook(lambda *_: None)
    assert direct_policy_fn(policy, layout) is None
    assert_same(batch, collect(env, policy, **mode))


@pytest.mark.slow
def test_a_hook_on_a_built_in_policy_is_not_skipped(mode):
    with make(Counter, policy_factory=actor_critic, **mode) as collector:
        collector.policy.register_forward_hook(lambda _, __, data: data.set("action", data["action"] * 0))
        assert not take(collector)["action"].any()


def test_a_policy_cannot_overwrite_the_envs_data_or_ask_for_a_state_other_than_zero():
    with pytest.raises(ValueError, match="the env's data"):
        collect(
            Counter,
            acts(lambda x: (x[:, 0].long() * 0, -x), out_keys=["action", ("next", "observation")]),
            num_workers=0,
        )
    dropout = modules.ConsistentDropoutModule(0.2, in_keys="observation", input_shape=(1,))
    with pytest.raises(ValueError, match="other values than zero"):
        collect(Counter, TensorDictSequential(dropout, acts(lambda x: x[:, 0].long() * 0)), num_workers=0)


def test_a_policy_that_cannot_travel_names_the_mend():
    policy = acts(lambda x, lock=threading.Lock(): x[:, 0].long() * 0)  # noqa: B008
    with pytest.raises(TypeError, match='inference="central"'):
        collect(Counter, policy, num_workers=2)
    assert not collect(Counter, policy, num_workers=2, inference="central")["action"].any()


def test_state_that_is_changed_in_place_is_carried(mode):
    def policy(data):
        data.setdefault("_count", torch.zeros(data.shape)).add_(1)
        return data.set("action", torch.ones(data.shape, dtype=torch.long))

    assert collect(Counter, policy, steps=4, batches=2, **mode)["_count"].tolist() == [[1, 2, 3, 4, 5, 1, 2, 3]] * 3


def test_a_policys_own_generators_differ_between_workers_and_batches():
    class Noisy:
        def __init__(self):
            self.generators = np.random.default_rng(0), np.random.RandomState(0), random.Random(0), torch.Generator()

        def __call__(self, data):
            *others, own = self.generators
            noise = torch.tensor([*(other.random() for other in others), torch.rand((), generator=own)])
            return data.update(
                {"action": torch.ones(data.shape, dtype=torch.long), "noise": noise.repeat(len(data), 1)}
            )

    def noise():
        with make(Counter, policy := Noisy(), num_envs=2, num_workers=2, steps=2) as collector:
            first = take(collector)
            policy.sigma = 0.5  # so that it is sent again
            return torch.cat([first, take(collector)], 1)["noise"]

    assert (drawn := noise()).unique().numel() == drawn.numel() and torch.equal(drawn, noise())


def test_the_callers_global_settings_hold_in_the_workers(mode):
    def logits(observation):
        return torch.zeros(len(observation), 2)

    torch.set_default_dtype(torch.float64)
    try:
        with set_composite_lp_aggregate(True):
            policy = modules.ProbabilisticActor(
                acts(logits, out_keys=[("params", "action", "logits")]),
                in_keys=["params"],
                distribution_class=CompositeDistribution,
                distribution_kwargs={"distribution_map": {"action": torch.distributions.Categorical}},
                return_log_prob=True,
            )
            batch = collect(Counter, policy, **mode)
    finally:
        torch.set_default_dtype(torch.float32)
    assert batch["sample_log_prob"].dtype == torch.float64


@pytest.mark.parametrize(
    ("distribution", "expected"), [(modules.IndependentNormal, -4 * np.log(2)), (torch.distributions.Normal, np.nan)]
)
def test_no_log_prob_describes_an_action_that_the_warm_up_replaced(distribution, expected):
    network = acts(nn.Sequential(nn.Linear(24, 8), NormalParamExtractor()), out_keys=["loc", "scale"])
    policy = modules.ProbabilisticActor(
        network, ["loc", "scale"], distribution_class=distribution, return_log_prob=True, log_prob_key="mine"
    )
    np.testing.assert_allclose(
        collect("BipedalWalker-v3", policy, num_workers=0, init_random_frames=1)["mine"], expected, rtol=1e-6
    )


def test_an_actor_remembers_the_random_action_of_a_warm_up(mode):
    actor = actor_critic(SpecRegistry().get(Counter), previous_action=True).actor
    batch = collect(Counter, actor, init_random_frames=1, **mode)
    assert torch.equal(batch["next", "previous_action"].argmax(-1), batch["action"])


def test_an_action_that_does_not_fit_is_an_error_during_the_warm_up():
    with pytest.raises(ValueError, match="one-hot"):
        collect(
            Counter,
            acts(lambda seen: torch.eye(2, dtype=torch.long)[[0] * len(seen)]),
            num_workers=0,
            init_random_frames=1000,
        )


def test_a_policy_with_meta_tensors_or_under_ddp_acts_in_workers(tmp_path):
    from torchrl.modules import MultiAgentMLP

    agents = MultiAgentMLP(3, 1, n_agents=1, centralized=False, share_params=False, num_cells=[4])
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        parallel = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
        for network in (torch.nn.Sequential(torch.nn.Unflatten(1, (1, 3)), agents, torch.nn.Flatten()), parallel):
            with make("Pendulum-v1", acts(network), num_workers=2) as collector:
                for _ in range(2):
                    next(network.parameters()).data += 1
                    batch = take(collector).reshape(-1)
                    torch.testing.assert_close(batch["action"], network(batch["observation"]))
    finally:
        torch.distributed.destroy_process_group()


def test_what_cannot_be_a_policy_or_work_here_is_refused_clearly():
    with pytest.raises(TypeError, match="Wrap it: TensorDictModule"):
        collect("Pendulum-v1", torch.nn.Linear(3, 1), num_workers=0)
    with pytest.raises(ValueError, match="not both"):
        make("Pendulum-v1", counting_policy, policy_factory=actor_critic)
    with pytest.raises(ValueError, match="mps"):
        make("Pendulum-v1", device="mps")
    with make("Pendulum-v1", device=None, num_workers=0) as collector, pytest.raises(NotImplementedError):
        collector.enable_profile()


def test_hooks_are_called_and_an_attribute_is_only_read():
    with make("toy_envs:Counter", num_workers=0) as collector:
        calls = []
        collector.pre_collect_hook, collector.post_collect_hook = partial(calls.append, None), calls.append
        batch = take(collector)
        assert calls[0] is None and calls[1] is batch and collector and callable(collector.getattr_env("pid"))
        assert pickle.loads(pickle.dumps(collector.state_dict()))["frames"] == 36


def test_a_policy_that_reads_a_key_which_the_env_lacks_is_told_the_keys(mode):
    with pytest.raises(KeyError, match=r"The policy was given the keys \['observation'"):
        collect(Counter, acts(lambda x: x[:, 0].long(), in_keys=["obs"]), **mode)
