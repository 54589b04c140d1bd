"""The usual `TensorDictModule` or `ProbabilisticActor`, called without a TensorDict, which is a third of its time.

Only those exact forms are taken, down to the classes: anything else is called as it is. The user's
networks and distribution are still what runs, so the results are the same, bit for bit.
"""

from __future__ import annotations

from typing import Any

import torch
from tensordict import nn as tdnn
from torchrl import modules

from ...common.internals import has_hidden_options, is_hooked
from ...common.keys import Values, as_key
from ...specs.env_specs import leaves_of
from ..batches.layout import Layout
from .forward import Call

_SEQUENCES = (
    modules.ProbabilisticActor,
    modules.SafeProbabilisticTensorDictSequential,
    tdnn.ProbabilisticTensorDictSequential,
)
_SAMPLERS = (modules.SafeProbabilisticModule, tdnn.ProbabilisticTensorDictModule)
# Those that TensorDict samples with nothing but `sample` or `rsample`, and then `log_prob`.
_DISTRIBUTIONS = (torch.distributions.Categorical, torch.distributions.Normal, modules.IndependentNormal)


def direct_call(policy: Any, layout: Layout, samples: bool = True) -> Call | None:
    """Return a function that acts as the policy does, or None if the policy is not of a usual form."""
    if tdnn.skip_existing():
        return None
    return _actor_call(policy, layout) if samples and type(policy) in _SEQUENCES else _network_call(policy, layout)


def _is_plain(module: Any) -> bool:
    return not (is_hooked(module) or has_hidden_options(module))


def _network_call(network: Any, layout: Layout) -> Call | None:
    if type(network) is not tdnn.TensorDictModule or not _is_plain(network):
        return None
    reads, writes, before = list(map(as_key, network.in_keys)), list(map(as_key, network.out_keys)), layout.before
    if (
        (network.inplace, network.method, network.out_keys) != (True, None, network.out_keys_source)
        or not all(key in before and before[key].dtype != object for key in reads)
        or any(
            key in layout.row or len(key) > 1 + (key[0] in leaves_of(layout.specs).groups) or key == ("_",)
            for key in writes
        )
    ):
        return None
    function = network.module

    def call(inputs: Values) -> Values:
        result = function(*[inputs[key].clone() for key in reads])
        if not isinstance(result, tuple):
            result = [result[key if key[1:] else key[0]] for key in writes] if hasattr(result, "keys") else (result,)
        if len(result) != len(writes):
            raise ValueError(f"the policy's network returned {len(result)} values for the out_keys {network.out_keys}")
        return {key: _own(value) for key, value in zip(writes, result, strict=True)}

    return call


def _own(value: Any) -> torch.Tensor:
    return value.clone() if isinstance(value, torch.Tensor) else torch.tensor(value)


def _actor_call(policy: Any, layout: Layout) -> Call | None:
    if len(policy) != 2 or policy.return_composite or policy.partial_tolerant or policy.inplace not in (None, True):
        return None
    network, sampler = _network_call(policy[0], layout), policy[1]
    if not (
        network is not None
        and type(sampler) in _SAMPLERS
        and _is_plain(policy)
        and _is_plain(sampler)
        and set(map(as_key, sampler.in_keys)) <= set(map(as_key, policy[0].out_keys))
        and sampler.distribution_class in _DISTRIBUTIONS
        and (len(sampler.dist_sample_keys), sampler.num_samples) == (1, None)
        and isinstance(sampler.distribution_kwargs, dict)
    ):
        return None
    arguments = [(as_key(name)[-1], as_key(key)) for name, key in zip(sampler.dist_keys, sampler.in_keys, strict=True)]
    action_key = as_key(sampler.dist_sample_keys[0])
    log_prob_key = sampler.return_log_prob and as_key(sampler.log_prob_key)
    kind, constants = sampler.distribution_class, sampler.distribution_kwargs

    def call(inputs: Values) -> Values:
        outputs = network(inputs)
        distribution = kind(**{name: outputs[key] for name, key in arguments}, **constants)
        outputs[action_key] = action = distribution.rsample() if distribution.has_rsample else distribution.sample()
        if log_prob_key:
            outputs[log_prob_key] = distribution.log_prob(action)
        return outputs

    return call
