"""`UserEncoder`, which fits the module of a factory's `encoder=` into a `Body`.

The user's module is built with a gymnasium space, and is called on a batch of values of that space, with one leading
dimension. Everything else is done here: time and agents as further dimensions, normalisation, and the module's mode.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from ...common.callables import name_of
from ...common.eval_mode import in_eval_mode
from ...common.keys import Key, Values
from ...specs.leaves import Leaf
from .layers import module_list
from .normalizer import CLIP, Normalizer

EncoderFactory = Callable[[Space[Any]], nn.Module]

# The names and indices that lead to a leaf inside the value that the user's module is given.
_Path = tuple[str | int, ...]

# A batch of one shows a `squeeze()` that would drop the batch's dimension.
_TRIAL_BATCH_SIZES = (3, 1)

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


class EncoderChoice(NamedTuple):
    """The user's choice of an encoder for the part of the observation that is under `key`."""

    factory: EncoderFactory
    key: Key
    leaves: list[Leaf]


class UserEncoder(nn.Module):
    """Maps a network's inputs, with any number of leading dimensions, to `output_size` features each.

    The user's module is in eval mode whenever gradients are off. So an action depends neither on dropout nor on which
    other envs are in its batch, and only learning moves the statistics of a BatchNorm.

    Raises:
        TypeError: The factory does not return a module.
        ValueError: The module cannot be built, or does not map a batch of observations to a batch of features.
    """

    def __init__(self, choice: EncoderChoice, normalize: bool) -> None:
        super().__init__()
        self.inputs = module_list(_LeafInput(leaf, choice.key, normalize) for leaf in choice.leaves)
        spaces_by_path = {}
        for leaf, leaf_input in zip(choice.leaves, self.inputs, strict=True):
            spaces_by_path[leaf_input.path] = _space_of(leaf, is_standardized=leaf_input.normalizer is not None)
        space = _assemble(spaces_by_path, as_dict=_dict_space, as_tuple=spaces.Tuple)

        name = name_of(choice.factory)
        self.module = _build_module(choice.factory, space)
        sizes = {self._try_on(choice.leaves, batch_size, name, space) for batch_size in _TRIAL_BATCH_SIZES}
        if len(sizes) > 1:
            raise ValueError(f"the encoder {name} returns a number of features that depends on the size of the batch")
        self.output_size = sizes.pop()

    def forward(self, inputs: Values) -> Tensor:
        first = self.inputs[0]
        value = inputs[first.key]
        batch_shape = value.shape[: value.ndim - len(first.shape)]
        features: Tensor = self._call_module(inputs)
        return features.float().reshape(*batch_shape, self.output_size)

    def act(self, inputs: Values) -> Tensor:
        """`forward` for a collector. A tensor that the module made in inference mode and kept could not be trained."""
        with torch.inference_mode(False), torch.no_grad():
            return self.forward(inputs)

    def update_normalization(self, batch: Values) -> None:
        for leaf_input in self.inputs:
            if leaf_input.normalizer is not None:
                leaf_input.normalizer.update(batch[leaf_input.key])

    def _call_module(self, inputs: Values) -> Any:
        values_by_path = {leaf_input.path: leaf_input.forward(inputs) for leaf_input in self.inputs}
        observation = _assemble(values_by_path, as_dict=dict, as_tuple=tuple)
        if torch.is_grad_enabled():
            return self.module(observation)
        with in_eval_mode(self.module):
            return self.module(observation)

    @torch.no_grad()
    def _try_on(self, leaves: Sequence[Leaf], batch_size: int, name: str, space: Space[Any]) -> int:
        """Return the number of features that the module gives. This also gives any lazy layers their weights."""
        inputs = {leaf.key: _example_batch(leaf, batch_size) for leaf in leaves}
        try:
            features = self._call_module(inputs)
        except Exception as error:
            raise ValueError(
                f"the encoder {name} failed on a batch of {batch_size} from {space}: {type(error).__name__}: {error}. "
                "Observations come in the space's own shape and dtype, so convert bytes and indices in forward()."
            ) from error

        if not isinstance(features, Tensor):
            raise ValueError(f"the encoder {name} must return one tensor of features, not a {type(features).__name__}")
        if features.ndim != 2 or len(features) != batch_size or features.numel() == 0:
            raise ValueError(
                f"the encoder {name} returned shape {tuple(features.shape)} for a batch of {batch_size}. It must "
                f"return ({batch_size}, features), as flatten(1) does."
            )
        return features.shape[1]


class _LeafInput(nn.Module):
    """Takes one leaf from a network's inputs, as the user's module gets it. Bytes are never standardised."""

    def __init__(self, leaf: Leaf, root: Key, normalize: bool) -> None:
        super().__init__()
        self.key = leaf.key
        self.shape = leaf.shape
        depth = len(leaf.key) - len(root)
        self.path: _Path = leaf.path[len(leaf.path) - depth :]
        self.normalizer: Normalizer | None = None
        if normalize and leaf.kind == "box" and leaf.dtype != np.uint8:
            self.normalizer = Normalizer(leaf.size)

    def forward(self, inputs: Values) -> Tensor:
        value: Tensor = inputs[self.key]
        if self.normalizer is None:
            # Copy: a module that writes to its input would change the batch, or the env's own array.
            return value.clone(memory_format=torch.contiguous_format).reshape(-1, *self.shape)
        rows = value.reshape(-1, len(self.normalizer.mean)).float()
        return self.normalizer.forward(rows).reshape(-1, *self.shape)


def mode_dependent_layers(policy: object) -> list[str]:
    """Return the kinds of layer in a policy's `UserEncoder`s that compute otherwise in learning than in acting."""
    modules = policy.modules() if isinstance(policy, nn.Module) else ()
    layers = [layer for module in modules if isinstance(module, UserEncoder) for layer in module.modules()]
    kinds = set()
    for layer in layers:
        drops_out = isinstance(layer, _DROPOUTS) and layer.p > 0
        if layer.training and (drops_out or isinstance(layer, _BATCH_NORMS)):
            kinds.add(type(layer).__name__)
    return sorted(kinds)


def _build_module(factory: EncoderFactory, space: Space[Any]) -> nn.Module:
    name = name_of(factory)
    try:
        module = factory(space)
    except Exception as error:
        raise ValueError(
            f"the encoder cannot be built as {name}(space), for the space {space}: {type(error).__name__}: {error}"
        ) from error
    if not isinstance(module, nn.Module):
        raise TypeError(f"the encoder {name}(space) must give an nn.Module, not a {type(module).__name__}")
    return module


def _assemble(by_path: dict[_Path, Any], as_dict: Callable[[Any], Any], as_tuple: Callable[[Any], Any]) -> Any:
    """Nest values, or spaces, as their paths say. Those whose names are 0, 1 and so on make a tuple."""
    if () in by_path:
        return by_path[()]
    children: dict[str | int, dict[_Path, Any]] = {}
    for path, value in by_path.items():
        children.setdefault(path[0], {})[path[1:]] = value
    items = {name: _assemble(child, as_dict, as_tuple) for name, child in children.items()}
    if list(items) == list(range(len(items))):
        return as_tuple(list(items.values()))
    return as_dict(items)


def _dict_space(items: dict[str, Space[Any]]) -> spaces.Dict:
    """Given a dict and not its items, gymnasium would sort the keys."""
    return spaces.Dict(list(items.items()))


def _space_of(leaf: Leaf, is_standardized: bool) -> Space[Any]:
    """Return the space of the leaf as a batch has it, so with float32 for float64, and indices that start at 0."""
    if is_standardized:
        return spaces.Box(-CLIP, CLIP, leaf.shape, np.float32)
    if leaf.kind == "index":
        return spaces.MultiDiscrete(leaf.high + 1) if leaf.shape else spaces.Discrete(leaf.choices[0])
    if leaf.kind == "binary" and leaf.shape:
        return spaces.MultiBinary(leaf.size if len(leaf.shape) == 1 else leaf.shape)
    return spaces.Box(leaf.low, leaf.high, leaf.shape, leaf.dtype.type)


def _example_batch(leaf: Leaf, batch_size: int) -> Tensor:
    """Return copies of the value that is nearest to zero within the leaf's bounds."""
    value = np.zeros(leaf.shape, leaf.dtype).clip(leaf.low, leaf.high)
    return torch.from_numpy(np.stack([value] * batch_size))
