"""Keeping each rank's copy of the policy and the loss equal to rank 0's. The trainer has it see to each update."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ...collectors import MultiSyncCollector
from ...common.transform_statistics import STATISTICS, Statistics, attach_statistics, merge_statistics
from ...policies.networks.normalizer import Normalizer
from .averaging import pooling_statistics
from .ranks import Ranks

# Processors of different kinds round an optimiser's step differently. A larger difference is not that.
_ROUNDING = 1e-5


class Replicas:
    """Averaged gradients keep the parameters equal. This sees to all else, and checks that. One rank needs none of it.

    Args:
        algorithm: An `Algorithm`, if there are several ranks.
    """

    def __init__(self, ranks: Ranks, collector: MultiSyncCollector, algorithm: object) -> None:
        self._ranks = ranks
        self._collector = collector
        self._algorithm = algorithm
        self._num_updates = 0
        self._env_statistics: Statistics | None = None  # Those of `VecNormV2` that every rank last had, if any.

    def start(self) -> None:
        """Call this once any checkpoint has been loaded."""
        if self._ranks.world_size == 1:
            return
        self._take_from_rank_0([*self._parameters(), *self._buffers()])
        readings = self._collector.getattr_env(STATISTICS)
        if readings:
            self._env_statistics = {"normalizers": [reading.baseline for reading in readings]}

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Put this around each update. Statistics are pooled after it, and other buffers become rank 0's, as in DDP."""
        if self._ranks.world_size == 1:
            yield
            return
        modules = dict.fromkeys(module for network in self._networks() for module in network.modules())
        with pooling_statistics(self._ranks, [module for module in modules if isinstance(module, Normalizer)]):
            yield
        self._take_from_rank_0(self._buffers())
        self._pool_env_statistics()
        self._num_updates += 1
        if self._num_updates.bit_count() == 1:  # At the powers of two, which is often at first and then seldom.
            self.check()

    def check(self) -> None:
        """Raise `ValueError` if the parameters differ from rank 0's by more than rounding, and else make them equal."""
        if self._ranks.world_size == 1:
            return
        if self._take_from_rank_0(self._parameters()) > _ROUNDING:
            raise ValueError(
                f"the weights on rank {self._ranks.rank} have come to differ from those on rank 0. With several ranks, "
                f"{type(self._algorithm).__name__} must take every step with optimize(), or with a LossStep that its "
                "constructor builds, and a callback must do the same to the weights on every rank."
            )

    def _networks(self) -> list[nn.Module]:
        candidates = [self._collector.policy, getattr(self._algorithm, "loss", None)]
        return [network for network in candidates if isinstance(network, nn.Module)]

    # These call nn.Module's own methods, since TorchRL's losses override them to hide their target networks.

    def _parameters(self) -> list[Tensor]:
        return _distinct(tensor for network in self._networks() for _, tensor in nn.Module.named_parameters(network))

    def _buffers(self) -> list[Tensor]:
        return _distinct(tensor for network in self._networks() for _, tensor in nn.Module.named_buffers(network))

    @torch.no_grad()
    def _take_from_rank_0(self, tensors: list[Tensor]) -> float:
        """Return the largest change, as a share of its tensor's largest entry or of 1."""
        largest_change = 0.0
        sent = [_as_bytes(tensor) for tensor in tensors] if self._ranks.rank == 0 else []
        received = self._ranks.broadcast(sent)
        if self._ranks.rank == 0:
            return largest_change
        for tensor, data in zip(tensors, received, strict=True):
            if data == _as_bytes(tensor):
                continue
            theirs = torch.frombuffer(bytearray(data), dtype=tensor.dtype).view(tensor.shape).to(tensor.device)
            change = (theirs.float() - tensor.float()).abs().max() / theirs.float().abs().max().clamp(min=1)
            largest_change = max(largest_change, float(change))
            tensor.copy_(theirs)
        return largest_change

    def _pool_env_statistics(self) -> None:
        """Each rank's collector has merged its own envs' statistics, so each rank now counts as one env."""
        if self._env_statistics is None:
            return
        baselines = self._env_statistics["normalizers"]
        own_readings = [
            reading._replace(baseline=baseline, memory_id=(self._ranks.rank,))
            for reading, baseline in zip(self._collector.getattr_env(STATISTICS), baselines, strict=True)
        ]
        self._env_statistics = self._ranks.broadcast(merge_statistics(self._ranks.gather(own_readings)))
        self._collector.set_env_attr(STATISTICS, self._env_statistics)
        attach_statistics(self._collector.policy, {STATISTICS: self._env_statistics})


def _distinct(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in dict.fromkeys(tensors) if not is_lazy(tensor) and not tensor.is_meta]


def _as_bytes(tensor: Tensor) -> bytes:
    """These are many times quicker to pickle than a tensor is."""
    return tensor.flatten().contiguous().view(torch.uint8).numpy(force=True).tobytes()
