"""The network that acts: plain torch, from a flat mapping of tensors to a flat dict."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...common.keys import as_key
from ...specs import EnvSpecs
from ...specs.env_specs import leaves_of
from ...specs.leaves import MASK, Key, Leaf
from ..interface import ActingNetwork
from .encoders import Image, Vector, encoder_for, initialized
from .heads import LOG_PROB, Head
from .numpy_acting import NOISE_STEPS, act_function, layers_function
from .recurrent import Memory
from .spec_signature import Fit

Values = dict[Key, Tensor]
PREVIOUS_ACTION: Key = ("previous_action",)
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"tanh": torch.tanh, "relu": torch.relu, "elu": nn.functional.elu}
_shared: ContextVar[dict[Any, Any] | None] = ContextVar("shared_features", default=None)


@contextlib.contextmanager
def sharing_features() -> Iterator[None]:
    """Inside, a body that is given the same tensors again, as by an actor and then its critic, runs only once.

    Neither they nor the weights may change meanwhile.
    """
    token = _shared.set({})
    try:
        yield
    finally:
        _shared.reset(token)


class Keys(NamedTuple):
    """What a network reads and writes."""

    reads: list[Key]  # for its features
    masks: list[Key]
    state: dict[Key, tuple[int, ...]]  # with each part's shape
    arguments: list[Key]  # of the action's distribution
    action: Key
    log_probs: list[Key]

    @property
    def writes(self) -> list[Key]:
        return [*self.arguments, self.action, *self.log_probs, *(("next", *key) for key in self.state)]


class MLP(nn.Module):
    def __init__(self, sizes: Sequence[int], activation: str, gain: float | None) -> None:
        """With a `gain` for the last layer, all are initialised orthogonally; otherwise as torch does."""
        super().__init__()
        if activation not in _ACTIVATIONS:
            raise ValueError(f"activation must be one of {list(_ACTIVATIONS)}, not {activation!r}")
        if not all(isinstance(size, int) and size > 0 for size in sizes):
            raise ValueError(f"hidden_sizes must be positive whole numbers, not {list(sizes[1:-1])}")
        self.activation = activation
        layers = [nn.Linear(*pair) for pair in itertools.pairwise(sizes)]
        if gain is not None:
            for layer in layers:
                initialized(layer, *([gain] if layer is layers[-1] else []))
        self.layers: Any = nn.ModuleList(layers)

    def forward(self, features: Tensor) -> Tensor:
        *hidden, last = self.layers
        for layer in hidden:
            features = _ACTIVATIONS[self.activation](layer(features))
        output: Tensor = last(features)
        return output


class RowScorer(MLP):
    """Gives each action a score from its own row of the features, by one MLP that all rows share."""

    def __init__(self, sizes: Sequence[int], activation: str, gain: float | None) -> None:
        super().__init__([sizes[0] // sizes[-1], *sizes[1:-1], 1], activation, gain)
        self.rows = sizes[-1]

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features.unflatten(-1, (self.rows, -1))).squeeze(-1)


class Body(nn.Module):
    """From an observation to features: an encoder for each leaf, joined, and then the memory if any."""

    def __init__(
        self,
        specs: EnvSpecs,
        in_keys: Sequence[str | Sequence[str]] | None,
        *,
        normalize: bool = False,
        previous_action_size: int = 0,
        recurrent: str | None = None,
        recurrent_size: int = 0,
    ) -> None:
        super().__init__()
        if not (leaves := _leaves_to_read(specs, in_keys)):
            raise ValueError("the observation has no numbers for a built-in policy to read")
        encoders = [encoder_for(leaf, normalize) for leaf in leaves]
        self.keys = [leaf.key for leaf in leaves]
        self.encoders = nn.ModuleList(encoders)
        self.has_image = any(isinstance(encoder, Image) for encoder in encoders)
        self.size = sum(encoder.size for encoder in encoders) + previous_action_size
        self.state_sizes = {PREVIOUS_ACTION: previous_action_size} if previous_action_size else {}
        self.memory = None if recurrent is None else Memory(recurrent, self.size, recurrent_size)
        if self.memory is not None:
            self.size = recurrent_size
            self.state_sizes |= dict.fromkeys(self.memory.keys, recurrent_size)

    def forward(self, inputs: Any, sequences: bool = False) -> tuple[Tensor, Values]:
        """From a dict or a TensorDict to the features and the memory's next state."""
        run = self._function(self.encoders, sequences)
        if torch.compiler.is_compiling() or (known := _shared.get()) is None:
            return run(inputs)
        tensors = [inputs.get(key, None) for key in (*self.keys, *self.state_sizes)]
        if (key := (self, sequences, torch.is_grad_enabled(), *map(id, tensors))) not in known:
            known[key] = *run(inputs), tensors  # held, so that no id is used again
        return known[key][0], dict(known[key][1])

    def inference_fn(self) -> Callable[[Any], tuple[Tensor, Values]]:
        return self._function([e.inference_fn() if isinstance(e, Image) else e.forward for e in self.encoders], False)

    def _function(self, encode: Iterable[Any], sequences: bool) -> Callable[[Any], tuple[Tensor, Values]]:
        encoders = list(zip(self.keys, encode, strict=True))
        memory, sizes = self.memory, self.state_sizes

        def run(inputs: Any) -> tuple[Tensor, Values]:
            parts = [encode(inputs[key]) for key, encode in encoders]
            if not sizes:
                return parts[0] if len(parts) == 1 else torch.cat(parts, -1), {}
            state = {key: inputs.get(key, None) for key in sizes}
            for key in [key for key in state if state[key] is None]:
                state[key] = parts[0].new_zeros((*parts[0].shape[:-1], sizes[key]))
            features = torch.cat([*parts, state[PREVIOUS_ACTION]] if PREVIOUS_ACTION in state else parts, -1)
            if memory is None:
                return features, {}
            stored = [state[key] for key in memory.keys]
            new = memory.unroll(features, inputs, stored) if sequences else memory(features, stored)
            return new[0], {("next", *key): value for key, value in zip(memory.keys, new, strict=True)}

        return run

    def update_normalization(self, batch: Any) -> None:
        for key, encoder in zip(self.keys, self.encoders, strict=True):
            if isinstance(encoder, Vector | Image):
                encoder.update(batch[key])


def _leaves_to_read(specs: EnvSpecs, in_keys: Sequence[str | Sequence[str]] | None) -> list[Leaf]:
    leaves = [leaf for leaf in leaves_of(specs).observation if leaf.kind != "text" and leaf.key != MASK]
    if in_keys is None:
        return [leaf for leaf in leaves if leaf.key not in leaves_of(specs).counters]
    named = []
    for name in (".".join(as_key(key)) for key in ([in_keys] if isinstance(in_keys, str) else in_keys)):
        if not (found := [leaf for leaf in leaves if f"{leaf.name}.".startswith(f"{name}.")]):
            raise ValueError(f"in_keys names {name!r}, but the observation has {[leaf.name for leaf in leaves]}")
        named += found
    return [leaf for leaf in leaves if leaf in named]


class Network(nn.Module, ActingNetwork):
    """A body, an MLP and a head. This is what a collector's workers get of a built-in policy."""

    def __init__(self, body: Body, mlp: MLP, head: Head, specs: EnvSpecs, masked: bool) -> None:
        super().__init__()
        self.body, self.mlp, self.head, self.masked = body, mlp, head, _obeys_mask(specs, head, masked)
        self.fit = Fit(specs, body.keys, masked)

    @property
    def keys(self) -> Keys:
        head, body = self.head, self.body
        reads = [*body.keys, *body.state_sizes, *[("is_init",)] * bool(body.memory)]
        state: dict[Key, tuple[int, ...]] = {key: (size,) for key, size in body.state_sizes.items()}
        arguments = list(map(as_key, head.keys))
        return Keys(reads, [MASK] * self.masked, state, arguments, head.key, [LOG_PROB] * head.has_log_prob)

    def update_normalization(self, batch: Any) -> None:
        self.body.update_normalization(batch)

    def arguments(self, inputs: Any, sequences: bool = False) -> tuple[Tensor, ...]:
        """The arguments of the action's distribution."""
        features, _ = self.body(inputs, sequences)
        return self.head.arguments(self.mlp(features).float(), inputs[MASK] if self.masked else None)

    def forward(self, inputs: Any, greedy: bool, sequences: bool = False) -> Values:
        outputs = self._function(lambda data: self.body(data, sequences), self.mlp, greedy, 1)(inputs)
        self._add_log_prob(outputs)
        return outputs

    def greedy(self, inputs: Any) -> Values:
        """With no log-probability, for an exporter."""
        return self._function(self.body, self.mlp, True, 1)(inputs)

    def inference_fn(self, greedy: bool) -> Callable[[Any], Values]:
        """For a collector: a function that acts with today's weights, on a fixed number of rows.

        It may give arrays in place of tensors, and leaves the rest to `finish`.
        """
        if type(self.mlp) is not MLP or (layers := layers_function(self.mlp)) is None:
            return self._function(self.body.inference_fn(), self.mlp.forward, greedy, NOISE_STEPS)
        return act_function(self, layers, greedy) or self._function(
            self.body.inference_fn(), lambda features: torch.from_numpy(layers(features.numpy())), greedy, NOISE_STEPS
        )

    def _function(self, body: Any, mlp: Any, greedy: bool, noise_steps: int) -> Callable[[Any], Values]:
        head, masked, keys = self.head, self.masked, [(key,) for key in self.head.keys]
        remembers = PREVIOUS_ACTION in self.body.state_sizes
        ahead: Iterator[Tensor] = iter(())

        def act(inputs: Any) -> Values:
            nonlocal ahead
            features, outputs = body(inputs)
            arguments = head.arguments(mlp(features), inputs[MASK] if masked else None)
            noise = None
            if not greedy and (noise := next(ahead, None)) is None:
                ahead = iter(head.noise((noise_steps, *arguments[0].shape), features.device))
                noise = next(ahead)
            outputs.update(zip(keys, arguments, strict=True))
            outputs[head.key] = head.choose(arguments, noise)
            if remembers:
                self._remember(outputs)
            return outputs  # type: ignore[no-any-return]

        return act

    def _remember(self, outputs: Values) -> None:
        outputs["next", *PREVIOUS_ACTION] = self.head.encode(outputs[self.head.key])

    def _add_log_prob(self, outputs: Values) -> None:
        if self.head.has_log_prob and LOG_PROB not in outputs:
            distribution = self.head.distribution(*(outputs[key,] for key in self.head.keys))
            outputs[LOG_PROB] = distribution.log_prob(outputs[self.head.key].detach())

    def on_random_action(self, outputs: Values, log_prob: Tensor) -> None:
        """A collector has replaced the action with a random one, of this log-probability."""
        if self.head.has_log_prob:
            outputs[LOG_PROB] = log_prob
        if PREVIOUS_ACTION in self.body.state_sizes:
            self._remember(outputs)

    @torch.no_grad()
    def finish(self, outputs: Values) -> None:
        """Complete the outputs of many steps at once, which is much quicker than at each step."""
        for key in (self.head.key, *((name,) for name in self.head.keys)):
            outputs[key] = torch.as_tensor(outputs[key])
        self.check(outputs)
        self._add_log_prob(outputs)

    def check(self, outputs: Values) -> None:
        if torch.as_tensor(outputs[self.head.keys[0],]).isnan().any():  # argmax would have made it a valid action
            raise ValueError(f"the policy's {self.head.keys[0]}, and so its action, hold NaN. Has training diverged?")


def only_action(specs: EnvSpecs) -> Leaf:
    if not isinstance(specs, EnvSpecs):
        raise TypeError(
            f"a policy is built from specs, such as collector.specs or SpecRegistry().get(env), not {specs!r}"
        )
    if specs.groups:
        raise ValueError("this env has several agents, and of the built-in policies only actor_critic is for those")
    leaves = leaves_of(specs).action
    if len(leaves) != 1:
        raise ValueError(
            f"the action has several parts ({', '.join(leaf.name for leaf in leaves)}), and the built-in policies "
            "write one. Join them with gymnasium.wrappers.TransformAction, or use a policy of your own."
        )
    return leaves[0]


def _obeys_mask(specs: EnvSpecs, head: Head, masked: bool) -> bool:
    mask = next((leaf for leaf in leaves_of(specs).observation if leaf.key == MASK), None)
    if not masked or mask is None:
        return False
    if not head.maskable or mask.shape != (head.size,):
        raise ValueError(
            f"the env's action_mask, of shape {mask.shape}, does not have an entry for each option of a discrete "
            "action. Pass masked=False to ignore it."
        )
    return True
