"""Each private detail of another library still does what we rely on. `test_global_rng.py` covers NumPy's."""

import random

import gymnasium as gym
import pytest
import torch
from support import python
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.envs import GymWrapper, TransformedEnv

from rollspec.common.internals import fused_layers, generators, modules, operators, optimizers, tensordicts

aten = torch.ops.aten


@pytest.mark.parametrize("by_memory", [True, False])
def test_a_snapshot_brings_back_pythons_generator_with_or_without_its_memory(by_memory, monkeypatch):
    assert generators._memory_of_python_generator() is not None
    if not by_memory:
        monkeypatch.setattr(generators, "_memory_of_python_generator", lambda: None)
    random.seed(0)
    random.gauss()
    expected = random.getstate()
    snapshot = generators.PythonSnapshot()
    snapshot.take()
    random.seed(1)
    snapshot.restore()
    assert random.getstate() == expected


def test_each_module_is_found_once_unless_it_is_inside_a_closed_one():
    shared = torch.nn.Linear(1, 1)
    inner = torch.nn.ModuleList([torch.nn.ReLU()])
    root = torch.nn.Sequential(shared, inner, shared)
    root.register_module("absent", None)
    assert sorted(map(id, modules.modules_in(root))) == sorted(map(id, root.modules()))
    assert modules.modules_in(root, closed_class=torch.nn.ModuleList) == [root, shared, inner]


def test_exit_handlers_run_in_a_process_that_has_not_imported_torch():
    code = """
import atexit, os, sys
from rollspec.common import captured_tensors, global_rng, serializable, transform_statistics
from rollspec.common.internals import exit_handlers, tensordicts
atexit.register(print, "torch" in sys.modules, flush=True)
exit_handlers.run_exit_handlers()
os._exit(0)
"""
    assert python("-c", code).stdout == "False\n"


def test_an_unchecked_tensordict_is_an_ordinary_one():
    def nested():
        return {"a": torch.ones(2, 3), "next": {"b": torch.zeros(2, 3, 4)}}

    ours = tensordicts.unchecked_tensordict(nested(), torch.Size([2, 3]), [None, "time"])
    assert str(ours[0]) == str(TensorDict(nested(), [2, 3])[0])
    assert ours["next"].names == [None, "time"]


def test_hidden_options_are_seen():
    ordinary = TensorDictModule(torch.nn.ReLU(), ["a"], ["b"])
    assert not tensordicts.has_hidden_options(ordinary)
    assert tensordicts.has_hidden_options(TensorDictModule(max, {"a": "x"}, ["b"], out_to_in_map=False))
    assert tensordicts.has_hidden_options(TensorDictSequential(ordinary, selected_out_keys=["b"]))


def test_the_env_inside_a_torchrl_wrapper_is_found():
    env = gym.make("CartPole-v1")
    wrapper = GymWrapper(env)
    assert tensordicts.env_inside_torchrl_wrapper(wrapper) is env
    assert tensordicts.env_inside_torchrl_wrapper(TransformedEnv(wrapper)) is None


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_hooks_are_seen(register):
    module = torch.nn.ReLU()
    assert not modules.is_hooked(module)
    getattr(module, register)(print)
    assert modules.is_hooked(module)


def test_the_hooks_of_modules_and_tensors_are_found():
    module = torch.nn.Linear(1, 1)
    module.register_forward_hook(print)
    module.register_full_backward_hook(max)
    assert modules.hooks_of(module) == [print, max]

    module.weight.register_hook(min)
    module.bias.register_post_accumulate_grad_hook(abs)
    assert modules.hooks_of(module.weight) == [min]
    assert [len(modules.gradient_hook_ids(tensor)) for tensor in module.parameters()] == [1, 1]
    assert [modules.has_hook_on_grad_attribute(tensor) for tensor in module.parameters()] == [False, True]


@pytest.mark.parametrize("kind", ["linear", "convolution"])
@torch.no_grad()
def test_a_fused_layer_is_the_layer_and_a_relu(kind):
    if kind == "linear":
        layer = torch.nn.Linear(8, 5)
        inputs = torch.randn(3, 8)
    else:
        layer = torch.nn.Conv2d(2, 4, kernel_size=3, stride=2, padding=1)
        inputs = torch.randn(3, 2, 8, 8)
    torch.testing.assert_close(fused_layers.fused_relu(layer)(inputs), layer(inputs).relu())


def test_operators_are_intercepted():
    seen = []

    def handler(operator, args, kwargs):
        seen.append(operator)
        return operator(*args, **kwargs)

    one = torch.ones(())
    with operators.intercept_operators(handler):
        assert (one + one).item() == 2
    addition, conversion = seen
    assert addition is aten.add.Tensor
    assert operators.is_conversion_to_number(conversion)
    assert not operators.is_conversion_to_number(addition)


def test_an_operator_says_what_it_writes_and_whether_it_makes_a_view():
    assert operators.written_arguments(aten.add_.Tensor, ["a", "b"], {}) == ["a"]
    assert operators.is_view(aten.t.default)
    assert not operators.is_view(aten.clone.default)


def weight_after_two_steps(optimizer_class, second_step):
    """The second gradient is to be divided by 4."""
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer = optimizer_class([weight], lr=0.1, weight_decay=0.1, fused=True)
    weight.grad = torch.tensor([1.0, 2, 3])
    optimizer.step()
    weight.grad = torch.tensor([8.0, -4, 0])
    second_step(optimizer, weight, torch.tensor(4.0))
    return weight.detach()


@pytest.mark.parametrize("optimizer_class", [torch.optim.Adam, torch.optim.AdamW])
def test_the_direct_adam_step_is_the_optimisers_own(optimizer_class):
    def by_hand(optimizer, weight, divisor):
        weight.grad /= divisor
        optimizer.step()

    def directly(optimizer, weight, divisor):
        gradient = weight.grad
        optimizer.zero_grad()
        assert optimizers.is_plain_fused_adam(optimizer, [weight])
        optimizers.direct_adam_step(optimizer, [weight])([gradient], divisor)

    expected = weight_after_two_steps(optimizer_class, by_hand)
    torch.testing.assert_close(weight_after_two_steps(optimizer_class, directly), expected)


def test_the_quick_inference_mode_is_torchs():
    with operators.inference_mode():
        assert torch.ones(1).is_inference()
    assert not torch.is_inference_mode_enabled()


def test_the_optimization_of_scripts_is_the_setting_that_torch_has():
    with torch.jit.optimized_execution(False):
        assert operators.set_script_optimization(True) is False
        assert operators.set_script_optimization(False) is True
