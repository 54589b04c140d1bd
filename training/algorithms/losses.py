"""Functions with which an algorithm builds its TorchRL loss from the user's policy, and looks inside a loss."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torchrl.objectives import LossModule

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


def build_loss(factory: LossFactory, *networks: Any, **defaults: Any) -> LossModule:
    """Call the factory with the networks, and with those defaults that it takes and that the user has not set."""
    parameters = inspect.signature(factory).parameters
    takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    keywords = {}
    for name, value in defaults.items():
        is_taken = takes_any_keyword or name in parameters
        if is_taken and name not in fixed_keywords(factory):
            keywords[name] = value
    return factory(*networks, **keywords)


def has_target_networks(loss: nn.Module) -> bool:
    """Whether this is a TorchRL loss that keeps delayed copies of some of its networks."""
    return isinstance(loss, LossModule) and any(name.startswith("target_") for name, _ in loss.named_children())


def unwrap_loss(loss: nn.Module) -> LossModule:
    """Return the TorchRL loss that has the target networks, which the user may have wrapped in a module of their own.

    A loss that has no target networks anywhere is returned as it is.
    """
    for module in loss.modules():
        if has_target_networks(module):
            return module
    return loss
