"""A torch device that computes on the CPU but is as strict as a GPU, so that the GPU's code is tested without one.

Like a GPU, it refuses `.numpy()` and operations on tensors of two devices. Like a CUDA graph, its `Graph` runs no
Python of the captured function, and always writes to the same tensors.

Importing this module changes torch for good, so only a process of its own may do that.
"""

import contextlib
import warnings
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("standin")

DEVICE = torch.device("standin:0")
CPU = torch.device("cpu")
aten = torch.ops.aten
_MAY_MIX_DEVICES = (aten.copy_, aten._to_copy, aten.index, aten.index_put_, aten._index_put_impl_)

uploads = []  # This has the number of bytes of each copy from the CPU to the device.


class OnDevice(torch.Tensor):
    """A tensor on the device. Its numbers are in `held`, which is an ordinary tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        self = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=DEVICE, **layout)
        self.held = held
        return self

    def untyped_storage(self):
        return self.held.untyped_storage()

    def data_ptr(self):
        return self.held.data_ptr()

    def numpy(self, force=False):
        assert force, "numpy() of a tensor on the device"
        return self.held.numpy(force=True).copy()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run_operator(operator, args, dict(kwargs or {}))


def _run_operator(operator, args, kwargs):
    tensors = [leaf for leaf in tree_leaves([args, kwargs]) if isinstance(leaf, torch.Tensor)]
    # As on a GPU, a tensor of one number may be on the CPU.
    on_cpu = [tensor for tensor in tensors if not isinstance(tensor, OnDevice) and tensor.ndim > 0]
    assert not on_cpu or operator.overloadpacket in _MAY_MIX_DEVICES, f"{operator} mixes devices"
    is_copy = operator is aten.copy_.default
    if is_copy:
        source = args[1]
        uploads.extend(tensor.nbytes for tensor in on_cpu if tensor is source)

    goes_to_cpu = kwargs.get("device") == CPU
    if "device" in kwargs:
        kwargs["device"] = CPU
    held_args, held_kwargs = tree_map_only(OnDevice, lambda tensor: tensor.held, (args, kwargs))
    result = operator(*held_args, **held_kwargs)

    synchronizes = goes_to_cpu or operator is aten._local_scalar_dense.default
    if synchronizes and Graph.sync_debug_mode:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
    if Graph.capturing is not None and not operator.is_view:
        if on_cpu or synchronizes:
            raise RuntimeError("operation not permitted when stream is capturing")
        Graph.capturing.kernels.append(_Kernel(operator, held_args, held_kwargs, result))

    if goes_to_cpu or (is_copy and not isinstance(args[0], OnDevice)):
        return result
    # A view belongs to inference mode if its base does, whichever mode is in force.
    in_inference_mode = args[0].is_inference() if operator.is_view else torch.is_inference_mode_enabled()
    with torch.inference_mode(in_inference_mode):
        return _put_on_device(result, tensors)


def _put_on_device(result, arguments):
    """An operator that works in place returns its argument, which must then be the very same object."""
    wrappers = {id(tensor.held): tensor for tensor in arguments if isinstance(tensor, OnDevice)}

    def wrap(tensor):
        if id(tensor) in wrappers:
            return wrappers[id(tensor)]
        return OnDevice(tensor)

    return tree_map_only(torch.Tensor, wrap, result)


class _Kernel(NamedTuple):
    """One captured call, on the tensors that the device's hold."""

    operator: Any
    args: tuple
    kwargs: dict
    result: Any


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`. The class's own attributes are the state of the whole device."""

    capturing = None  # This is the graph that is being captured, if any is.
    sync_debug_mode = 0
    captures = 0
    replays = 0

    def __init__(self):
        self.kernels = []

    @torch.inference_mode()
    def replay(self):
        Graph.replays += 1
        for kernel in self.kernels:
            result = kernel.operator(*kernel.args, **kernel.kwargs)
            for captured, new in zip(tree_leaves(kernel.result), tree_leaves(result), strict=True):
                if isinstance(captured, torch.Tensor):
                    captured.copy_(new)


@contextlib.contextmanager
def _capture(graph, stream, capture_error_mode="global"):
    assert capture_error_mode == "thread_local", "another thread that uses the device would spoil this capture"
    Graph.capturing = graph
    Graph.captures += 1
    try:
        with torch.random.fork_rng([]):  # A real capture runs no kernel, and so draws nothing.
            yield
    finally:
        Graph.capturing = None


def _set_sync_debug_mode(mode):
    Graph.sync_debug_mode = mode


# These are the parts of `torch.cuda` that rollspec uses.
torch.standin.synchronize = lambda *_: None
torch.standin.get_amp_supported_dtype = lambda: [torch.bfloat16]
torch.standin.CUDAGraph = Graph
torch.standin.graph = _capture
torch.standin.device = contextlib.nullcontext
torch.standin.stream = contextlib.nullcontext
torch.standin.Stream = object
torch.standin.current_stream = object
torch.standin.get_sync_debug_mode = lambda: Graph.sync_debug_mode
torch.standin.set_sync_debug_mode = _set_sync_debug_mode


def _making_on_device(operator):
    def make(*args, **kwargs):
        cpu_kwargs = kwargs | {"device": "cpu", "pin_memory": False}
        return OnDevice(operator(*args, **cpu_kwargs))

    return make


def _copy_from(source, target, non_blocking=False):
    """`torch.tensor(..., device=...)` comes here, and not to `OnDevice.__torch_dispatch__`."""
    held_source = getattr(source, "held", source)
    held_target = getattr(target, "held", target)
    held_target.copy_(held_source)
    return target


# These operators take no tensor of the device's, so they must be registered for it.
_FACTORIES = [
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
]
_library = torch.library.Library("aten", "IMPL")
for _factory in _FACTORIES:
    _library.impl(_factory, _making_on_device(_factory), "PrivateUse1")
_library.impl("_copy_from", _copy_from, "PrivateUse1")
