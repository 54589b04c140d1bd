"""Deciding whether a trace of a loss still holds. Nothing else decides that.

A trace reads the loss's tensors anew at each run, but every Python value is fixed in it. The fingerprint has those
values, as far as they can be seen, and `traced_loss.py` keeps one trace for each fingerprint. What it cannot see, such
as a number in a global or a closure, is caught only when that module compares a trace with the loss itself.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from tensordict.nn import interaction_type
from torch import Tensor, nn
from torchrl.modules import recurrent_mode

from ...common.internals import member_dicts
from ...common.python_state import SCALAR_TYPES
from .gradients import StepInputs


class _Entry(NamedTuple):
    """Where a watched value is found: `container[name]`."""

    container: dict[Any, Any]
    name: Any


class LossWatcher:
    """Takes the fingerprints of one loss.

    Walking the loss's modules at every step would be too slow. So the places to look at are listed once, here, and an
    attribute that is added later is not seen.
    """

    def __init__(self, loss: object) -> None:
        self.loss = loss
        self._scalars: list[_Entry] = []  # These are compared by value.
        self._objects: list[_Entry] = []  # These are tensors and modules, which are compared by identity.
        for container in _containers_of(loss):
            for name, value in container.items():
                if isinstance(value, SCALAR_TYPES):
                    self._scalars.append(_Entry(container, name))
                elif isinstance(value, Tensor | nn.Module):
                    self._objects.append(_Entry(container, name))

    def fingerprint(self, inputs: StepInputs) -> Hashable:
        """Return a value that is equal for two steps if one trace serves both.

        It has the ids of `watched_objects()`. Whoever keeps it must keep those too, so that no id is reused.
        """
        scalars = [container.get(name) for container, name in self._scalars]
        object_ids = [id(container.get(name)) for container, name in self._objects]
        addresses = [parameter.data_ptr() for parameter in inputs.parameters]
        minibatch_layout = [(key, value.shape, value.dtype) for key, value in inputs.values.items()]
        options = (tuple(inputs.shape), inputs.tensordict is None, inputs.diagnostics, inputs.max_grad_norm)
        global_modes = (
            recurrent_mode(),
            interaction_type(),
            torch.is_autocast_enabled("cpu"),
            torch.is_autocast_enabled("cuda"),
        )
        return (*scalars, *object_ids, *addresses, *minibatch_layout, *options, *global_modes)

    def watched_objects(self) -> list[object]:
        return [container.get(name) for container, name in self._objects]


def _containers_of(loss: object) -> list[dict[Any, Any]]:
    """Return the dicts in which the loss's modules keep their attributes, and each public attribute that is a dict."""
    if not isinstance(loss, nn.Module):
        return []
    containers = []
    for module in loss.modules():
        containers.append(vars(module))
        containers += member_dicts(module)
        for name, value in vars(module).items():
            if type(value) is dict and not name.startswith("_"):
                containers.append(value)
    return containers
