"""Cutting samples into minibatches.

Samples are plain tensors by key, with a row for each sample: indexing those is several times quicker than indexing a
TensorDict.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor

from ...common.keys import Key, Values, as_key

_MAX_COPY_BYTES = 16 * 2**20  # Smaller samples are shuffled in one copy, and larger ones a minibatch at a time.


def to_samples(batch: TensorDictBase, sequence_length: int | None) -> Values:
    """Make each frame of a `[num_envs, steps]` batch a sample, or else each run of `sequence_length` frames."""
    leading_shape = [-1] if sequence_length is None else [-1, sequence_length]
    samples = {}
    for key, tensor in batch.items(include_nested=True, leaves_only=True):
        samples[as_key(key)] = tensor.reshape(*leading_shape, *tensor.shape[2:])
    return samples


def any_tensor(samples: Values) -> Tensor:
    """All have the same leading dimensions and device, so any one of them tells those."""
    tensor: Tensor = next(iter(samples.values()))
    return tensor


def split_by_size(samples: Values, minibatch_size: int) -> Iterator[Values]:
    """Yield minibatches in order. The last may be smaller."""
    pieces = [tensor.split(minibatch_size) for tensor in samples.values()]
    return _minibatches_of(samples, pieces)


def shuffle_and_split(samples: Values, num_minibatches: int) -> Iterator[Values]:
    """Yield every sample once, in minibatches whose sizes differ by at most one."""
    like = any_tensor(samples)
    order = torch.randperm(len(like)).to(like.device)
    if sum(tensor.nbytes for tensor in samples.values()) < _MAX_COPY_BYTES:
        pieces = [tensor.index_select(0, order).tensor_split(num_minibatches) for tensor in samples.values()]
        yield from _minibatches_of(samples, pieces)
    else:
        for rows in order.tensor_split(num_minibatches):
            yield {key: tensor.index_select(0, rows) for key, tensor in samples.items()}


def _minibatches_of(keys: Iterable[Key], pieces: Sequence[Sequence[Tensor]]) -> Iterator[Values]:
    """`pieces` has, for each key, that key's tensor of every minibatch."""
    for tensors in zip(*pieces, strict=True):
        yield dict(zip(keys, tensors, strict=True))
