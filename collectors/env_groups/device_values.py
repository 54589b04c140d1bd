"""What a batched env on a GPU exchanges with a policy in the same process, in place of the step's arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...common.keys import Values
from ...common.nested_tensors import to_device, to_host
from ...specs.errors import BadDataError
from ...specs.leaves import MASK_NAME, Array, Leaf
from ..batches.layout import Layout
from ..batches.nesting import join_leaves, pick_leaf
from ..batches.observations import not_finite_error


class DeviceValues:
    """Checks the observations where they are, and keeps them in `values` under the keys of the arrays.

    Only boxes stay there. A discrete value or a mask is small, and is checked on the host. Each write makes new
    tensors, since a batch keeps the earlier ones.

    Args:
        values: The dict that the policy's staging reads. It puts its actions there too.

    Attributes:
        host_leaves: Those of the observation that go through the arrays.
    """

    def __init__(self, layout: Layout, values: Values, device: torch.device, num_envs: int) -> None:
        self._layout = layout
        self._values = values
        self._device = device
        self._num_envs = num_envs
        self._leaves = [leaf for leaf in layout.env_observation if leaf.kind == "box" and MASK_NAME not in leaf.key]
        self.host_leaves = [leaf for leaf in layout.env_observation if leaf not in self._leaves]

    def host_part(self, observations: Any) -> Any:
        """The same observations, with an array for each of the `host_leaves`."""
        if not self.host_leaves:
            return observations
        leaves = self._layout.env_observation
        parts = [pick_leaf(observations, leaf) for leaf in leaves]
        parts = [part if leaf in self._leaves else to_host(part) for leaf, part in zip(leaves, parts, strict=True)]
        return join_leaves(self._layout.specs.observation_space, leaves, parts)

    def write_step(self, observations: Any) -> None:
        for leaf in self._leaves:
            value = self._check_finite(leaf, self._pick(observations, leaf).clone())
            self._values[leaf.key] = value
            self._values["next", *leaf.key] = value

    def write_reset(self, observations: Any, rows: Array) -> None:
        self._write_rows((), observations, rows)

    def write_final(self, final_observations: Any, rows: Array, is_batched: bool) -> None:
        """The step's observations of these rows belong to new episodes. Put the old ones' last under `next`.

        Unless they are batched, the final observations have one member's whole observation in each row.
        """
        if is_batched:
            self._write_rows(("next",), final_observations, rows)
            return
        for leaf in self._leaves:
            value = self._values["next", *leaf.key].clone()
            for row in rows.tolist():
                if final_observations[row] is not None:  # The group refuses a missing one.
                    value[row] = to_device(pick_leaf(final_observations[row], leaf), self._device)
            self._values["next", *leaf.key] = self._check_finite(leaf, value)

    def _write_rows(self, prefix: Sequence[str], observations: Any, rows: Array) -> None:
        is_new = np.zeros(self._num_envs, bool)
        is_new[rows] = True
        mask = to_device(is_new, self._device)
        for leaf in self._leaves:
            key = (*prefix, *leaf.key)
            new = self._pick(observations, leaf)
            old = self._values.get(key, new)
            self._values[key] = self._check_finite(leaf, torch.where(mask.view(-1, *[1] * len(leaf.shape)), new, old))

    def _pick(self, observations: Any, leaf: Leaf) -> torch.Tensor:
        value: torch.Tensor = to_device(pick_leaf(observations, leaf), self._device)
        shape = (self._num_envs, *leaf.shape)
        if value.shape != shape:
            raise BadDataError(f"{leaf.name} has shape {tuple(value.shape)}, but its space says {shape}")
        return value.detach().to(getattr(torch, leaf.dtype.name))

    def _check_finite(self, leaf: Leaf, value: torch.Tensor) -> torch.Tensor:
        if leaf.dtype.kind == "f" and not value.isfinite().all():
            raise not_finite_error(leaf, value[~value.isfinite()][0].item())
        return value
