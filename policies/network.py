"""The network that acts: plain torch, from a flat mapping of tensors to a flat dict."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..specs import EnvSpecs
from ..specs.leaves import MASK, Key, Leaf
from .encoders import Image, Vector, encoder_for, flat, initialized
from .heads import Head
from .memory import Memory

Values = dict[Key, Tensor]
PREVIOUS_ACTION: Key = ("previous_action",)
_ACTIVATIONS = {"tanh": torch.tanh_, "relu": torch.relu_, "elu": nn.functional.elu_}
_NOISE_STEPS = 32


class MLP(nn.Module):
    def __init__(self, sizes: Sequence[int], activation: str, gain: float | None) -> None:
        """With a `gain` for the last layer, all are initialised orthogonally; otherwise as torch does."""
        super().__init__()
        if activation not in _ACTIVATIONS:
            raise ValueError(f"activation must be one of {list(_ACTIVATIONS)}, not {activation!r}")
        if not all(isinstance(size, int) and size > 0 for size in sizes):
            raise ValueError(f"hidden_sizes must be positive whole numbers, not {list(sizes[1:-1])}")
        self.activation = activation
        layers = [nn.Linear(*pair) for pair in zip(sizes, sizes[1:], strict=False)]
        if gain is not None:
            for layer in layers:
                initialized(layer, *([gain] if layer is layers[-1] else []))
        self.layers = nn.ModuleList(layers)

    def bound(self) -> Callable[[Tensor], Tensor]:
        """The function with its weights looked up once: for small layers, that lookup costs as much as the maths."""
        *hidden, last = ((layer.weight, layer.bias) for layer in self.layers)
        activation, linear = _ACTIVATIONS[self.activation], nn.functional.linear

        def run(features: Tensor) -> Tensor:
            for weights in hidden:
                features = activation(linear(features, *weights))  # type: ignore[arg-type]
            return linear(features, *last)  # type: ignore[arg-type]

        return run

    def forward(self, features: Tensor) -> Tensor:
        return self.bound()(features)


class Body(nn.Module):
    """From an observation to features: an encoder for each leaf, joined, and then the memory if any."""

    def __init__(
        self,
        specs: EnvSpecs,
        *,
        normalize: bool = False,
        previous_action_size: int = 0,
        recurrent: str | None = None,
        recurrent_size: int = 0,
    ) -> None:
        super().__init__()
        leaves = [leaf for leaf in specs._leaves["observation"] if leaf.kind != "text" and leaf.key != MASK]
        if not leaves:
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

    def bound(self, sequences: bool = False) -> Callable[[Any], tuple[Tensor, Values]]:
        """A function from a dict or TensorDict to the features and the memory's next state."""
        encoders = [(key, encoder.forward) for key, encoder in zip(self.keys, self.encoders, strict=True)]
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
            new = (
                memory.unroll(features, stored, inputs["is_init",]) if sequences else memory(features, stored)
            )
            return new[0], {("next", *key): value for key, value in zip(memory.keys, new, strict=True)}

        return run

    def update_normalization(self, batch: Any) -> None:
        for key, encoder in zip(self.keys, self.encoders, strict=True):
            if isinstance(encoder, Vector) and encoder.normalizer is not None:
                encoder.normalizer.update(flat(batch[key], encoder.dims))


class Network(nn.Module):
    """A body, an MLP and a head. This is what a collector's workers get of a built-in policy."""

    def __init__(self, body: Body, mlp: MLP, head: Head, masked: bool) -> None:
        super().__init__()
        self.body, self.mlp, self.head, self.masked = body, mlp, head, masked

    def arguments(self, inputs: Any, sequences: bool = False) -> tuple[Tensor, ...]:
        """The arguments of the action's distribution."""
        features, _ = self.body.bound(sequences)(inputs)
        return self.head.arguments(self.mlp(features).float(), inputs[MASK] if self.masked else None)

    def bound(
        self, greedy: bool, sequences: bool = False, steps: int = _NOISE_STEPS
    ) -> Callable[[Any], Values]:
        """A function that acts, valid while the modules stay as they are. It draws noise `steps` ahead."""
        body, mlp, head, masked = self.body.bound(sequences), self.mlp.bound(), self.head, self.masked
        keys = [(key,) for key in head.keys]
        remembers = PREVIOUS_ACTION in self.body.state_sizes
        ahead: Iterator[Tensor] = iter(())

        def act(inputs: Any) -> Values:
            nonlocal ahead
            features, outputs = body(inputs)
            arguments = head.arguments(mlp(features), inputs[MASK] if masked else None)
            noise = None
            if not greedy and (noise := next(ahead, None)) is None:
                ahead = iter(head.noise((steps, *arguments[0].shape), features.device))
                noise = next(ahead)
            outputs.update(zip(keys, arguments, strict=True))
            outputs.update(head.choose(arguments, noise))
            if remembers:
                self.amend(outputs)
            return outputs

        return act

    def amend(self, outputs: Values) -> None:
        """Remember the action. A collector calls this again if it replaces that with a random one."""
        if PREVIOUS_ACTION in self.body.state_sizes:
            outputs["next", *PREVIOUS_ACTION] = self.head.encode(outputs[self.head.key])

    def check(self, outputs: Values) -> None:
        """`argmax` turns NaN into a valid action, so a collector asks this of each batch."""
        if outputs[self.head.keys[0],].isnan().any():
            raise ValueError(
                f"the policy's {self.head.keys[0]}, and so its action, hold NaN. Has training diverged?"
            )


def only_action(specs: EnvSpecs) -> Leaf:
    leaves = specs._leaves["action"]
    if len(leaves) != 1:
        raise ValueError(
            f"the action has several parts ({', '.join(leaf.name for leaf in leaves)}), and the built-in policies "
            "write one. Join them with gymnasium.wrappers.TransformAction, or use a policy of your own."
        )
    return leaves[0]


def obeys_mask(specs: EnvSpecs, head: Head, masked: bool) -> bool:
    mask = next((leaf for leaf in specs._leaves["observation"] if leaf.key == MASK), None)
    if not masked or mask is None:
        return False
    if not head.maskable or mask.shape != (head.size,):
        raise ValueError(
            f"the env's action_mask, of shape {mask.shape}, does not have an entry for each option of a discrete "
            "action. Pass masked=False to ignore it."
        )
    return True
