"""What a collector does to a policy between batches: building it, copying weights into it, saving and loading it."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from tensordict import TensorDictBase
from torch import nn

from ..common.weights import weights_of
from ..specs import EnvSpecs
from .torchrl_arguments import UserPolicy

GivenWeights: TypeAlias = nn.Module | TensorDictBase | Mapping[str, Any]


def call_policy_factory(factory: Callable[..., UserPolicy], get_specs: Callable[[], EnvSpecs]) -> UserPolicy:
    """Call a `policy_factory`. TorchRL's take no argument, and one that needs an argument is given the specs."""
    for parameter in inspect.signature(factory).parameters.values():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.default is parameter.empty and not is_variadic:
            return factory(get_specs())
    return factory()


@torch.no_grad()
def copy_weights(policy: UserPolicy, source: GivenWeights | None) -> None:
    """Copy into the policy the weights of a module, a TensorDict or a state dict, which may hold only some of them."""
    if source is None or source is policy:
        return
    if not isinstance(policy, nn.Module):
        raise ValueError("there is no policy with weights to update")

    own = weights_of(policy)
    own_addresses = {tensor.data_ptr() for tensor in own.values()}
    for name, tensor in _by_name(source).items():
        # TorchRL's trainers pass a part of the policy itself, whose tensors have other names there.
        if not isinstance(tensor, torch.Tensor) or tensor.data_ptr() in own_addresses:
            continue
        if name not in own or own[name].shape != tensor.shape:
            raise ValueError(f"these weights do not fit the policy: they differ in {name}")
        own[name].copy_(tensor)


def _by_name(source: GivenWeights) -> Mapping[str, Any]:
    if isinstance(source, nn.Module):
        return weights_of(source)
    if isinstance(source, TensorDictBase):
        return dict(source.flatten_keys(".").items())
    return source


def policy_state(policy: UserPolicy) -> dict[str, Any]:
    """Return the policy's part of a collector's `state_dict`, which is empty unless the policy is a module."""
    if not isinstance(policy, nn.Module):
        return {}
    return {"policy_state_dict": copy.deepcopy(policy.state_dict())}


def load_policy_state(policy: UserPolicy, state: Mapping[str, Any], **kwargs: Any) -> None:
    if "policy_state_dict" in state:
        policy.load_state_dict(state["policy_state_dict"], **kwargs)
