"""Each private detail of another library still does what we rely on."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential

from rollspec.common import internals
from rollspec.common.global_rng import RngScope


@given(st.lists(st.sampled_from(["normal", "uniform", "streams"]), max_size=12))
def test_streams_leave_the_global_generators_exactly_as_they_were(calls):
    def draws(streams):
        np.random.seed(1), random.seed(1), torch.manual_seed(1)
        for call in calls:
            if call != "streams":
                yield getattr(np.random, call)(), random.random(), torch.rand(()).item()
            elif streams:
                with streams:
                    np.random.normal(), random.random(), torch.rand(())

    assert list(draws(RngScope(5))) == list(draws(None))


def test_an_unchecked_tensordict_is_an_ordinary_one():
    def nested():
        return {"a": torch.ones(2, 3), "next": {"b": torch.zeros(2, 3, 4)}}

    ours = internals.unchecked_tensordict(nested(), torch.Size([2, 3]), [None, "time"])
    assert str(ours[0]) == str(TensorDict(nested(), [2, 3])[0]) and ours["next"].names == [None, "time"]


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_hooks_are_seen(register):
    module = torch.nn.ReLU()
    assert not internals.is_hooked(module)
    getattr(module, register)(print)
    assert internals.is_hooked(module)


def test_hidden_options_are_seen():
    plain = TensorDictModule(torch.nn.ReLU(), ["a"], ["b"])
    assert not internals.has_hidden_options(plain)
    assert internals.has_hidden_options(TensorDictModule(max, {"a": "x"}, ["b"], out_to_in_map=False))
    assert internals.has_hidden_options(TensorDictSequential(plain, selected_out_keys=["b"]))


@pytest.mark.parametrize("kind", ["linear", "convolution"])
@torch.no_grad()
def test_a_fused_layer_is_the_layer_and_a_relu(kind):
    layer, values = torch.nn.Linear(8, 5), torch.randn(3, 8)
    if kind == "convolution":
        layer, values = torch.nn.Conv2d(2, 4, 3, 2, 1), torch.randn(3, 2, 8, 8)
    torch.testing.assert_close(internals.fused_relu(layer)(values), layer(values).relu())


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_the_bare_fused_step_and_its_division_are_the_optimisers_own(kind):
    found = []
    for way in ("plain", "divided", "bare"):
        weight = torch.nn.Parameter(torch.ones(3))
        optimizer = kind([weight], 0.1, weight_decay=0.1, fused=True)
        for step, gradient in enumerate([torch.tensor([1.0, 2, 3]), torch.tensor([8.0, -4, 0])]):
            weight.grad, divisor = gradient, torch.tensor(1.0 + 3 * step)
            if way == "bare" and step:
                internals.direct_adam_step(optimizer, [weight])([gradient], divisor)
                continue
            gradient.div_(divisor) if way == "plain" else internals.divide_gradients(optimizer, [gradient], divisor)
            optimizer.step()
        found.append(weight.detach())
    torch.testing.assert_close(found[1:], found[:1] * 2)


def test_an_operation_says_what_it_writes():
    aten = torch.ops.aten
    assert internals.written_arguments(aten.add_.Tensor, ["a", "b"], {}) == ["a"]
    assert internals.is_view(aten.t.default) and not internals.is_view(aten.clone.default)
