"""Putting a module in eval mode for a while, so that dropout is off and running statistics stand still."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import nn


@contextlib.contextmanager
def in_eval_mode(policy: object) -> Iterator[None]:
    """Afterwards each module is in the mode that it had, which need not be the same for all."""
    modules = list(policy.modules()) if isinstance(policy, nn.Module) else []
    was_training = {module: module.training for module in modules}
    try:
        for module in modules:
            module.training = False
        yield
    finally:
        for module, training in was_training.items():
            module.training = training
