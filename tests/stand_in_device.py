"""A device that is the CPU in disguise. As a card does, it refuses `.numpy()` and operations on mixed devices.

As a CUDA graph does, its graph runs no Python at a replay, which writes to the same tensors.

Importing this changes torch for good, so it is for a process of its own.
"""

import contextlib
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("standin")
torch.standin.synchronize = lambda *_: None
torch.standin.get_amp_supported_dtype = lambda: [torch.bfloat16]
DEVICE, aten = torch.device("standin:0"), torch.ops.aten
uploads = []  # the bytes of each copy from the CPU
_CROSSING = (aten.copy_, aten._to_copy, aten.index, aten.index_put_, aten._index_put_impl_)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        form = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        self = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=DEVICE, **form)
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
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        on_cpu = [
            t for t in tree_leaves([args, kwargs]) if isinstance(t, torch.Tensor) and not isinstance(t, cls) and t.ndim
        ]
        assert not on_cpu or function.overloadpacket in _CROSSING, f"{function} mixes devices"
        if function is aten.copy_.default:
            uploads.extend(tensor.nbytes for tensor in on_cpu if tensor is args[1])
        leaves = kwargs.get("device") == torch.device("cpu")
        kwargs |= {"device": torch.device("cpu")} if "device" in kwargs else {}
        given = {id(t.held): t for t in tree_leaves([args, kwargs]) if isinstance(t, cls)}
        held, options = tree_map_only(cls, lambda t: t.held, (args, kwargs))
        result = function(*held, **options)
        waits = leaves or function is aten._local_scalar_dense.default
        if waits and Graph.sync_debug_mode:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        if Graph.capturing is not None and not function.is_view:
            if on_cpu or waits:
                raise RuntimeError("operation not permitted when stream is capturing")
            Graph.capturing.operations.append((function, held, options, result))
        if leaves or (function is aten.copy_.default and not isinstance(args[0], cls)):
            return result
        with torch.inference_mode(args[0].is_inference() if function.is_view else torch.is_inference_mode_enabled()):
            return tree_map_only(torch.Tensor, lambda t: given[id(t)] if id(t) in given else cls(t), result)


class Graph:
    capturing, captures, replays, sync_debug_mode = None, 0, 0, 0

    def __init__(self):
        self.operations = []

    @torch.inference_mode()
    def replay(self):
        Graph.replays += 1
        for function, args, kwargs, result in self.operations:
            for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor):
                    old.copy_(new)


@contextlib.contextmanager
def _capture(graph, stream):
    Graph.capturing, Graph.captures = graph, Graph.captures + 1
    try:
        with torch.random.fork_rng([]):
            yield
    finally:
        Graph.capturing = None


torch.standin.CUDAGraph, torch.standin.graph = Graph, _capture
torch.standin.device = torch.standin.stream = contextlib.nullcontext
torch.standin.Stream = torch.standin.current_stream = object
torch.standin.get_sync_debug_mode = lambda: Graph.sync_debug_mode
torch.standin.set_sync_debug_mode = lambda mode: setattr(Graph, "sync_debug_mode", mode)


def _factory(function):
    return lambda *args, **kwargs: OnDevice(function(*args, **kwargs | {"device": "cpu", "pin_memory": False}))


_library = torch.library.Library("aten", "IMPL")
for _name, _function in [
    ("empty.memory_format", aten.empty.memory_format),
    ("empty_strided", aten.empty_strided.default),
]:
    _library.impl(_name, _factory(_function), "PrivateUse1")
for _function in (aten.arange.default, aten.arange.start, aten.arange.start_step):
    _library.impl(_function, _factory(_function), "PrivateUse1")


def _copy(source, target, non_blocking=False):
    """`torch.tensor(..., device=...)` comes here, past the subclass."""
    getattr(target, "held", target).copy_(getattr(source, "held", source))
    return target


_library.impl("_copy_from", _copy, "PrivateUse1")
