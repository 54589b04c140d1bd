"""The global random generators of Python, NumPy and torch: seeding them, saving them, and borrowing them.

Envs, policies and losses draw from these generators, and so does the user's own code. Collectors and training run
their part inside an `RngScope`, so that neither side changes what the other draws.

Torch's generators are included only where torch is already imported, and a GPU's only where CUDA is already in use.
"""

from __future__ import annotations

import importlib
import random
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from .internals.generators import NumpySnapshot, PythonSnapshot

if TYPE_CHECKING:
    from torch import Tensor


def seed_global_rngs(seed: int) -> None:
    # All three are Mersenne Twisters, so with one seed they could draw the same numbers.
    random.seed(seed)
    np.random.seed(seed + 1)
    torch = sys.modules.get("torch")
    if torch is not None:
        torch.default_generator.manual_seed(seed + 2)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed + 2)


def global_generator(name: str) -> object:
    """Return the object behind the functions of "random", "numpy" or "torch"."""
    if name == "torch":
        return importlib.import_module("torch").default_generator
    function: Any = random.seed if name == "random" else np.random.rand
    return function.__self__


def name_of_global_generator(value: object) -> str | None:
    """Undo `global_generator`. Return None for any other object."""
    if type(value).__name__ not in ("Random", "RandomState", "Generator"):
        return None
    names = ("random", "numpy", "torch") if "torch" in sys.modules else ("random", "numpy")
    return next((name for name in names if value is global_generator(name)), None)


def get_global_rng_state() -> dict[str, Any]:
    """Return the generators' states, in the form that is stored and sent between processes. It holds no tensors.

    The keys are "random" and "numpy", perhaps "torch", and perhaps "cuda", which has a state for each device.
    """
    state = {"random": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    torch = sys.modules.get("torch")
    if torch is not None:
        state["torch"] = torch.get_rng_state().numpy()
        if torch.cuda.is_initialized():
            state["cuda"] = [device_state.numpy() for device_state in torch.cuda.get_rng_state_all()]
    return state


def set_global_rng_state(state: dict[str, Any]) -> None:
    """Undo `get_global_rng_state`. The states of devices that this machine lacks are left out."""
    random.setstate(state["random"])
    np.random.set_state(state["numpy"])
    torch = sys.modules.get("torch")
    if torch is None or "torch" not in state:
        return
    torch.set_rng_state(torch.tensor(state["torch"]))
    device_states = state.get("cuda", [])[: torch.cuda.device_count()]
    for device_index, device_state in enumerate(device_states):
        torch.cuda.set_rng_state(torch.tensor(device_state), device_index)


class RngScope:
    """Inside `with`, the global generators are this scope's own. Afterwards they are as they were before.

    Each entry goes on from where the last one ended. The first starts from `state`, as `get_global_rng_state` returns
    it, or else from `seed`. A scope may be entered again inside itself.
    """

    def __init__(self, seed: int, state: dict[str, Any] | None = None) -> None:
        self._seed = seed
        self._initial_state = state
        self._inside = _Snapshot()
        self._outside = _Snapshot()
        self._can_resume = False  # It is True once `_inside` holds a state.
        self._depth = 0

    def __enter__(self) -> None:
        if self._depth == 0:
            if self._can_resume:
                self._inside.swap_in(save_into=self._outside)
            else:
                self._outside.take()
                self._start()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._outside.swap_in(save_into=self._inside)
            self._can_resume = True

    def state(self) -> dict[str, Any]:
        """Return the `state` from which a new scope would go on as this one will."""
        with self:
            return get_global_rng_state()

    def _start(self) -> None:
        if self._initial_state is None:
            seed_global_rngs(self._seed)
        else:
            set_global_rng_state(self._initial_state)


class _Snapshot:
    """Holds what `get_global_rng_state` returns, in a form that takes a tenth of the time but cannot be stored.

    A scope may be entered at every step of the envs, so that time matters.
    """

    def __init__(self) -> None:
        self._python = PythonSnapshot()
        self._numpy = NumpySnapshot()
        self._torch_cpu: Tensor | None = None
        self._torch_cuda: list[Tensor] | None = None

    def take(self) -> None:
        """Copy the present states. This moves NumPy's generator on, so the caller must then set or seed it."""
        self._python.take()
        self._numpy.take()
        torch = sys.modules.get("torch")
        if torch is not None:
            self._torch_cpu = torch.default_generator.get_state()
            if torch.cuda.is_initialized():
                self._torch_cuda = torch.cuda.get_rng_state_all()

    def swap_in(self, save_into: _Snapshot) -> None:
        """Copy the present states into another snapshot, and then set the generators to this one's."""
        save_into.take()
        self._python.restore()
        self._numpy.restore()
        if self._torch_cpu is not None:
            sys.modules["torch"].default_generator.set_state(self._torch_cpu)
        if self._torch_cuda is not None:
            sys.modules["torch"].cuda.set_rng_state_all(self._torch_cuda)
