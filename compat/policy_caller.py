"""Calling the user's policy on a step's TensorDict. The policy may have any form that TorchRL's collectors take."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, cast

import torch
from tensordict import TensorDictBase
from tensordict.nn import CudaGraphModule, TensorDictModule
from torch import nn
from torchrl import compile_with_warmup
from torchrl.envs import EnvBase
from torchrl.modules import RandomPolicy, set_exploration_modules_spec_from_env

from .rollout_options import RolloutOptions, to_device
from .torchrl_arguments import UserPolicy

# Such a policy writes its outputs to the TensorDict that it is given, or to one that it returns.
TensorDictPolicy: TypeAlias = Callable[[TensorDictBase], TensorDictBase | None]

_CPU = torch.device("cpu")


class PolicyCaller:
    """Adds an action, and the policy's other outputs, to a step's TensorDict. A `TensorDictRollout` holds one."""

    def __init__(self, policy: UserPolicy, env: EnvBase, example: TensorDictBase, options: RolloutOptions) -> None:
        """This calls the policy on a copy of `example`, which gives lazy layers their weights and shows its outputs."""
        self._env = env
        self._policy_device = options.devices.policy
        eager_policy = _as_tensordict_policy(policy, env, options.trust_policy)
        self._policy = _accelerate(eager_policy, options)
        # A compiled policy or a CUDA graph may write to the same output tensors at its next call.
        self._reuses_outputs = self._policy is not eager_policy
        self._zero_outputs = example.empty() if policy is None else self._find_zero_outputs(eager_policy, example)

    def act(self, data: TensorDictBase) -> TensorDictBase:
        inputs = to_device(data, self._policy_device)
        outputs = self._policy(inputs)
        if outputs is None:
            outputs = inputs
        elif self._reuses_outputs:
            outputs = outputs.clone()
        if outputs is data:
            return data

        env_device = self._env.device
        if env_device is None:
            env_device = _CPU
        return data.update(to_device(outputs, env_device))

    def act_randomly(self, data: TensorDictBase) -> TensorDictBase:
        """Add a random action, and zeros for the policy's other outputs, so that all batches have the same keys."""
        with_action = self._env.rand_action(data)
        missing = self._zero_outputs.exclude(*data.keys(include_nested=True, leaves_only=True))
        return with_action.update(missing.clone())

    def _find_zero_outputs(self, policy: TensorDictPolicy, example: TensorDictBase) -> TensorDictBase:
        """Return zeros for all that the policy writes besides the action."""
        inputs = to_device(example.clone(), self._policy_device)
        outputs = policy(inputs)
        if outputs is None:
            outputs = inputs
        others = outputs.exclude(*example.keys(include_nested=True, leaves_only=True), *self._env.action_keys)
        return to_device(torch.zeros_like(others), self._env.device)


def _as_tensordict_policy(policy: UserPolicy, env: EnvBase, trusted: bool | None) -> TensorDictPolicy:
    """Give the policy the env's specs where it needs them, and wrap a module that takes tensors."""
    if policy is None:
        policy = RandomPolicy(env.full_action_spec)
    elif isinstance(policy, RandomPolicy):
        policy.set_action_spec_from_env(env)
    if isinstance(policy, nn.Module):
        set_exploration_modules_spec_from_env(policy, env)
        if not trusted and not _takes_tensordict(policy):
            policy = _wrap_tensor_module(policy, env)
    return cast(TensorDictPolicy, policy)


def _takes_tensordict(module: nn.Module) -> bool:
    if hasattr(module, "in_keys"):
        return True
    first, *others = inspect.signature(module.forward).parameters.values()
    if others:
        return False
    return first.name in ("td", "tensordict") or "TensorDict" in str(first.annotation)


def _wrap_tensor_module(module: nn.Module, env: EnvBase) -> TensorDictModule:
    """The module's first results are the actions. Any others are named `output1` and so on, as in TorchRL."""
    in_keys = _in_keys_for(module, env)
    first_weight = next(module.parameters(), None)
    device = None if first_weight is None else first_weight.device
    zeros = [env.full_observation_spec[key].zero().to(device) for key in in_keys]
    with torch.no_grad():
        results = module(*zeros)

    out_keys = list(env.action_keys)
    if isinstance(results, tuple):
        num_others = len(results) - len(env.action_keys)
        out_keys += [f"output{number}" for number in range(1, num_others + 1)]
    return TensorDictModule(module, in_keys, out_keys)


def _in_keys_for(module: nn.Module, env: EnvBase) -> list[str]:
    """Each parameter of `forward` gets the observation of its name. A lone one of any name gets `observation`."""
    names = list(inspect.signature(module.forward).parameters)
    observed = env.observation_keys
    if all(name in observed for name in names):
        return names
    if len(names) == 1 and "observation" in observed:
        return ["observation"]
    raise TypeError(f"the policy takes {names}, but the env observes {observed}. Use a TensorDictModule.")


def _accelerate(policy: TensorDictPolicy, options: RolloutOptions) -> TensorDictPolicy:
    """Apply `compile_policy` and `cudagraph_policy`."""
    if options.compile_policy not in (None, False):
        policy = compile_with_warmup(policy, **_keywords_in(options.compile_policy))
    if options.cudagraph_policy not in (None, False):
        keywords = _keywords_in(options.cudagraph_policy)
        policy = CudaGraphModule(policy, in_keys=[], out_keys=[], device=options.devices.policy, **keywords)
    return policy


def _keywords_in(option: bool | Mapping[str, Any] | None) -> Mapping[str, Any]:
    return option if isinstance(option, Mapping) else {}
