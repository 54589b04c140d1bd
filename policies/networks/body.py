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
from .layers import module_list, set_unregistered
from .normalizer import Normalizer
from .recurrent import IS_INIT, RecurrentCore, recurrent_core
from .user_encoder import EncoderChoice, UserEncoder

PREVIOUS_ACTION: Key = ("previous_action",)


class BodyOutput(NamedTuple):
    """What a body computes. `next_state` is the recurrent core's, and is empty if there is none."""

    features: Tensor
    next_state: Values


BodyFn = Callable[[Values], BodyOutput]


class _EncoderFns(NamedTuple):
    """The functions that encode an observation: a built-in one takes a leaf, and the user's take all the inputs."""

    by_key: dict[Key, TensorFn]
    of_user: Sequence[Callable[[Values], Tensor]]

    def encode(self, inputs: Values) -> list[Tensor]:
        parts = []
        for key, encode_leaf in self.by_key.items():
            parts.append(encode_leaf(inputs[key]))
        for encode_inputs in self.of_user:
            parts.append(encode_inputs(inputs))
        return parts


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

    A leaf gets a built-in encoder unless it is among those of the `user_encoders`.
    """

    def __init__(
        self,
        leaves: Sequence[Leaf],
        *,
        user_encoders: Sequence[EncoderChoice] = (),
        normalize: bool = False,
        previous_action_size: int = 0,
        recurrent: str | None = None,
        recurrent_size: int = 0,
    ) -> None:
        super().__init__()
        if not leaves:
            raise ValueError("the observation has no numbers for a built-in policy to read")
        self.observation_keys = [leaf.key for leaf in leaves]
        taken_by_user = {leaf for choice in user_encoders for leaf in choice.leaves}
        other_leaves = [leaf for leaf in leaves if leaf not in taken_by_user]
        self._encoder_keys = [leaf.key for leaf in other_leaves]
        self.encoders = module_list(encoder_for(leaf, normalize) for leaf in other_leaves)
        self.user_encoders = module_list(UserEncoder(choice, normalize) for choice in user_encoders)
        self.output_size = sum(encoder.output_size for encoder in self.encoders)
        self.output_size += sum(encoder.output_size for encoder in self.user_encoders)
        self.shared_normalizers: nn.ModuleList | None = None  # `share_normalizers` sets this.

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
        """Whether its only encoder is the built-in one for images."""
        return not self.user_encoders and len(self.encoders) == 1 and isinstance(self.encoders[0], ImageEncoder)

    def forward(self, inputs: Values, sequences: bool = False) -> BodyOutput:
        """With `sequences`, the last batch dimension is time, and the recurrent core runs along it."""
        encoders = _EncoderFns(dict(zip(self._encoder_keys, self.encoders, strict=True)), self.user_encoders)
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
        for key, encoder in zip(self._encoder_keys, self.encoders, strict=True):
            # The user may have put a module of their own in an encoder's place.
            if isinstance(encoder, Encoder):
                encoder.update_normalization(batch[key])
        for user_encoder in self.user_encoders:
            user_encoder.update_normalization(batch)

    def _quick_encoders(self) -> _EncoderFns:
        by_key = {}
        for key, encoder in zip(self._encoder_keys, self.encoders, strict=True):
            by_key[key] = encoder.inference_fn() if isinstance(encoder, Encoder) else encoder.forward
        return _EncoderFns(by_key, [encoder.act for encoder in self.user_encoders])

    def _compute(self, encoders: _EncoderFns, inputs: Values, sequences: bool = False) -> BodyOutput:
        """This is `forward`, with the given functions in the encoders' place."""
        if not self.state_sizes:
            return BodyOutput(_observation_features(encoders, inputs), {})

        parts = encoders.encode(inputs)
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
    parts = encoders.encode(inputs)
    if len(parts) == 1:
        return parts[0]
    return torch.cat(parts, -1)


def share_normalizers(bodies: Sequence[Body]) -> nn.ModuleList:
    """Give bodies that were built alike one set of normalisers, and return it for the policy to hold as its weights.

    The normalisers are then no submodules of a body. An off-policy loss copies a network's buffers for each critic and
    each target network, and TorchRL's updaters never refresh those copies. What it cannot see, they all go on sharing.
    """
    shared = nn.ModuleList(module for module in bodies[0].modules() if isinstance(module, Normalizer))
    for body in bodies:
        paths = [path for path, module in body.named_modules() if isinstance(module, Normalizer)]
        for path, normalizer in zip(paths, shared, strict=True):
            owner_path, _, name = path.rpartition(".")
            owner = body.get_submodule(owner_path)
            delattr(owner, name)
            set_unregistered(owner, **{name: normalizer})
        set_unregistered(body, shared_normalizers=shared)
    return shared
