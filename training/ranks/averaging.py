"""Making one gradient, and one set of statistics, out of every rank's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...common.keys import Values
from ...policies.networks.normalizer import Normalizer
from .ranks import Ranks


class Averages(NamedTuple):
    """Of one step. The gradients go by the index of their parameter."""

    gradients: dict[int, Tensor]
    metrics: Values


@torch.no_grad()
def average_step(
    ranks: Ranks, parameters: Sequence[Tensor], gradients: Mapping[int, Tensor], metrics: Values
) -> Averages:
    """Average the gradients, and the metrics that are single numbers, in one exchange.

    So an algorithm that decides by a metric, as on stopping early, decides the same on every rank. A parameter that
    only some ranks have used counts as 0 on the others, and one that none has used gets no gradient.
    """
    if any(gradient.is_sparse for gradient in gradients.values()):
        raise ValueError("sparse gradients cannot be averaged over several ranks. Use AdamW in place of SparseAdam.")
    like = parameters[0]
    scalar_keys = sorted(key for key, value in metrics.items() if value.ndim == 0 and value.is_floating_point())
    is_used = like.new_tensor([index in gradients for index in range(len(parameters))], dtype=torch.float32)
    dense = [gradients[index] if index in gradients else torch.zeros_like(p) for index, p in enumerate(parameters)]
    parts = [is_used, *dense, *(metrics[key].to(like.device) for key in scalar_keys)]

    means = ranks.sum(torch.cat([part.flatten() for part in parts])).div_(ranks.world_size)
    used_shares, *pieces = means.split([part.numel() for part in parts])

    averages = Averages({}, dict(metrics))
    for index, used_share in enumerate(used_shares.tolist()):
        if used_share > 0:
            averages.gradients[index] = _copy_like(parameters[index], pieces[index])
    for key, piece in zip(scalar_keys, pieces[len(parameters) :], strict=True):
        averages.metrics[key] = _copy_like(metrics[key], piece)
    return averages


def _copy_like(like: Tensor, flat: Tensor) -> Tensor:
    """It has the same strides, which a fused optimiser relies on, and does not keep the whole exchange in memory."""
    return torch.empty_like(like).copy_(flat.view(like.shape))


def pooled_std_mean(ranks: Ranks, values: Tensor) -> tuple[Tensor, Tensor] | None:
    """As `torch.std_mean`, over every rank's values. None if there are fewer than two."""
    if ranks.world_size == 1:
        return torch.std_mean(values) if values.numel() >= 2 else None
    exact = values.double()
    own_sums = torch.stack([exact.new_tensor(exact.numel()), exact.sum(), exact.square().sum()])
    count, total, total_of_squares = ranks.sum(own_sums)
    if count < 2:
        return None
    mean = total / count
    variance = (total_of_squares - total * mean).clamp(min=0) / (count - 1)
    return variance.sqrt().to(values.dtype), mean.to(values.dtype)


class _Moments(NamedTuple):
    """A copy of a normaliser's statistics, in double precision."""

    num_rows: int
    mean: Tensor
    variance: Tensor

    @classmethod
    def of(cls, normalizer: Normalizer) -> _Moments:
        mean = normalizer.mean.to(torch.float64, copy=True)
        num_rows = int(normalizer.count)
        variance = normalizer.variance.to(torch.float64, copy=True) if num_rows > 0 else torch.zeros_like(mean)
        return cls(num_rows, mean, variance)


@contextlib.contextmanager
def pooling_statistics(ranks: Ranks, normalizers: Sequence[Normalizer]) -> Iterator[None]:
    """After the block, each normaliser is as if it had been shown all that any rank has shown its copy there."""
    if ranks.world_size == 1:
        yield
        return
    baselines = [_Moments.of(normalizer) for normalizer in normalizers]
    yield
    for normalizer, baseline in zip(normalizers, baselines, strict=True):
        _pool(ranks, normalizer, baseline)


def _pool(ranks: Ranks, normalizer: Normalizer, baseline: _Moments) -> None:
    """Sums add up across ranks. These are of the new rows' distances from the old mean, and of their squares."""
    own = _Moments.of(normalizer)
    shift = own.mean - baseline.mean
    old_squares = baseline.num_rows * baseline.variance
    own_sums = [
        torch.full_like(shift, own.num_rows - baseline.num_rows),
        own.num_rows * shift,
        own.num_rows * (own.variance + shift**2) - old_squares,
    ]
    new_rows, distances, squares = ranks.sum(torch.stack(own_sums))
    if not new_rows.any():
        return

    num_rows = baseline.num_rows + int(new_rows[0])
    shift = distances / num_rows
    variance = (old_squares + squares) / num_rows - shift**2
    normalizer.count.fill_(num_rows)
    normalizer.mean.copy_(baseline.mean + shift)
    normalizer.variance.copy_(variance.clamp(0, torch.finfo(torch.float32).max))
