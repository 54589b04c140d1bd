"""Saving, restoring and comparing what a run of tensor operations changes.

A trace is run once more than the user asked for when it is compiled, and when it is compared with the loss itself.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


class TensorState:
    """Copies of some tensors' numbers, and of the states of torch's global generators and of some others."""

    def __init__(self, tensors: Iterable[Tensor] = (), generators: Iterable[torch.Generator] = ()) -> None:
        self._tensors: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._generators: dict[torch.Generator, Tensor] = {}
        for tensor in tensors:
            self.add_tensor(tensor)
        for generator in (torch.default_generator, *torch.cuda.default_generators, *generators):
            self.add_generator(generator)

    def add_tensor(self, tensor: Tensor) -> None:
        self._tensors.append(tensor)
        self._copies.append(tensor.detach().clone())

    def add_generator(self, generator: torch.Generator) -> None:
        self._generators.setdefault(generator, generator.get_state())

    def restore(self) -> None:
        # Where two of the tensors share memory, the earlier copy is the one that counts.
        with torch.inference_mode():
            for tensor, copy in zip(reversed(self._tensors), reversed(self._copies), strict=True):
                tensor.copy_(copy)
        for generator, state in self._generators.items():
            generator.set_state(state)

    def is_current(self) -> bool:
        """Whether the generators are in these states now, and the tensors have these numbers, but for rounding."""
        same_draws = all(torch.equal(generator.get_state(), state) for generator, state in self._generators.items())
        return same_draws and all_close(self._copies, [tensor.detach() for tensor in self._tensors])


def all_close(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    return len(found) == len(expected) and all(map(_is_close, found, expected))


def _is_close(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return False
    tolerance = 1e-7
    if not found.is_cpu and found.numel() > 0:
        # On a GPU, two runs of one convolution's gradient round differently.
        largest = expected.float().nan_to_num(nan=0, posinf=0, neginf=0).abs().max().item()
        tolerance += 1e-2 * largest
    return torch.allclose(found, expected, rtol=1e-4, atol=tolerance, equal_nan=True)
