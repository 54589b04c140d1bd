"""What an algorithm's constructor needs to build its TorchRL loss from the user's policy."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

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
