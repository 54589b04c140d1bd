"""Whatever changes in mid-run, `LossStep` leaves all as `backward`, `clip_grad_norm_` and `step` would."""

import contextlib
import dataclasses
import gc
import random
import types
from functools import partial

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.checkpoint import checkpoint
from torchrl import objectives
from torchrl.data import Bounded
from torchrl.modules import ActorValueOperator, ProbabilisticActor, QValueActor, TanhNormal, ValueOperator

from rollspec.common.internals import optimizers
from rollspec.training import LossStep
from rollspec.training.compiled import optimizer_step, traced_loss, tracer

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")

MAX_GRAD_NORM = 0.5
NUM_STEPS = 8
STEP_OF_CHANGE = 5  # By then a trace has had its first comparisons, so no comparison can cover for a stale one.
ACTION_SPEC = Bounded(-1, 1, (2,))


# Networks


class Scale(nn.Module):
    """Has an attribute of each kind that a user might anneal."""

    def __init__(self):
        super().__init__()
        self.number = 1.0
        self.pair = (1.0, 0.0)
        self.array = np.ones(1)
        self.options = types.SimpleNamespace(factors=[1.0])

    def forward(self, x):
        factor = self.number * self.pair[0] * float(self.array[0]) * self.options.factors[-1]
        return x * factor * getattr(self, "added_later", 1.0)


class TwoLinears(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.second = nn.Linear(4, 4)

    def forward(self, x):
        return self.first(x) + self.second(x.cos())


class Cell(nn.LSTMCell):
    def forward(self, x):
        hidden, _ = super().forward(x, (x.sin(), x.cos()))
        return hidden


class Lstm(nn.LSTM):
    def forward(self, x):
        outputs, _ = super().forward(x)
        return outputs


LAYERS = [nn.Tanh, nn.Dropout, TwoLinears, partial(Cell, 4, 4), partial(nn.BatchNorm1d, 4), partial(nn.LayerNorm, 4)]


def network(layer=nn.Tanh, outputs=2):
    return nn.Sequential(nn.Linear(3, 4), layer(), Scale(), nn.Dropout(0.1), nn.Linear(4, outputs))


class Critic(nn.Linear):
    def forward(self, *inputs):
        return super().forward(torch.cat(inputs, -1))


def gaussian_actor(net, key="observation"):
    module = TensorDictModule(nn.Sequential(net, NormalParamExtractor()), [key], ["loc", "scale"])
    return ProbabilisticActor(module, ["loc", "scale"], distribution_class=TanhNormal, return_log_prob=True)


# Losses. Each function takes one that builds the network, given its number of outputs.


def dqn(make_network):
    qvalue = QValueActor(make_network(2), in_keys=["observation"], action_space="categorical")
    loss = objectives.DQNLoss(qvalue, action_space="categorical")
    loss.set_keys(action="choice")
    return loss


def on_policy(loss_class, make_network, **options):
    return loss_class(gaussian_actor(make_network(4)), ValueOperator(Critic(3, 1), ["observation"]), **options)


def sac(make_network):
    qvalue = ValueOperator(Critic(5, 1), ["observation", "action"])
    return objectives.SACLoss(gaussian_actor(make_network(4)), qvalue, action_spec=ACTION_SPEC)


def deterministic(loss_class, make_network, **options):
    actor = TensorDictModule(make_network(2), ["observation"], ["action"])
    return loss_class(actor, ValueOperator(Critic(5, 1), ["observation", "action"]), **options)


LOSSES = [
    dqn,
    sac,
    partial(on_policy, objectives.ClipPPOLoss),
    partial(on_policy, objectives.A2CLoss),
    partial(deterministic, objectives.DDPGLoss),
    partial(deterministic, objectives.TD3Loss, action_spec=ACTION_SPEC),
]


class Regression(nn.Module):
    """A loss that is quicker to trace than TorchRL's. Its `prediction` may be replaced."""

    def __init__(self, make_network, prediction=lambda self, minibatch: self.net(minibatch["observation"])):
        super().__init__()
        self.net = make_network(2)
        self.register_buffer("target_shift", torch.zeros(2))
        self.prediction = prediction

    def forward(self, minibatch):
        error = self.prediction(self, minibatch).float() - minibatch["action"] - self.target_shift
        minibatch["td_error"] = error.detach().abs()
        return TensorDict(loss=error.square().mean())


def random_minibatch(generator):
    def normal(*shape):
        return torch.randn(6, *shape, generator=generator)

    done = normal(1) > 1
    minibatch = TensorDict(batch_size=[6], observation=normal(3), action=normal(2).tanh(), choice=(normal() > 0).long())
    minibatch["next"] = {"observation": normal(3), "reward": normal(1), "done": done, "terminated": done}
    minibatch.update({"advantage": normal(1), "value_target": normal(1), "action_log_prob": normal() - 2})
    return minibatch.update({"loc": normal(2), "scale": normal(2).exp()})


# Optimisers. A large `eps` keeps Adam from magnifying the rounding in gradients that are almost 0.

FUSED_ADAM = partial(torch.optim.Adam, lr=0.01, eps=1e-3, fused=True)
OPTIMIZERS = [
    FUSED_ADAM,
    partial(torch.optim.AdamW, lr=0.01, eps=1e-3, fused=True),
    partial(FUSED_ADAM, amsgrad=True),
    partial(torch.optim.SGD, lr=0.05, momentum=0.9),
    partial(torch.optim.RMSprop, lr=0.01, eps=1e-3),
]


# Changes


@dataclasses.dataclass
class Run:
    loss: nn.Module
    net: nn.Module
    optimizer: torch.optim.Optimizer
    cleanup: contextlib.ExitStack

    @property
    def scale(self):
        return self.net[2]

    @property
    def weight(self):
        return self.net[0].weight


def replace_the_targets_data(run):
    for name, tensor in [*nn.Module.named_parameters(run.loss), *run.loss.named_buffers()]:
        if name.startswith("target_") and tensor.is_floating_point():
            tensor.data = tensor.data + 0.5


def override_a_method_of_a_class(run):
    run.cleanup.callback(setattr, Scale, "forward", Scale.forward)
    Scale.forward = lambda self, x: -x


def halve_the_weight(run, *_):
    run.weight.data.mul_(0.5)


def add_a_global_optimizer_hook(run):
    run.cleanup.enter_context(register_optimizer_step_post_hook(partial(halve_the_weight, run)))


def add_a_global_module_hook(run):
    def double(module, inputs, output):
        return output * 2 if isinstance(module, Scale) else None

    run.cleanup.enter_context(nn.modules.module.register_module_forward_hook(double))


def take_a_step_of_ones_own(run):
    run.weight.grad = torch.ones_like(run.weight)
    run.optimizer.step()


def replace_the_moments(run):
    for state in run.optimizer.state.values():
        state.update({name: torch.zeros_like(value) for name, value in state.items()})


CHANGES = {
    "eval": lambda run: run.net.eval(),
    "number": lambda run: setattr(run.scale, "number", 0.5),
    "tuple": lambda run: setattr(run.scale, "pair", (2.0, 0.0)),
    "array": lambda run: run.scale.array.fill(3),
    "list in an object": lambda run: run.scale.options.factors.append(-1.0),
    "new attribute": lambda run: setattr(run.scale, "added_later", 2.0),
    "class attribute": lambda run: setattr(run.scale, "__class__", type("Other", (Scale,), {"added_later": 2.0})),
    "class method": override_a_method_of_a_class,
    "new layer": lambda run: run.net.append(nn.Tanh()),
    "forward hook": lambda run: run.scale.register_forward_hook(lambda module, inputs, output: -output),
    "global module hook": add_a_global_module_hook,
    "gradient hook": lambda run: run.weight.register_hook(lambda gradient: -gradient),
    "frozen weight": lambda run: run.weight.requires_grad_(False),
    "weight's data": lambda run: setattr(run.weight, "data", run.weight.data * 2),
    "targets' data": replace_the_targets_data,
    "optimiser hook": lambda run: run.optimizer.register_step_post_hook(partial(halve_the_weight, run)),
    "global optimiser hook": add_a_global_optimizer_hook,
    "optimiser's options": lambda run: run.optimizer.param_groups[0].update(lr=0.1, maximize=True),
    "optimiser's state": replace_the_moments,
    "own step": take_a_step_of_ones_own,
}


# The comparison


def plain_step(loss, optimizer, minibatch):
    torch.clear_autocast_cache()
    optimizer.zero_grad()
    results = loss(minibatch)
    sum(value for name, value in results.items() if name.startswith("loss")).backward()
    nn.utils.clip_grad_norm_(loss.parameters(), MAX_GRAD_NORM)
    optimizer.step()
    optimizer.zero_grad()
    return results.detach()


def train(make_step, make_loss, layer, make_optimizer, change):
    """Return the step, and all that the run leaves behind."""
    torch.manual_seed(0)
    generator = torch.Generator().manual_seed(1)
    networks = []

    def make_network(outputs):
        networks.append(network(layer, outputs))
        return networks[0]

    loss = make_loss(make_network)
    optimizer = make_optimizer(loss.parameters())
    step = make_step(loss, optimizer)
    history = []
    with contextlib.ExitStack() as cleanup:
        for index in range(NUM_STEPS):
            if index == STEP_OF_CHANGE:
                change(Run(loss, networks[0], optimizer, cleanup))
            minibatch = random_minibatch(generator)
            results = step(minibatch)
            history.append({"results": results.to_dict(), "minibatch": minibatch.detach().to_dict()})
    return step, {
        "history": history,
        "weights": dict(nn.Module.named_parameters(loss)),
        "buffers": dict(loss.named_buffers()),
        "optimizer": optimizer.state_dict()["state"],
        "next random number": torch.rand(()),
    }


def assert_same_as_plain(make_loss, layer=nn.Tanh, optimizer=FUSED_ADAM, change=lambda run: None, **options):
    """Return the `LossStep`."""
    case = (make_loss, layer, optimizer, change)
    step, found = train(partial(LossStep, max_grad_norm=MAX_GRAD_NORM, **options), *case)
    _, expected = train(lambda loss, optimizer: partial(plain_step, loss, optimizer), *case)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    assert vars(step.optimizer).keys() == vars(optimizer(step.loss.parameters())).keys()
    return step


NUM_DRAWS = len(CHANGES)


@pytest.mark.filterwarnings("ignore:.*both branches on its data and writes")
@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] if seed >= 4 else []) for seed in range(NUM_DRAWS)]
)
def test_any_loss_network_optimiser_and_change_give_the_plain_loops_results(seed):
    choose = random.Random(seed).choice
    layer = choose(LAYERS)
    change = list(CHANGES.values())[seed % len(CHANGES)]
    step = assert_same_as_plain(choose(LOSSES), layer, choose(OPTIMIZERS), change)
    assert step.traced or isinstance(layer(), nn.BatchNorm1d)


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect_at_the_next_step_which_is_still_traced(name):
    assert assert_same_as_plain(Regression, change=CHANGES[name]).traced


def test_a_dqn_follows_targets_that_were_replaced_through_data():
    assert assert_same_as_plain(dqn, change=replace_the_targets_data).traced


@pytest.mark.parametrize("layer", [TwoLinears, partial(Cell, 4, 4)])
def test_parameters_with_equal_gradients_are_each_clipped_once(layer):
    assert assert_same_as_plain(Regression, layer).traced


def test_torchs_own_lstm_is_traced():
    assert assert_same_as_plain(Regression, partial(Lstm, 4, 4)).traced


def test_a_module_that_only_a_closure_holds_is_followed():
    def make_loss(make_network):
        outside = Scale()
        loss = Regression(make_network, lambda self, minibatch: outside(self.net(minibatch["observation"])))
        loss.net.anneal = lambda: setattr(outside, "number", 0.5)
        return loss

    assert assert_same_as_plain(make_loss, change=lambda run: run.net.anneal()).traced


def test_an_autocast_around_all_steps_casts_each_steps_weights():
    """The first steps change no weight, so a trace that held the first casts would pass its comparisons."""
    with torch.autocast("cpu", torch.bfloat16):
        warming_up = partial(torch.optim.SGD, lr=0.0)
        assert assert_same_as_plain(Regression, optimizer=warming_up, change=CHANGES["optimiser's options"]).traced


@pytest.mark.parametrize("dtarg", [0.01, 2.0, 100.0])
def test_an_adaptive_kl_penalty_adapts_once_a_step(dtarg):
    with pytest.warns(UserWarning, match="both branches on its data and writes"):
        assert_same_as_plain(partial(on_policy, objectives.KLPENPPOLoss, dtarg=dtarg))


def test_sac_with_a_shared_encoder_and_separate_losses_is_traced():
    def make_loss(make_network):
        encoder = TensorDictModule(make_network(3)[:3], ["observation"], ["hidden"])
        qvalue = ValueOperator(Critic(6, 1), ["hidden", "action"])
        both = ActorValueOperator(encoder, gaussian_actor(nn.Linear(4, 4), "hidden"), qvalue)
        networks = (both.get_policy_operator(), both.get_value_operator())
        return objectives.SACLoss(*networks, action_spec=ACTION_SPEC, separate_losses=True)

    assert assert_same_as_plain(make_loss).traced


def draws_in_vain(self, minibatch):
    torch.rand(3)
    torch.empty(2).normal_()
    return self.net(minibatch["observation"])


def draws_and_branches(self, minibatch):
    sign = 1 if minibatch["observation"][0, 0] > -1 else -1
    return sign * self.net(minibatch["observation"])


def draws_from_its_own_generator(self, minibatch):
    generator = vars(self).setdefault("generator", torch.Generator())
    return self.net(minibatch["observation"]) + torch.rand(2, generator=generator)


def rewrites_the_minibatch(self, minibatch):
    minibatch["observation"].mul_(2)
    minibatch["advantage"] = minibatch["advantage"] + 1
    del minibatch["loc"]
    return self.net(minibatch["observation"])


def keeps_a_running_mean(self, minibatch):
    self.target_shift.lerp_(minibatch["action"].mean(0), 0.5)
    return self.net(minibatch["observation"])


@pytest.mark.parametrize(
    "prediction",
    [draws_in_vain, draws_from_its_own_generator, rewrites_the_minibatch, keeps_a_running_mean],
)
def test_side_effects_on_tensors_and_generators_happen_once_a_step(prediction):
    assert assert_same_as_plain(partial(Regression, prediction=prediction)).traced


def test_a_step_that_misses_its_branch_draws_the_eager_steps_random_numbers():
    step = assert_same_as_plain(partial(Regression, prediction=draws_and_branches))
    assert not step.traced  # The last minibatch takes the other branch.


def branches_and_writes(self, minibatch):
    if minibatch["observation"].sum() > -100:
        self.target_shift.add_(0.1)
    return self.net(minibatch["observation"])


def keeps_a_history(self, minibatch):
    history = vars(self).setdefault("history", [])
    history.append(None)
    return self.net(minibatch["observation"]) * len(history)


def draws_from_its_own_numpy_generator(self, minibatch):
    generator = vars(self).setdefault("generator", np.random.default_rng(0))
    return self.net(minibatch["observation"]) * generator.random()


def replaces_data(self, minibatch):
    output = self.net(minibatch["observation"]) + 1
    output.data = output.data.clamp(max=1)
    return output


def recomputes(self, minibatch):
    return checkpoint(self.net[1:], self.net[0](minibatch["observation"]), use_reentrant=True)


@pytest.mark.parametrize(
    ("prediction", "reason"),
    [
        (branches_and_writes, "both branches on its data and writes"),
        (keeps_a_history, "own attributes"),
        (draws_from_its_own_numpy_generator, "own attributes"),
        (replaces_data, "replaces a tensor's `data`"),
        (recomputes, "tracing it raised"),
    ],
)
def test_a_loss_that_no_trace_can_repeat_still_runs_once_a_step(prediction, reason):
    with pytest.warns(UserWarning, match=reason):
        assert not assert_same_as_plain(partial(Regression, prediction=prediction)).traced


def test_a_hook_that_takes_notes_sees_every_step():
    seen = []
    with pytest.warns(UserWarning, match="own attributes"):
        assert_same_as_plain(Regression, change=lambda run: run.net.register_forward_hook(lambda *_: seen.append(1)))
    assert len(seen) == 2 * (NUM_STEPS - STEP_OF_CHANGE)


def test_a_hook_on_an_accumulated_gradient_runs():
    def negate(parameter):
        parameter.grad.neg_()

    with pytest.warns(UserWarning, match="after its gradient is accumulated"):
        assert_same_as_plain(Regression, change=lambda run: run.weight.register_post_accumulate_grad_hook(negate))


@pytest.mark.parametrize("compile", [True, False])
def test_distributed_data_parallel_gets_to_reduce_the_gradients(compile, monkeypatch):
    def with_an_opposed_peer(state, bucket):
        reduced = torch.futures.Future()
        reduced.set_result(-bucket.buffer())
        return reduced

    def make_loss(make_network):
        loss = Regression(make_network)
        loss.net = DistributedDataParallel(loss.net)
        loss.net.register_comm_hook(None, with_an_opposed_peer)
        return loss

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        with pytest.warns(UserWarning, match="DistributedDataParallel") if compile else contextlib.nullcontext():
            assert_same_as_plain(make_loss, compile=compile)
    finally:
        torch.distributed.destroy_process_group()


def test_python_runs_the_trace_if_torchscript_is_gone(monkeypatch):
    monkeypatch.delattr(torch.jit, "trace")
    assert assert_same_as_plain(Regression).traced


def test_a_trace_that_cannot_be_run_gives_way_to_the_loss(monkeypatch):
    monkeypatch.setattr(tracer, "make_runner", lambda *_: lambda inputs: torch.rand(2) + torch.rand(3))
    with pytest.warns(UserWarning, match="running its trace raised"):
        assert not assert_same_as_plain(Regression).traced


def test_a_network_that_is_frozen_around_one_of_its_calls_is_traced():
    def predict(self, minibatch):
        self.net.requires_grad_(False)
        frozen = self.net(minibatch["observation"])
        self.net.requires_grad_(True)
        return frozen + self.net(minibatch["observation"])

    assert assert_same_as_plain(partial(Regression, prediction=predict)).traced


def test_a_sparse_optimiser_gets_sparse_gradients():
    embedding = nn.Embedding(3, 2, sparse=True)
    loss = Regression(lambda _: embedding, lambda self, minibatch: self.net(minibatch["choice"] * 0))
    step = LossStep(loss, torch.optim.SparseAdam(loss.parameters()), MAX_GRAD_NORM)
    before = embedding.weight.clone()
    step(random_minibatch(None))
    assert (embedding.weight != before).any(1).tolist() == [True, False, False]


def test_a_short_cut_that_differs_from_the_optimisers_own_step_is_dropped(monkeypatch):
    def forgets_a_moment(optimizer, parameters):
        def step(*arguments):
            optimizers.direct_adam_step(optimizer, parameters)(*arguments)
            optimizer.state[parameters[0]]["exp_avg"].zero_()

        return step

    monkeypatch.setattr(optimizer_step, "direct_adam_step", forgets_a_moment)
    assert_same_as_plain(Regression)


def regression_step(**options):
    loss = Regression(partial(network, nn.Tanh), **options)
    return LossStep(loss, FUSED_ADAM(loss.parameters()))


@pytest.mark.parametrize("fixed_networks", [False, True])
def test_traces_for_a_flag_that_flips_live_side_by_side(fixed_networks, monkeypatch):
    recordings = []
    record = traced_loss.Recording
    monkeypatch.setattr(traced_loss, "Recording", lambda *arguments: recordings.append(1) or record(*arguments))
    step = regression_step(prediction=lambda self, minibatch: self.net(minibatch["observation"]) * self.predicts)
    with step.fixed_networks() if fixed_networks else contextlib.nullcontext():
        for index in range(40):
            step.loss.predicts = index % 2 == 0
            step.loss.net[2].number = float("1.0")  # This is an equal number, but another object.
            minibatch = random_minibatch(None)
            step(minibatch)
            assert torch.equal(minibatch["td_error"], minibatch["action"].abs()) != step.loss.predicts
    assert step.traced
    assert len(recordings) == 2


def test_an_optimisers_hook_may_change_even_fixed_networks():
    def silence(*_):
        if index == 5:
            step.loss.net.append(nn.Threshold(100, 0))

    step = regression_step()
    step.optimizer.register_step_post_hook(silence)
    with step.fixed_networks():
        for index in range(7):  # noqa: B007
            minibatch = random_minibatch(None)
            step(minibatch)
    assert torch.equal(minibatch["td_error"], minibatch["action"].abs())


def test_an_entry_that_is_not_a_tensor_is_read_anew():
    step = regression_step(prediction=lambda self, minibatch: self.net(minibatch["observation"]) * minibatch["factor"])
    for factor in [1, 1, 1, 1, 1, 0]:
        minibatch = random_minibatch(None).set_non_tensor("factor", factor)
        step(minibatch)
    assert step.traced
    assert torch.equal(minibatch["td_error"], minibatch["action"].abs())


def test_a_trace_holds_no_minibatch_and_no_activation():
    def large_tensors():
        gc.collect()
        return [item for item in gc.get_objects() if type(item) is torch.Tensor and item.shape[:1] == (97_003,)]

    convolution = nn.Conv1d(1, 1, 3)  # With this, the trace runs in Python.
    loss = Regression(lambda _: convolution, lambda self, minibatch: self.net(minibatch["observation"]).relu())
    step = LossStep(loss, FUSED_ADAM(loss.parameters()))
    for _ in range(5):
        step(TensorDict(observation=torch.randn(97_003, 1, 4), action=torch.randn(97_003, 1, 2), batch_size=[97_003]))
    assert step.traced
    assert not large_tensors()


def test_a_parameter_that_is_frozen_among_fixed_networks_stops_there_and_the_others_learn_on():
    def weights_after_training(compile):
        torch.manual_seed(0)
        loss = Regression(partial(network, nn.Tanh))
        step = LossStep(loss, FUSED_ADAM(loss.parameters()), compile=compile)
        with step.fixed_networks():
            for index in range(12):
                next(loss.parameters()).requires_grad_(index < 6)
                step(random_minibatch(None))
        assert step.traced == compile
        return list(loss.parameters())

    torch.testing.assert_close(weights_after_training(True), weights_after_training(False))
