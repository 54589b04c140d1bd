"""The usual `ProbabilisticActor`, called without a TensorDict, whose upkeep is a third of its time.

Only that exact form is taken, down to the classes: anything else is called as it is. The user's
networks and distribution are still what runs, so the results are the same, bit for bit.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from tensordict import nn as tdnn
from torchrl import modules

from ..specs.leaves import Key
from .layout import Layout, as_key

_SEQUENCES = (
    modules.ProbabilisticActor,
    modules.SafeProbabilisticTensorDictSequential,
    tdnn.ProbabilisticTensorDictSequential,
)
_SAMPLERS = (modules.SafeProbabilisticModule, tdnn.ProbabilisticTensorDictModule)
# Those that TensorDict samples with nothing but `sample` or `rsample`, and then `log_prob`.
_DISTRIBUTIONS = (torch.distributions.Categorical, torch.distributions.Normal, modules.IndependentNormal)


def _is_usual(policy: Any, layout: Layout) -> bool:
    if type(policy) not in _SEQUENCES or len(policy) != 2 or policy.return_composite or policy.partial_tolerant:
        return False
    network, sampler = policy[0], policy[1]
    if type(network) is not tdnn.TensorDictModule or type(sampler) not in _SAMPLERS:
        return False
    tensors = {key for key, field in layout.before.items() if field.dtype != object}
    written = set(map(as_key, network.out_keys))
    return (
        not any(m._forward_hooks or m._forward_pre_hooks or "forward" in vars(m) for m in (policy, network, sampler))
        and not (policy._select_before_return or tdnn.skip_existing())
        and (policy.inplace, network.inplace, network.method, network._kwargs)
        in [(None, True, None, None), (True, True, None, None)]
        and network.out_keys == network.out_keys_source
        and set(map(as_key, network.in_keys)) <= tensors
        and set(map(as_key, sampler.in_keys)) <= written
        and not any(key in tensors or len(key) > 1 or key == ("_",) for key in written)
        and sampler.distribution_class in _DISTRIBUTIONS
        and (len(sampler.dist_sample_keys), sampler.num_samples, sampler._generator) == (1, None, None)
        and isinstance(sampler.distribution_kwargs, dict)
    )


def direct_call(policy: Any, layout: Layout) -> Callable[[dict[Key, Any]], dict[Key, Any]] | None:
    """Return a function that samples as the policy does, or None if the policy is not of the usual form."""
    if not _is_usual(policy, layout):
        return None
    network, sampler = policy[0], policy[1]
    reads, writes = list(map(as_key, network.in_keys)), list(map(as_key, network.out_keys))
    arguments = [(as_key(name)[-1], as_key(key)) for name, key in zip(sampler.dist_keys, sampler.in_keys, strict=True)]
    action_key, log_prob_key = (
        as_key(sampler.dist_sample_keys[0]),
        sampler.return_log_prob and as_key(sampler.log_prob_key),
    )
    function, kind, constants = network.module, sampler.distribution_class, sampler.distribution_kwargs

    def act(inputs: dict[Key, Any]) -> dict[Key, Any]:
        result = function(*[inputs[key].clone() for key in reads])
        if not isinstance(result, tuple):
            result = (result,) if isinstance(result, torch.Tensor) else [result[key[0]] for key in writes]
        if len(result) != len(writes):
            raise ValueError(f"the policy's network returned {len(result)} values for the out_keys {network.out_keys}")
        outputs = {key: value.clone() for key, value in zip(writes, result, strict=True)}
        distribution = kind(**{name: outputs[key] for name, key in arguments}, **constants)
        outputs[action_key] = action = distribution.rsample() if distribution.has_rsample else distribution.sample()
        if log_prob_key:
            outputs[log_prob_key] = distribution.log_prob(action)
        return outputs

    return act
