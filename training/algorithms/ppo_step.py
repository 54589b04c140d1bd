"""PPO's `accumulation` and `mixed_precision`, which change how its loss is run on a minibatch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.objectives import ClipPPOLoss, LossModule

from ...common.keys import Values, as_key, nest
from ...policies.networks.body import sharing_features
from ...policies.networks.heads import LOG_PROB
from ..compiled.gradients import LossPart
from .minibatches import any_tensor, split_by_size


def run_in_parts(
    loss: LossModule, minibatch: TensorDictBase, *, accumulation: int, mixed_precision: bool
) -> Iterator[LossPart]:
    """Run the loss on `accumulation` parts of the minibatch in turn, perhaps in bfloat16, for a `LossStep`."""
    device = next(loss.parameters()).device
    parts = minibatch.chunk(accumulation) if accumulation > 1 else [minibatch]
    for part in parts:
        with _sharing_features(loss), _autocast(device, mixed_precision):
            outputs = loss(part)
        yield LossPart(outputs, fraction=len(part) / len(minibatch))


def _sharing_features(loss: LossModule) -> AbstractContextManager[None]:
    """The actor and the critic share one pass through the encoders, unless a user's loss might act in between."""
    if type(loss) is ClipPPOLoss:
        return sharing_features()
    return contextlib.nullcontext()


@torch.no_grad()
def with_rounded_log_probs(
    samples: Values, actor: TensorDictModuleBase, loss: LossModule, minibatch_size: int, batch_dims: int
) -> Values:
    """Give the collected log-probabilities the rounding of mixed precision, or that alone would move PPO's ratios."""
    errors = []
    for minibatch in split_by_size(samples, minibatch_size):
        like = any_tensor(minibatch)
        data = TensorDict(nest(minibatch), like.shape[:batch_dims])
        action = data[loss.tensor_keys.action]
        with _autocast(like.device, enabled=True):
            rounded = _log_prob(actor, data, action)
        with _autocast(like.device, enabled=False):
            exact = _log_prob(actor, data, action)
        errors.append(rounded - exact)

    key = as_key(getattr(loss.tensor_keys, "sample_log_prob", LOG_PROB))
    if key not in samples:
        return samples
    return samples | {key: samples[key] + torch.cat(errors).view_as(samples[key])}


def _log_prob(actor: TensorDictModuleBase, data: TensorDictBase, action: Tensor) -> Tensor:
    log_prob: Tensor = actor.get_dist(data.copy()).log_prob(action)
    return log_prob.float()


def _autocast(device: torch.device, enabled: bool) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)
