"""Every private name of another library that rollspec relies on, each behind a function with an ordinary name.

When an upgrade of NumPy, torch, TensorDict or TorchRL breaks rollspec, look here first: the tests of this module fail
if one of these details changes. Many workers import this module and never need torch, so it is imported only inside
the functions.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import random
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from .temporary import temporary_attribute

if TYPE_CHECKING:
    import torch
    from tensordict import TensorDict
    from tensordict.nn import TensorDictModuleBase
    from torch import Tensor, nn
    from torch._ops import OpOverload
    from torchrl.envs import EnvBase

_MT19937_STATE_BYTES = 4 * 625  # A Mersenne Twister's state is 624 words of 32 bits, and the position among them.

# Python

_PYTHON_GENERATOR = vars(random)["_inst"]  # The functions of `random` are its methods.


def run_exit_handlers() -> None:
    """Run what was registered with `atexit`, in a forked process that will end with `os._exit`."""
    atexit._run_exitfuncs()


class PythonSnapshot:
    """Holds a state of `random`. It copies the generator's memory, in a twentieth of the time of `getstate`."""

    def __init__(self) -> None:
        self._state: Any = None  # A copy of that memory, or else what `getstate` returned.
        self._spare_normal: float | None = None

    def take(self) -> None:
        memory = _memory_of_python_generator()
        self._state = random.getstate() if memory is None else memory.tobytes()
        self._spare_normal = _PYTHON_GENERATOR.gauss_next

    def restore(self) -> None:
        memory = _memory_of_python_generator()
        if memory is None:
            random.setstate(self._state)
        else:
            memory[:] = self._state
            _PYTHON_GENERATOR.gauss_next = self._spare_normal


@functools.cache
def _memory_of_python_generator() -> memoryview | None:
    """Return a writable view of its state, or None unless that is seen to lie straight after the object's header."""
    header_bytes = object.__basicsize__
    if sys.implementation.name != "cpython" or random.Random.__basicsize__ < header_bytes + _MT19937_STATE_BYTES:
        return None
    state_type = ctypes.c_char * _MT19937_STATE_BYTES
    memory = memoryview(state_type.from_address(id(_PYTHON_GENERATOR) + header_bytes)).cast("B")
    _, (*words, position), _ = random.getstate()
    return memory if memory.cast("I").tolist() == [position, *words] else None


# NumPy

# NumPy's type stubs leave these two functions out.
_get_bit_generator = vars(np.random)["get_bit_generator"]
_set_bit_generator = vars(np.random)["set_bit_generator"]


class NumpySnapshot:
    """Holds a state of `np.random`. It copies the generator's memory, in a thirtieth of the time of `get_state`."""

    def __init__(self) -> None:
        self._generator: np.random.BitGenerator | None = None
        # This is the memory of the usual Mersenne Twister, or what `get_state` returned for any other generator.
        self._state: bytes | dict[str, Any] = b""
        # NumPy draws normal numbers in pairs, and keeps the second outside that memory until it is used.
        self._spare_normal: float | None = None

    def take(self) -> None:
        """Copy the present state. This moves the generator on, so the caller must then restore, set or seed it."""
        generator = _get_bit_generator()
        self._generator = generator
        if type(generator) is not np.random.MT19937:
            self._state = np.random.get_state(legacy=False)
            return

        memory = _memory_of(generator)
        self._state = memory.tobytes()
        normal = np.random.standard_normal()
        if memory.tobytes() == self._state:  # Nothing was drawn, so that was the spare one.
            self._spare_normal = normal
        else:
            self._spare_normal = None
            np.random.standard_normal()  # This uses up the spare one of the pair that was just drawn.

    def restore(self) -> None:
        """Set the state. Call this only straight after some snapshot's `take`, which leaves NumPy no spare normal."""
        generator = _get_bit_generator()
        if type(generator) is not type(self._generator):
            # Someone has called `set_bit_generator` since, and this state would overrun the memory of another kind.
            generator = self._generator
            _set_bit_generator(generator)

        if isinstance(self._state, dict):
            np.random.set_state(self._state)
            return
        _memory_of(generator)[:] = self._state
        if self._spare_normal is not None:
            state = np.random.get_state(legacy=False)
            np.random.set_state(state | {"has_gauss": 1, "gauss": self._spare_normal})


@functools.lru_cache(maxsize=1)
def _memory_of(generator: np.random.MT19937) -> memoryview:
    """Return a writable view of the generator's state. The cache also keeps the generator, and so the view, alive."""
    state_type = ctypes.c_char * _MT19937_STATE_BYTES
    state = state_type.from_address(generator.ctypes.state_address)
    return memoryview(state).cast("B")


# Gymnasium


def generator_of_space(space: object) -> np.random.Generator | None:
    """Return None if the space has neither been seeded nor sampled. Reading `np_random` would give it a generator."""
    generator: np.random.Generator | None = vars(space).get("_np_random")
    return generator


def set_generator_of_space(space: object, generator: np.random.Generator | None) -> None:
    vars(space)["_np_random"] = generator


# TensorDict and TorchRL


def unchecked_tensordict(
    nested: dict[str, Any],
    size: torch.Size,
    names: Sequence[str | None] | None = None,
    device: torch.device | None = None,
) -> TensorDict:
    """Make a TensorDict of values that are known to fit `size` and `device`, in a fifth of the constructor's time.

    The TensorDict takes `nested` over, so the caller must not use that dict again.
    """
    for key, value in nested.items():
        if type(value) is dict:
            nested[key] = unchecked_tensordict(value, size, names, device)
    if names:
        names = list(names)  # Each level needs a list of its own.
    # The caller has imported TensorDict, and looking it up is quicker than an import statement.
    return sys.modules["tensordict"].TensorDict._new_unsafe(nested, size, device, names, nested=False)


# The attributes in which a TensorDict keeps caches and notes on its locks. Merely using it changes these.
TENSORDICT_BOOKKEEPING = frozenset(
    ["_cache", "_last_op", "_last_op_queue", "__lock_parents_weakrefs", "_locked_schema"]
)


def torchrl_acting_as_in_a_capture() -> AbstractContextManager[None]:
    """TorchRL's `TanhNormal` waits for the GPU to check its bounds, except while a CUDA graph is being captured."""
    module = sys.modules.get("torchrl.modules.distributions.continuous")
    if module is None:
        return contextlib.nullcontext()
    return temporary_attribute(module, "safe_is_current_stream_capturing", lambda: True)


def has_hidden_options(module: TensorDictModuleBase) -> bool:
    """Whether a TensorDict module selects its outputs, passes keywords, or samples from a generator of its own."""
    attributes = vars(module)
    return any(map(attributes.get, ("_select_before_return", "_kwargs", "_generator")))


def env_inside_torchrl_wrapper(wrapper: EnvBase) -> Any:
    """Return the other library's env that a wrapper such as `GymWrapper` holds, or None if it holds none."""
    return vars(wrapper).get("_env")


# torch: modules


def modules_in(root: nn.Module, closed_class: type | None = None) -> list[nn.Module]:
    """Return what `root.modules()` does, in another order and in a fifth of the time.

    What is inside a module of exactly the `closed_class` is left out.
    """
    modules = [root]
    seen = {id(root), id(None)}  # A submodule may be None.
    for module in modules:
        if type(module) is closed_class:
            continue
        children: Iterable[Any] = module._modules.values()
        for child in children:
            if id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return modules


def is_hooked(module: nn.Module, before_only: bool = False) -> bool:
    """Whether calling the module runs anything besides its class's `forward`.

    With `before_only`, hooks that run after `forward` do not count.
    """
    if module._forward_pre_hooks or "forward" in vars(module):
        return True
    return not before_only and bool(module._forward_hooks)


def convert_tensors(module: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Do to a module's tensors what `to` or `cuda` does, given the arguments that those pass to `Module._apply`."""
    module._apply(*args, **kwargs)


def hooks_of(item: object) -> list[Callable[..., Any]]:
    """Return the hooks that a module or a tensor runs in a forward or a backward pass. Other objects have none."""
    import torch

    registries: list[Any] = []
    if isinstance(item, torch.nn.Module):
        registries = [item._forward_pre_hooks, item._forward_hooks, item._backward_pre_hooks, item._backward_hooks]
    elif isinstance(item, torch.Tensor) and item._backward_hooks:
        registries = [item._backward_hooks]
    return [hook for registry in registries for hook in registry.values()]


def global_module_hooks() -> tuple[dict[int, Any], ...]:
    """Return the dicts of the hooks that every module runs. They are not copies."""
    from torch.nn.modules import module

    forward = (module._global_forward_pre_hooks, module._global_forward_hooks)
    return (*forward, module._global_backward_pre_hooks, module._global_backward_hooks)


def gradient_hook_ids(tensor: Tensor) -> tuple[int, ...]:
    """Return a number for each hook on the tensor's gradient, which no other hook has."""
    if tensor._backward_hooks is None and tensor._post_accumulate_grad_hooks is None:
        return ()
    return (*(tensor._backward_hooks or ()), *(tensor._post_accumulate_grad_hooks or ()))


def has_hook_on_grad_attribute(tensor: Tensor) -> bool:
    """Whether it has a hook from `register_post_accumulate_grad_hook`."""
    return bool(tensor._post_accumulate_grad_hooks)


def fused_relu(layer: nn.Conv2d | nn.Linear) -> Callable[[Tensor], Tensor]:
    """Return a function that applies the layer and then a ReLU, with no gradients.

    It holds only for the layer's present weights, and for one shape of input. On x86 it calls the oneDNN kernel that
    `torch.compile` would, on weights that are laid out for that kernel at the first call.
    """
    import torch

    has_onednn = torch.backends.cpu.get_cpu_capability().startswith("AVX") and torch.backends.mkldnn.is_available()
    if not (has_onednn and layer.weight.is_cpu and layer.weight.dtype is torch.float32):
        return lambda inputs: layer(inputs).relu_()
    if isinstance(layer, torch.nn.Conv2d):
        return _onednn_convolution_relu(layer)
    return _onednn_linear_relu(layer)


def _onednn_convolution_relu(layer: nn.Conv2d) -> Callable[[Tensor], Tensor]:
    import torch

    onednn = torch.ops.mkldnn
    dilation = (1, 1)
    groups = 1
    geometry = (layer.padding, layer.stride, dilation, groups)
    packed_weight = None

    def convolve(inputs: Tensor) -> Tensor:
        nonlocal packed_weight
        if packed_weight is None:
            packed_weight = onednn._reorder_convolution_weight(layer.weight, *geometry, inputs.shape)
        outputs: Tensor = onednn._convolution_pointwise(inputs, packed_weight, layer.bias, *geometry, "relu", [], "")
        return outputs

    return convolve


def _onednn_linear_relu(layer: nn.Linear) -> Callable[[Tensor], Tensor]:
    import torch

    onednn = torch.ops.mkldnn
    packed_weight = None

    def multiply(inputs: Tensor) -> Tensor:
        nonlocal packed_weight
        if packed_weight is None:
            packed_weight = onednn._reorder_linear_weight(layer.weight, len(inputs))
        outputs: Tensor = onednn._linear_pointwise(inputs, packed_weight, layer.bias, "relu", [], "")
        return outputs

    return multiply


# torch: nested values


def tree_leaves(value: Any) -> list[Any]:
    """Return all that is inside nested lists, tuples and dicts, in order."""
    from torch.utils import _pytree

    return _pytree.tree_leaves(value)


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors inside nested lists, tuples and dicts, in order."""
    import torch

    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


# torch: operators

# One of the functions that all work on tensors comes down to, such as `torch.ops.aten.add.Tensor`.
Operator: TypeAlias = "OpOverload[..., Any]"
OperatorHandler: TypeAlias = Callable[[Operator, Sequence[Any], dict[str, Any]], Any]


def intercept_operators(handler: OperatorHandler) -> AbstractContextManager[object]:
    """Inside `with`, call `handler(operator, args, kwargs)` in place of each operator, and use what it returns.

    The handler sees the operators below autograd, autocast and vmap. Those that it calls itself are not intercepted.
    """
    return _interceptor_class()(handler)


@functools.cache
def _interceptor_class() -> Callable[[OperatorHandler], AbstractContextManager[object]]:
    from torch.utils._python_dispatch import TorchDispatchMode

    class Interceptor(TorchDispatchMode):
        def __init__(self, handler: OperatorHandler) -> None:
            super().__init__()  # type: ignore[no-untyped-call]
            self._handler = handler

        def __torch_dispatch__(
            self, func: Operator, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
        ) -> Any:
            if kwargs is None:
                kwargs = {}
            return self._handler(func, args, kwargs)

    return Interceptor


def is_view(operator: Operator) -> bool:
    """Whether the operator's result shares the memory of its argument."""
    import torch

    return bool(operator.is_view) or operator is torch.ops.aten._unsafe_view.default


def is_conversion_to_number(operator: Operator) -> bool:
    """Whether this is the operator behind `tensor.item()` and `bool(tensor)`."""
    import torch

    return operator is torch.ops.aten._local_scalar_dense.default


def written_arguments(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return those of the arguments that the operator changes in place."""
    import torch

    declared = operator._schema.arguments
    names = [argument.name for argument in declared]
    given = dict(zip(names, args, strict=False)) | dict(kwargs)

    # A batch norm updates its running statistics, though its schema does not say so.
    if operator in (torch.ops.aten.native_batch_norm.default, torch.ops.aten.cudnn_batch_norm.default):
        return [given["running_mean"], given["running_var"]] if given["training"] else []
    return [given.get(argument.name) for argument in declared if argument.alias_info and argument.alias_info.is_write]


# torch: optimisers


def move_towards(tensors: list[Tensor], ends: list[Tensor], fraction: float) -> None:
    """Move each tensor, in place, this fraction of the way to its end. All are moved in one call."""
    import torch

    torch._foreach_lerp_(tensors, ends, fraction)


def divide_in_place(tensors: list[Tensor], divisor: Tensor) -> None:
    """Divide all of the tensors in one call."""
    import torch

    torch._foreach_div_(tensors, divisor)


def is_plain_fused_adam(optimizer: torch.optim.Optimizer, parameters: Sequence[Tensor]) -> bool:
    """Whether `direct_adam_step` would do all that `optimizer.step` and `zero_grad` would, as things are now."""
    import torch

    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or len(optimizer.param_groups) != 1:
        return False
    torch_module = sys.modules[torch.optim.Optimizer.__module__]
    if torch_module._global_optimizer_pre_hooks or torch_module._global_optimizer_post_hooks:
        return False
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return False
    # A learning-rate scheduler wraps `step`, for one, and a `GradScaler` leaves its scale here.
    if not vars(optimizer).keys().isdisjoint(["step", "zero_grad", "grad_scale", "found_inf"]):
        return False
    if type(optimizer).step.__globals__ is not vars(torch_module):  # Someone has patched the class.
        return False
    (group,) = optimizer.param_groups
    if not group["fused"] or group["amsgrad"] or group["differentiable"]:
        return False
    has_stepped_all = all(map(optimizer.state.get, parameters))
    return bool(parameters) and has_stepped_all and all(parameter.grad is None for parameter in group["params"])


# It takes the gradients, and a number to divide them all by in place, or None.
AdamStep: TypeAlias = "Callable[[Sequence[Tensor], Tensor | None], None]"


def direct_adam_step(optimizer: torch.optim.Optimizer, parameters: Sequence[Tensor]) -> AdamStep:
    """Return a function that steps a plain fused Adam or AdamW by calling its kernel on its present tensors.

    That skips the Python which takes most of a small step's time.
    """
    import torch

    (group,) = optimizer.param_groups
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    weights = [parameter.detach() for parameter in parameters]
    states = [optimizer.state[parameter] for parameter in parameters]
    first_moments = [state["exp_avg"] for state in states]
    second_moments = [state["exp_avg_sq"] for state in states]
    step_counts = [state["step"] for state in states]
    count_step = _step_counter(step_counts)

    def step(gradients: Sequence[Tensor], divisor: Tensor | None) -> None:
        beta1, beta2 = group["betas"]
        with inference_mode():
            count_step()
            kernel(
                weights,
                list(gradients),
                first_moments,
                second_moments,
                [],  # Only amsgrad keeps the largest second moments.
                step_counts,
                lr=group["lr"],
                beta1=beta1,
                beta2=beta2,
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=group["maximize"],
                grad_scale=divisor,
            )

    return step


def _step_counter(step_counts: list[Tensor]) -> Callable[[], None]:
    """Return a function that adds 1 to each count. On the CPU, torch would take as long as Adam's kernel."""
    import torch

    if not all(count.is_cpu for count in step_counts):
        return functools.partial(torch._foreach_add_, step_counts, 1)
    arrays = [count.numpy() for count in step_counts]

    def count_step() -> None:
        for array in arrays:
            array[()] += 1

    return count_step


# torch: modes


def inference_mode() -> AbstractContextManager[None]:
    """As `torch.inference_mode()`, in a third of the time."""
    mode: AbstractContextManager[None] = sys.modules["torch"]._C._InferenceMode(True)
    return mode


def set_script_optimization(enabled: bool) -> bool:
    """Say whether TorchScript may rewrite the scripts that this thread runs, and return the setting before."""
    # Given an argument, this getter also sets.
    was_enabled: bool = sys.modules["torch"]._C._get_graph_executor_optimize(enabled)
    return was_enabled


# Hydra


def saving_job_configs_with(
    hydra_core_utils: ModuleType, save: Callable[[Any, str, Path], None]
) -> AbstractContextManager[None]:
    """In this block, Hydra writes each file of a job's `output_subdir` with `save(config, file_name, folder)`.

    The module is passed in, since only `cli/` imports Hydra.
    """
    return temporary_attribute(hydra_core_utils, "_save_config", save)
