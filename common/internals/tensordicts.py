"""TensorDict and TorchRL. This imports neither, since workers that have no torch use it too."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from ..temporary import temporary_attribute

if TYPE_CHECKING:
    import torch
    from tensordict import TensorDict
    from tensordict.nn import TensorDictModuleBase
    from torchrl.envs import EnvBase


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
