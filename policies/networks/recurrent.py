"""An LSTM or GRU core, written in plain operations.

torch's own cells do not run under `vmap`, which GAE calls critics with, and TorchRL's would make every
worker import it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...specs.leaves import Key
from .encoders import initialized

_KEYS: dict[str, tuple[Key, ...]] = {
    "lstm": (("recurrent_state_h",), ("recurrent_state_c",)),
    "gru": (("recurrent_state",),),
}


class Memory(nn.Module):
    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        if kind not in _KEYS:
            raise ValueError(f"recurrent must be 'lstm', 'gru' or None, not {kind!r}")
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"recurrent_size must be a positive whole number, not {size!r}")
        self.keys, self.size = _KEYS[kind], size
        gates = 4 if kind == "lstm" else 3
        self.input = initialized(nn.Linear(inputs, gates * size), 1.0)
        self.hidden = initialized(nn.Linear(size, gates * size), 1.0)

    def forward(self, features: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
        """Take one step for each row. The first tensor of the new state is the output."""
        return self._step(self.input(features), state)

    def unroll(self, features: Tensor, data: Any, stored: Sequence[Tensor]) -> Sequence[Tensor]:
        """Run along the last batch dimension, from the stored state at its start and at each new episode.

        TorchRL's losses ask for this whatever they are given. A flat batch may be shuffled rows or joined slices,
        so there a row goes on from the one before only if that one left the state which it stores.
        """
        starts = data["is_init",]
        if starts.ndim == 2:
            if (left := data.get(("next", *self.keys[0]), None)) is None:
                return self.forward(features, stored)
            starts = starts | (left.roll(1, 0) != stored[0]).any(-1, keepdim=True)
        columns = [tensor.unbind(-2) for tensor in (self.input(features), starts, *stored)]
        states: list[Sequence[Tensor]] = []
        for projected, new, *state in zip(*columns, strict=True):
            if states:
                state = [torch.where(new, one, other) for one, other in zip(state, states[-1], strict=True)]
            states.append(self._step(projected, state))
        return [torch.stack(parts, -2) for parts in zip(*states, strict=True)]

    def _step(self, projected: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
        recalled = self.hidden(state[0])
        if len(state) == 2:
            gates, candidate = (projected + recalled).split([3 * self.size, self.size], -1)
            write, keep, show = gates.sigmoid().chunk(3, -1)
            cell = keep * state[1] + write * candidate.tanh()
            return show * cell.tanh(), cell
        sizes = [2 * self.size, self.size]
        (gates, candidate), (recalled_gates, recalled_candidate) = (
            projected.split(sizes, -1),
            recalled.split(sizes, -1),
        )
        reset, keep = (gates + recalled_gates).sigmoid().chunk(2, -1)
        candidate = (candidate + reset * recalled_candidate).tanh()
        return (candidate + keep * (state[0] - candidate),)
