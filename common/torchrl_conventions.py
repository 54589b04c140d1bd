"""How TorchRL ends episodes, resets a part of a batched env, and declares a policy's state.

These are for all code that steps a TorchRL env or carries a policy's state itself, in place of TorchRL's collector.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from .keys import Key, as_key

if TYPE_CHECKING:
    from tensordict import TensorDictBase
    from torchrl.envs import EnvBase, TensorDictPrimer


def outermost_flag_keys(env: EnvBase, name: str) -> list[Key]:
    """Return the least deeply nested keys of the flag `name`, which is "done", "terminated" or "truncated".

    An env with several agents may have flags at several depths. The outermost ones decide when TorchRL resets it.
    """
    keys = [as_key(key) for key in env.done_keys]
    depth = min(len(key) for key in keys)
    return [key for key in keys if len(key) == depth and key[-1] == name]


def mark_for_reset(env: EnvBase, data: TensorDictBase, mask: torch.Tensor) -> None:
    """Write the flags with which `env.reset(data)` resets only where `mask`, of the env's batch size, is true."""
    for reset_key, done_keys in zip(env.reset_keys, env.done_keys_groups, strict=True):
        flags = torch.zeros_like(data[done_keys[0]])
        flags[mask] = True
        data[reset_key] = flags


def primers_of(policy: object) -> list[TensorDictPrimer]:
    """Return the transforms with which the policy's modules declare their recurrent state."""
    if not isinstance(policy, torch.nn.Module):
        return []
    # A worker that runs only a built-in network never gets here, and so need not import TorchRL.
    from torchrl.envs import Compose
    from torchrl.modules import get_primers_from_module

    found = get_primers_from_module(policy, warn=False)
    if found is None:
        return []
    if isinstance(found, Compose):
        return list(found.transforms)
    return [found]
