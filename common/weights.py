"""Reading and loading a module's weights, by name. Its weights are its parameters and its buffers."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from .migrations.weights import upgrade_weights

_MAX_NAMES_IN_ERROR = 5


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    """Return the tensors themselves, not copies. A tensor that has several names is listed under each."""
    # These are nn.Module's own methods, since TorchRL's losses override them to hide their target networks.
    weights: dict[str, Tensor] = dict(nn.Module.named_parameters(module, remove_duplicate=False))
    weights.update(nn.Module.named_buffers(module, remove_duplicate=False))
    return weights


def load_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Copy weights, which an earlier release may have stored, into the module's own tensors.

    Raises:
        ValueError: A name or a shape differs. The module is then left as it was.
    """
    current = weights_of(module)
    given = upgrade_weights(weights, current)
    mismatches = _mismatched_names(current, given)
    if mismatches:
        names = ", ".join(mismatches[:_MAX_NAMES_IN_ERROR])
        raise ValueError(f"these weights do not fit the policy: they differ in {names}")
    with torch.no_grad():
        for name, tensor in current.items():
            tensor.copy_(given[name])


def _mismatched_names(current: Mapping[str, Tensor], given: Mapping[str, Tensor]) -> list[str]:
    missing_or_reshaped = [name for name in current if name not in given or given[name].shape != current[name].shape]
    unexpected = [name for name in given if name not in current]
    return missing_or_reshaped + unexpected


def upgrade_on_loading(module: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Upgrade a `state_dict` in place. A module with a buffer that an earlier release lacked has this as a pre-hook."""
    buffers = dict(module.named_buffers(prefix.removesuffix(".")))
    state_dict.update(upgrade_weights(state_dict, buffers))
