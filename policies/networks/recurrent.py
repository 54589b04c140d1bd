"""The LSTM and the GRU that a recurrent policy's `Body` puts after its encoders.

They are written in plain operations. torch's own cells do not run under `vmap`, which GAE calls critics with, and
TorchRL's would make every worker import TorchRL.
"""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from ...common.keys import Key, Values
from .layers import init_orthogonal

IS_INIT: Key = ("is_init",)
_LSTM_HIDDEN: Key = ("recurrent_state_h",)
_LSTM_CELL: Key = ("recurrent_state_c",)
_GRU_HIDDEN: Key = ("recurrent_state",)


def recurrent_core(kind: str, input_size: int, size: int) -> RecurrentCore:
    """Build the core that a factory's `recurrent` and `recurrent_size` ask for."""
    classes: dict[str, type[RecurrentCore]] = {"lstm": LSTMCore, "gru": GRUCore}
    if kind not in classes:
        raise ValueError(f"recurrent must be 'lstm', 'gru' or None, not {kind!r}")
    if not isinstance(size, int) or size < 1:
        raise ValueError(f"recurrent_size must be a positive whole number, not {size!r}")
    return classes[kind](input_size, size)


class RecurrentCore(nn.Module, ABC):
    """Maps features and a state to the next state. A state has `size` numbers under each of `state_keys`."""

    state_keys: tuple[Key, ...]
    output_key: Key  # The part of the next state that is also the core's output.
    num_gates: int

    def __init__(self, input_size: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.input = init_orthogonal(nn.Linear(input_size, self.num_gates * size), gain=1.0)
        self.hidden = init_orthogonal(nn.Linear(size, self.num_gates * size), gain=1.0)

    def forward(self, features: Tensor, state: Values) -> Values:
        """Take one step for each row."""
        return self._step(self.input(features), state)

    def unroll(self, features: Tensor, stored_state: Values, batch: Values) -> Values:
        """Run along the last batch dimension, and return the state after every step.

        `stored_state` has the state that each step was collected with. It is used where a sequence starts, and every
        other step takes the state that the step before it has just computed.
        """
        starts = batch[IS_INIT]
        is_flat = starts.ndim == 2
        if is_flat:
            # TorchRL's losses unroll whatever they are given, and a flat batch may be shuffled rows or joined slices.
            # So a row goes on from the row before it only if that one ended in the state which this one stores.
            stored_next = batch.get(("next", *self.output_key), None)
            if stored_next is None:
                return self.forward(features, stored_state)
            differs = stored_next.roll(1, 0) != stored_state[self.output_key]
            starts = starts | differs.any(-1, keepdim=True)
        return self._unroll_from(starts, features, stored_state)

    def _unroll_from(self, starts: Tensor, features: Tensor, stored_state: Values) -> Values:
        from_input_by_step = self.input(features).unbind(-2)
        starts_by_step = starts.unbind(-2)
        stored_by_step = {key: stored_state[key].unbind(-2) for key in self.state_keys}

        next_states: list[Values] = []
        for step, from_input in enumerate(from_input_by_step):
            state = {}
            for key in self.state_keys:
                stored = stored_by_step[key][step]
                if step == 0:
                    state[key] = stored
                else:
                    state[key] = torch.where(starts_by_step[step], stored, next_states[-1][key])
            next_states.append(self._step(from_input, state))

        stacked = {}
        for key in self.state_keys:
            stacked[key] = torch.stack([state[key] for state in next_states], -2)
        return stacked

    @abstractmethod
    def _step(self, from_input: Tensor, state: Values) -> Values:
        """Return the next state. `from_input` is the result of the `input` layer, for all gates."""


class LSTMCore(RecurrentCore):
    """As `nn.LSTMCell`, except that the output gate comes before the candidate among the weights."""

    state_keys = (_LSTM_HIDDEN, _LSTM_CELL)
    output_key = _LSTM_HIDDEN
    num_gates = 4

    def _step(self, from_input: Tensor, state: Values) -> Values:
        from_hidden = self.hidden(state[_LSTM_HIDDEN])
        gates, candidate = (from_input + from_hidden).split([3 * self.size, self.size], -1)
        input_gate, forget_gate, output_gate = gates.sigmoid().chunk(3, -1)
        cell = forget_gate * state[_LSTM_CELL] + input_gate * candidate.tanh()
        return {_LSTM_HIDDEN: output_gate * cell.tanh(), _LSTM_CELL: cell}


class GRUCore(RecurrentCore):
    """As `nn.GRUCell`."""

    state_keys = (_GRU_HIDDEN,)
    output_key = _GRU_HIDDEN
    num_gates = 3

    def _step(self, from_input: Tensor, state: Values) -> Values:
        hidden = state[_GRU_HIDDEN]
        from_hidden = self.hidden(hidden)
        sizes = [2 * self.size, self.size]
        gates_from_input, candidate_from_input = from_input.split(sizes, -1)
        gates_from_hidden, candidate_from_hidden = from_hidden.split(sizes, -1)
        reset_gate, update_gate = (gates_from_input + gates_from_hidden).sigmoid().chunk(2, -1)
        candidate = (candidate_from_input + reset_gate * candidate_from_hidden).tanh()
        return {_GRU_HIDDEN: candidate + update_gate * (hidden - candidate)}
