"""The forms of policy that TorchRL's collectors take, as a module that reads and writes a TensorDict."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import CudaGraphModule, TensorDictModule
from torchrl import compile_with_warmup
from torchrl.envs import EnvBase
from torchrl.modules import RandomPolicy, set_exploration_modules_spec_from_env

from ..common.weights import weights_of
from ..specs import EnvSpecs


def from_factory(factory: Callable[..., Any], specs: Callable[[], EnvSpecs]) -> Any:
    """One that needs an argument is given the specs."""
    parameters = inspect.signature(factory).parameters.values()
    needs = any(p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)
    return factory(specs()) if needs else factory()


def adapted(policy: Any, env: EnvBase, trusted: bool | None) -> Any:
    if policy is None:
        return RandomPolicy(env.full_action_spec)
    if isinstance(policy, RandomPolicy):
        policy.set_action_spec_from_env(env)
    if not isinstance(policy, torch.nn.Module):
        return policy
    set_exploration_modules_spec_from_env(policy, env)
    if trusted or hasattr(policy, "in_keys"):
        return policy
    parameters, observed = inspect.signature(policy.forward).parameters, env.observation_keys
    (name, first), *others = parameters.items()
    if not others and (name in ("td", "tensordict") or "TensorDict" in str(first.annotation)):
        return policy
    if not set(parameters) <= set(observed) and (others or "observation" not in observed):
        raise TypeError(
            f"the policy takes {list(parameters)}, but the env observes {observed}. Use a TensorDictModule."
        )
    in_keys = list(parameters) if set(parameters) <= set(observed) else ["observation"]
    with torch.no_grad():
        device = next((tensor.device for tensor in policy.parameters()), None)
        result = policy(*(env.full_observation_spec[key].zero().to(device) for key in in_keys))
    extra = len(result) - len(env.action_keys) if isinstance(result, tuple) else 0
    return TensorDictModule(policy, in_keys, [*env.action_keys, *(f"output{number + 1}" for number in range(extra))])


def accelerated(policy: Any, compiled: Any, graphed: Any, device: torch.device | None) -> Any:
    """Each of the two is a flag, or a mapping of options."""
    if compiled not in (None, False):
        policy = compile_with_warmup(policy, **(compiled if isinstance(compiled, Mapping) else {}))
    if graphed not in (None, False):
        options = graphed if isinstance(graphed, Mapping) else {}
        policy = CudaGraphModule(policy, in_keys=[], out_keys=[], device=device, **options)
    return policy


@torch.no_grad()
def copy_weights(policy: Any, source: Any) -> None:
    """From a module, a TensorDict or a state dict, which may hold only a part of the policy."""
    if source is policy or source is None:
        return
    if not isinstance(policy, torch.nn.Module):
        raise ValueError("there is no policy with weights to update")
    if isinstance(source, torch.nn.Module):
        source = weights_of(source)
    elif isinstance(source, TensorDictBase):
        source = dict(source.flatten_keys(".").items())
    own = weights_of(policy)
    shared = {tensor.data_ptr() for tensor in own.values()}
    for name, tensor in source.items():
        if isinstance(tensor, torch.Tensor) and tensor.data_ptr() not in shared:
            if name not in own or own[name].shape != tensor.shape:
                raise ValueError(f"these weights do not fit the policy: they differ in {name}")
            own[name].copy_(tensor)
