"""What a collector does to a policy between batches: building it, copying weights into it, saving and loading it."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import nn

from ..common.weights import weights_of
from ..specs import EnvSpecs
from .torchrl_arguments import UserPolicy

GivenWeights: TypeAlias = nn.Module | TensorDictBase | Mapping[str, Any]


def read_weights_update(
    sources: Mapping[str, GivenWeights | None], model_id: str | None, weights_dict: Mapping[str, GivenWeights] | None
) -> GivenWeights | None:
    """Return the weights that `update_policy_weights_` was given, under any of the names in `sources` or by model."""
    given = {name: source for name, source in sources.items() if source is not None}
    if model_id not in (None, "policy"):
        raise NotImplementedError(f"rollspec.compat updates only the policy, not model_id={model_id!r}")
    if weights_dict:
        if set(weights_dict) != {"policy"}:
            raise NotImplementedError(
                f"rollspec.compat updates only the policy, and weights_dict has {[*weights_dict]}"
            )
        given["weights_dict"] = weights_dict["policy"]
    if len(given) > 1:
        raise ValueError(f"give only one of {' and '.join(given)}")
    return next(iter(given.values()), None)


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
    named: dict[str, Any] = {}
    for name, value in source.items():
        if not isinstance(name, str):
            raise NotImplementedError("rollspec.compat does not support weights by worker. Give each a policy_factory.")
        if isinstance(value, nn.Module | TensorDictBase | Mapping) and not name.endswith("_extra_state"):
            named |= {f"{name}.{inner_name}": tensor for inner_name, tensor in _by_name(value).items()}
        else:
            named[name] = torch.as_tensor(value) if isinstance(value, np.ndarray) else value
    return named


def announce_new_weights(policy: UserPolicy) -> None:
    """Tell the modules that keep something computed from the weights, such as a transformer's cache."""
    if isinstance(policy, nn.Module):
        for module in policy.modules():
            hook = getattr(module, "mark_weight_update", None)
            if callable(hook):
                hook()


def policy_state(policy: UserPolicy) -> dict[str, Any]:
    """Return the policy's part of a collector's `state_dict`, which is empty unless the policy is a module."""
    if not isinstance(policy, nn.Module):
        return {}
    return {"policy_state_dict": copy.deepcopy(policy.state_dict())}


def load_policy_state(policy: UserPolicy, state: Mapping[str, Any], **kwargs: Any) -> None:
    if "policy_state_dict" in state:
        policy.load_state_dict(state["policy_state_dict"], **kwargs)
        announce_new_weights(policy)
