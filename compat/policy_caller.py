"""Calling the user's policy on a step's TensorDict. The policy may have any form that TorchRL's collectors take."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, cast

import torch
from tensordict import TensorDictBase
from tensordict.nn import CudaGraphModule, TensorDictModule, TensorDictModuleBase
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
        return self.with_zero_outputs(self._env.rand_action(data))

    def with_zero_outputs(self, data: TensorDictBase) -> TensorDictBase:
        missing = self._zero_outputs.exclude(*data.keys(include_nested=True, leaves_only=True))
        return data.update(missing.clone())

    def _find_zero_outputs(self, policy: TensorDictPolicy, example: TensorDictBase) -> TensorDictBase:
        """Return zeros for all that the policy writes besides the action."""
        inputs = to_device(example.clone(), self._policy_device)
        outputs = policy(inputs)
        if outputs is None:
            outputs = inputs
        others = outputs.exclude(*example.keys(include_nested=True, leaves_only=True), *self._env.action_keys)
        return to_device(torch.zeros_like(others), self._env.device)


def _as_tensordict_policy(policy: UserPolicy, env: EnvBase, trusted: bool | None) -> TensorDictPolicy:
    """Give the policy the env's specs where it needs them, and wrap one that takes tensors."""
    if policy is None:
        policy = RandomPolicy(env.full_action_spec)
    elif isinstance(policy, RandomPolicy):
        policy.set_action_spec_from_env(env)
    if isinstance(policy, nn.Module):
        set_exploration_modules_spec_from_env(policy, env)
    if not trusted and not _takes_tensordict(policy, env):
        policy = _wrap_tensor_policy(policy, env)
    return cast(TensorDictPolicy, policy)


def _takes_tensordict(policy: UserPolicy, env: EnvBase) -> bool:
    if isinstance(policy, TensorDictModuleBase) or hasattr(policy, "in_keys"):
        return True
    if not isinstance(policy, nn.Module):
        return not _observations_named_by(policy, env)
    if type(policy).__name__ == "OptimizedModule":  # `torch.compile` has hidden its parameters.
        return True
    first, *others = _parameters_of(policy)
    if others:
        return False
    return first.name in ("td", "tensordict") or "TensorDict" in str(first.annotation)


def _parameters_of(policy: UserPolicy) -> list[inspect.Parameter]:
    function = policy.forward if isinstance(policy, nn.Module) else policy
    return list(inspect.signature(function).parameters.values())


def _observations_named_by(policy: UserPolicy, env: EnvBase) -> list[str]:
    """Return the parameters that have an observation's name. If the policy needs any other, return none."""
    names = []
    for parameter in _parameters_of(policy):
        if parameter.name in env.full_observation_spec.keys():  # noqa: SIM118 (`in` asks a spec for a value)
            names.append(parameter.name)
        elif parameter.default is parameter.empty:
            return []
    return names


def _wrap_tensor_policy(policy: UserPolicy, env: EnvBase) -> TensorDictModule:
    """The policy's first results are the actions. Any others are named `output1` and so on, as in TorchRL."""
    in_keys = _in_keys_for(policy, env)
    first_weight = next(policy.parameters(), None) if isinstance(policy, nn.Module) else None
    device = None if first_weight is None else first_weight.device
    zeros = [env.full_observation_spec[key].zero().to(device) for key in in_keys]
    with torch.no_grad():
        results = policy(*zeros)

    out_keys = list(env.action_keys)
    if isinstance(results, tuple):
        num_others = len(results) - len(env.action_keys)
        out_keys += [f"output{number}" for number in range(1, num_others + 1)]
    return TensorDictModule(policy, in_keys, out_keys)


def _in_keys_for(policy: UserPolicy, env: EnvBase) -> list[str]:
    """Each parameter gets the observation of its name. A module's lone one of any name gets `observation`."""
    in_keys = _observations_named_by(policy, env)
    if in_keys:
        return in_keys
    names = [parameter.name for parameter in _parameters_of(policy)]
    observed = env.observation_keys
    if len(names) == 1 and "observation" in observed:
        return ["observation"]
    raise TypeError(f"the policy takes {names}, but the env observes {observed}. Use a TensorDictModule.")


def _accelerate(policy: TensorDictPolicy, options: RolloutOptions) -> TensorDictPolicy:
    """Apply `compile_policy` and `cudagraph_policy`."""
    if options.compile_policy not in (None, False):
        policy = compile_with_warmup(policy, **keywords_in(options.compile_policy))
    if options.cudagraph_policy not in (None, False):
        keywords = keywords_in(options.cudagraph_policy)
        policy = CudaGraphModule(policy, in_keys=[], out_keys=[], device=options.devices.policy, **keywords)
    return policy


def keywords_in(option: bool | Mapping[str, Any] | None) -> Mapping[str, Any]:
    return option if isinstance(option, Mapping) else {}
