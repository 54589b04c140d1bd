"""Functions with which an algorithm builds its TorchRL loss from the user's policy, and looks inside a loss."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor, nn
from torchrl.objectives import LossModule

from ...common.migrations.weights import upgrade_weights
from ...common.weights import load_weights, weights_of

# A class of loss, a partial of one, or any function that takes the networks and returns a loss.
LossFactory = Callable[..., LossModule]


def policy_part(policy: Any, name: str, *, needed_by: str, factory: str) -> Any:
    """Return an attribute of the policy, such as its `actor`. The error names a `factory` whose policies have it."""
    if not hasattr(policy, name):
        raise ValueError(f"{needed_by} needs a policy with `.{name}`, such as {factory} builds")
    return getattr(policy, name)


def fixed_keywords(factory: LossFactory) -> Mapping[str, Any]:
    """The keywords that the user has set, if the factory is a partial."""
    return getattr(factory, "keywords", {})


def takes_keyword(factory: LossFactory, name: str) -> bool:
    parameters = inspect.signature(factory).parameters
    return name in parameters or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def build_loss(factory: LossFactory, *networks: Any, **defaults: Any) -> LossModule:
    """Call the factory with the networks, and with those defaults that it takes and that the user has not set."""
    keywords = {}
    for name, value in defaults.items():
        if takes_keyword(factory, name) and name not in fixed_keywords(factory):
            keywords[name] = value
    return factory(*networks, **keywords)


def build_lazy_parts(loss: nn.Module, weight_names: Collection[str]) -> None:
    """TorchRL builds some parts of a loss when they are first read. Build those that these stored weights are of."""
    for path, module in list(loss.named_modules()):
        if not isinstance(module, LossModule):
            continue
        prefix = f"{path}." if path else ""
        own_names = [name.removeprefix(prefix).lstrip("_") for name in weight_names if name.startswith(prefix)]
        for part in ("value_estimator", "target_entropy"):
            if any(name.startswith(part) for name in own_names):
                getattr(module, part, None)


def inherit_weights(loss: nn.Module, stored: Mapping[str, Tensor], is_wanted: Callable[[str], bool]) -> None:
    """Load those of another loss's stored weights that this one has too, and whose names are wanted."""
    weights = weights_of(loss)
    for name, tensor in upgrade_weights(stored, weights).items():
        if name in weights and is_wanted(name):
            weights[name] = tensor
    load_weights(loss, weights)


def discount_of(loss: nn.Module) -> Tensor:
    """Return the tensor that the loss reads its discount from. TorchRL builds its estimator when that is read."""
    for module in [unwrap_loss(loss), *loss.modules()]:
        if getattr(module, "default_value_estimator", None) is not None:
            module = module.value_estimator
        gamma = getattr(module, "gamma", None)
        if isinstance(gamma, Tensor):
            return gamma
    raise ValueError(
        f"{type(loss).__name__} has nowhere to take gamma. Give it a TorchRL value estimator, or a buffer named gamma."
    )


def warn_of_replaced_value(name: str, in_loss: Tensor, setting: float, default: float | None) -> None:
    """Warn if the user has built a loss with a value of their own, which the algorithm's setting will overwrite."""
    expected = [setting] if default is None else [setting, default]
    if not any((in_loss == value).all() for value in expected):
        warnings.warn(
            f"the algorithm's {name} of {setting:g} replaces the loss's {float(in_loss.max()):g}. "
            f"Give {name} to the algorithm.",
            stacklevel=1,
        )


def has_target_networks(loss: nn.Module) -> bool:
    """Whether this is a TorchRL loss that keeps delayed copies of some of its networks."""
    if not isinstance(loss, LossModule):
        return False
    return any(name.startswith("target_") and name.endswith("_params") for name, _ in loss.named_children())


def unwrap_loss(loss: nn.Module) -> LossModule:
    """Return the TorchRL loss that has the target networks, which the user may have wrapped in a module of their own.

    A loss that has no target networks anywhere is returned as it is.
    """
    for module in loss.modules():
        if has_target_networks(module):
            return module
    return loss
