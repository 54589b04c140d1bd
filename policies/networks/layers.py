"""The MLPs of the built-in policies, and functions that initialise other layers and attach them to a module."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

LayerT = TypeVar("LayerT", nn.Linear, nn.Conv2d)
ModuleT = TypeVar("ModuleT", bound=nn.Module)

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "elu": nn.functional.elu,
}


def init_orthogonal(layer: LayerT, gain: float = math.sqrt(2)) -> LayerT:
    """Give the layer orthogonal weights and a bias of zero, and return it."""
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def module_list(modules: Iterable[ModuleT]) -> Sequence[ModuleT]:
    """Return an `nn.ModuleList`, under a type that says what it holds."""
    return cast(Sequence[ModuleT], nn.ModuleList(modules))


def set_unregistered(module: nn.Module, **attributes: object) -> None:
    """Set attributes that do not become submodules, so that their weights are not stored under those names too."""
    vars(module).update(attributes)


class MLP(nn.Module):
    """Linear layers, with an activation after all but the last.

    With an `output_gain`, which is the last layer's, all layers are initialised orthogonally. Without one they are
    initialised as torch does it.
    """

    def __init__(
        self,
        input_size: int,
        hidden_sizes: Sequence[int],
        output_size: int,
        activation: str,
        output_gain: float | None = None,
    ) -> None:
        super().__init__()
        if activation not in _ACTIVATIONS:
            raise ValueError(f"activation must be one of {list(_ACTIVATIONS)}, not {activation!r}")
        sizes = [input_size, *hidden_sizes, output_size]
        if not all(isinstance(size, int) and size > 0 for size in sizes):
            raise ValueError(f"hidden_sizes must be positive whole numbers, not {list(hidden_sizes)}")

        self.activation = activation
        self.layers = module_list(nn.Linear(inputs, outputs) for inputs, outputs in itertools.pairwise(sizes))
        if output_gain is not None:
            *hidden_layers, output_layer = self.layers
            for layer in hidden_layers:
                init_orthogonal(layer)
            init_orthogonal(output_layer, output_gain)

    def forward(self, features: Tensor) -> Tensor:
        activation = _ACTIVATIONS[self.activation]
        *hidden_layers, output_layer = self.layers
        for layer in hidden_layers:
            features = activation(layer(features))
        output: Tensor = output_layer(features)
        return output


class RowScorer(MLP):
    """Reads its input as a row for each output, and scores every row with the same MLP."""

    def __init__(
        self,
        input_size: int,
        hidden_sizes: Sequence[int],
        output_size: int,
        activation: str,
        output_gain: float | None = None,
    ) -> None:
        row_size = input_size // output_size
        super().__init__(row_size, hidden_sizes, 1, activation, output_gain)
        self.num_rows = output_size

    def forward(self, features: Tensor) -> Tensor:
        rows = features.unflatten(-1, (self.num_rows, -1))
        return super().forward(rows).squeeze(-1)
