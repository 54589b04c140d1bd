"""The part of a network that turns an observation into features. An actor and its critic may share one."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...common.keys import Key, Values
from ...specs.leaves import Array, Leaf
from .encoders import Encoder, ImageEncoder, TensorFn, encoder_for
from .layers import module_list
from .recurrent import IS_INIT, RecurrentCore, recurrent_core

PREVIOUS_ACTION: Key = ("previous_action",)


class BodyOutput(NamedTuple):
    """What a body computes. `next_state` is the recurrent core's, and is empty if there is none."""

    features: Tensor
    next_state: Values


BodyFn = Callable[[Values], BodyOutput]
_EncoderFns = dict[Key, TensorFn]  # The function that encodes each key of the observation.


class _CachedOutput(NamedTuple):
    """An output that is found by the ids of its input tensors. Holding those keeps their ids from being used again."""

    output: BodyOutput
    input_tensors: list[Tensor | None]


_output_cache: ContextVar[dict[object, _CachedOutput] | None] = ContextVar("body_output_cache", default=None)


@contextlib.contextmanager
def sharing_features() -> Iterator[None]:
    """Inside this block, a body that is given the same tensors again, as by an actor and then its critic, runs once.

    Neither those tensors nor the weights may change inside it.
    """
    token = _output_cache.set({})
    try:
        yield
    finally:
        _output_cache.reset(token)


class Body(nn.Module):
    """Encodes each leaf of the observation, joins the results, and passes them through any recurrent core.

    Its inputs are a flat dict or a TensorDict. Besides the observation they hold the body's state, which is the
    recurrent core's and the previous action. A part of the state that is missing counts as zeros.
    """

    def __init__(
        self,
        leaves: Sequence[Leaf],
        *,
        normalize: bool = False,
        previous_action_size: int = 0,
        recurrent: str | None = None,
        recurrent_size: int = 0,
    ) -> None:
        super().__init__()
        if not leaves:
            raise ValueError("the observation has no numbers for a built-in policy to read")
        self.observation_keys = [leaf.key for leaf in leaves]
        self.encoders = module_list(encoder_for(leaf, normalize) for leaf in leaves)
        self.output_size = sum(encoder.output_size for encoder in self.encoders)

        self.state_sizes: dict[Key, int] = {}
        if previous_action_size > 0:
            self.state_sizes[PREVIOUS_ACTION] = previous_action_size
            self.output_size += previous_action_size

        # Stored weights know the recurrent core by this name.
        self.memory: RecurrentCore | None = None
        if recurrent is not None:
            self.memory = recurrent_core(recurrent, self.output_size, recurrent_size)
            self.state_sizes |= dict.fromkeys(self.memory.state_keys, recurrent_size)
            self.output_size = recurrent_size

    @property
    def input_keys(self) -> list[Key]:
        keys = [*self.observation_keys, *self.state_sizes]
        if self.memory is not None:
            keys.append(IS_INIT)
        return keys

    @property
    def reads_one_image(self) -> bool:
        return len(self.encoders) == 1 and isinstance(self.encoders[0], ImageEncoder)

    def forward(self, inputs: Values, sequences: bool = False) -> BodyOutput:
        """With `sequences`, the last batch dimension is time, and the recurrent core runs along it."""
        encoders: _EncoderFns = dict(zip(self.observation_keys, self.encoders, strict=True))
        # `torch.compile` cannot follow a context variable.
        cache = None if torch.compiler.is_compiling() else _output_cache.get()
        if cache is None:
            return self._compute(encoders, inputs, sequences)

        tensors = [inputs.get(key, None) for key in (*self.observation_keys, *self.state_sizes)]
        cache_key = (self, sequences, torch.is_grad_enabled(), *map(id, tensors))
        if cache_key not in cache:
            cache[cache_key] = _CachedOutput(self._compute(encoders, inputs, sequences), tensors)
        return cache[cache_key].output

    def inference_fn(self) -> BodyFn:
        """Return a quicker `forward` for today's weights and one step, with no gradients."""
        return functools.partial(self._compute, self._quick_encoders())

    def array_features_fn(self) -> Callable[[Values], Array]:
        """As `inference_fn`, for a body that has no state. The function returns only the features, as an array."""
        encoders = self._quick_encoders()
        return lambda inputs: _observation_features(encoders, inputs).numpy()

    def update_normalization(self, batch: Values) -> None:
        for key, encoder in zip(self.observation_keys, self.encoders, strict=True):
            # The user may have put a module of their own in an encoder's place.
            if isinstance(encoder, Encoder):
                encoder.update_normalization(batch[key])

    def _quick_encoders(self) -> _EncoderFns:
        encoders: _EncoderFns = {}
        for key, encoder in zip(self.observation_keys, self.encoders, strict=True):
            encoders[key] = encoder.inference_fn() if isinstance(encoder, Encoder) else encoder.forward
        return encoders

    def _compute(self, encoders: _EncoderFns, inputs: Values, sequences: bool = False) -> BodyOutput:
        """This is `forward`, with the given functions in the encoders' place."""
        if not self.state_sizes:
            return BodyOutput(_observation_features(encoders, inputs), {})

        parts = [encode(inputs[key]) for key, encode in encoders.items()]
        state = self._read_state(inputs, like=parts[0])
        if PREVIOUS_ACTION in state:
            parts.append(state[PREVIOUS_ACTION])
        features = torch.cat(parts, -1)

        core = self.memory
        if core is None:
            return BodyOutput(features, {})
        next_state = core.unroll(features, state, inputs) if sequences else core(features, state)
        return BodyOutput(next_state[core.output_key], next_state)

    def _read_state(self, inputs: Values, like: Tensor) -> Values:
        """Return the state among the inputs. Zeros for a missing part have the batch shape and device of `like`."""
        state = {}
        for key, size in self.state_sizes.items():
            value = inputs.get(key, None)
            if value is None:
                value = like.new_zeros((*like.shape[:-1], size))
            state[key] = value
        return state


def _observation_features(encoders: _EncoderFns, inputs: Values) -> Tensor:
    parts = []
    for key, encode in encoders.items():
        parts.append(encode(inputs[key]))
    if len(parts) == 1:
        return parts[0]
    return torch.cat(parts, -1)
