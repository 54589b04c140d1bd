"""Calls TorchRL's usual `TensorDictModule` or `ProbabilisticActor` without a TensorDict, saving a third of the time.

Only those exact forms are taken, down to their classes. The user's network and distribution are still what runs, so the
results are the same, bit for bit.
"""

from __future__ import annotations

from typing import Any

import torch
from tensordict import nn as tensordict_nn
from torchrl import modules

from ...common.internals.modules import is_hooked
from ...common.internals.tensordicts import has_hidden_options
from ...common.keys import Key, Values, as_key
from ...policies.interface import PolicyFn
from ..batches.layout import Layout

_ACTOR_CLASSES = (
    modules.ProbabilisticActor,
    modules.SafeProbabilisticTensorDictSequential,
    tensordict_nn.ProbabilisticTensorDictSequential,
)
_SAMPLER_CLASSES = (modules.SafeProbabilisticModule, tensordict_nn.ProbabilisticTensorDictModule)
# TensorDict samples from these with nothing but `sample` or `rsample`, and then `log_prob`.
_DISTRIBUTIONS = (torch.distributions.Categorical, torch.distributions.Normal, modules.IndependentNormal)


def direct_policy_fn(policy: Any, layout: Layout, samples: bool = True) -> PolicyFn | None:
    """Return a function that acts as the policy does, or None if the policy is not of a usual form.

    An actor is taken only if it `samples` its actions.
    """
    if tensordict_nn.skip_existing():
        return None
    if samples and _is_usual_actor(policy, layout):
        return _actor_fn(policy)
    if _is_usual_network(policy, layout):
        return _network_fn(policy)
    return None


def _is_unmodified(module: torch.nn.Module) -> bool:
    return not is_hooked(module) and not has_hidden_options(module)


def _is_usual_network(network: Any, layout: Layout) -> bool:
    """Whether it is a `TensorDictModule` that reads numbers of the observation, and writes new keys of its own."""
    if type(network) is not tensordict_nn.TensorDictModule or not _is_unmodified(network):
        return False
    if network.inplace is not True or network.method is not None or network.out_keys != network.out_keys_source:
        return False

    def is_observed_number(key: Key) -> bool:
        return key in layout.before and layout.before[key].dtype != object

    def is_new_key(key: Key) -> bool:
        deepest = 2 if key[0] in layout.groups else 1
        # TensorDict discards what is written to "_".
        return key not in layout.row and len(key) <= deepest and key != ("_",)

    reads = map(as_key, network.in_keys)
    writes = map(as_key, network.out_keys)
    return all(map(is_observed_number, reads)) and all(map(is_new_key, writes))


def _is_usual_actor(policy: Any, layout: Layout) -> bool:
    """Whether it is a usual network, followed by one sample from a distribution of that network's outputs."""
    if type(policy) not in _ACTOR_CLASSES or len(policy) != 2 or not _is_unmodified(policy):
        return False
    if policy.return_composite or policy.partial_tolerant or policy.inplace not in (None, True):
        return False
    network, sampler = policy[0], policy[1]
    return (
        _is_usual_network(network, layout)
        and type(sampler) in _SAMPLER_CLASSES
        and _is_unmodified(sampler)
        and set(map(as_key, sampler.in_keys)) <= set(map(as_key, network.out_keys))
        and sampler.distribution_class in _DISTRIBUTIONS
        and isinstance(sampler.distribution_kwargs, dict)
        and len(sampler.dist_sample_keys) == 1
        and sampler.num_samples is None
    )


def _network_fn(network: tensordict_nn.TensorDictModule) -> PolicyFn:
    module = network.module
    in_keys = [as_key(key) for key in network.in_keys]
    out_keys = [as_key(key) for key in network.out_keys]

    def call_network(inputs: Values) -> Values:
        # Both sides are copied: the module may change its inputs, and may return a buffer that it writes again.
        result = module(*[inputs[key].clone() for key in in_keys])
        if isinstance(result, tuple):
            results = result
        elif hasattr(result, "keys"):
            results = tuple(result[key] for key in network.out_keys)
        else:
            results = (result,)
        if len(results) != len(out_keys):
            raise ValueError(f"the policy's network returned {len(results)} values for the out_keys {network.out_keys}")
        return {key: _copy_as_tensor(value) for key, value in zip(out_keys, results, strict=True)}

    return call_network


def _copy_as_tensor(value: Any) -> torch.Tensor:
    return value.clone() if isinstance(value, torch.Tensor) else torch.tensor(value)


def _actor_fn(actor: tensordict_nn.ProbabilisticTensorDictSequential) -> PolicyFn:
    call_network = _network_fn(actor[0])
    sampler = actor[1]
    distribution_class = sampler.distribution_class
    constants = sampler.distribution_kwargs
    argument_keys = {
        as_key(name)[-1]: as_key(key) for name, key in zip(sampler.dist_keys, sampler.in_keys, strict=True)
    }
    action_key = as_key(sampler.dist_sample_keys[0])
    log_prob_key = as_key(sampler.log_prob_key) if sampler.return_log_prob else None

    def call_actor(inputs: Values) -> Values:
        outputs = call_network(inputs)
        arguments = {name: outputs[key] for name, key in argument_keys.items()}
        distribution = distribution_class(**arguments, **constants)
        action = distribution.rsample() if distribution.has_rsample else distribution.sample()
        outputs[action_key] = action
        if log_prob_key is not None:
            outputs[log_prob_key] = distribution.log_prob(action)
        return outputs

    return call_actor
