"""Action masks: reading them from an env into the flat `action_mask` array, and finding each action's entries there.

The rest of the collector treats that array as one more leaf of the observation.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...common.keys import Key
from ...specs import EnvSpecs
from ...specs.env_specs import leaves_of
from ...specs.errors import BadDataError
from ...specs.leaves import MASK, MASK_NAME, Array
from ...specs.live_envs import unbatch
from ...specs.masks import flatten_mask
from .layout import Arrays, Layout


class MaskWriter:
    """Writes the masks of some gymnasium envs into their arrays. For envs with no mask, it writes nothing.

    Nothing is chosen after an episode's last step, so there (`final`) an env may leave its mask out.
    """

    def __init__(self, layout: Layout, arrays: Arrays) -> None:
        self._layout = layout
        self._arrays = arrays
        self.has_mask = layout.mask is not None

    def write_current(self, index: int, observation: Any, info: Mapping[str, Any], final: bool = False) -> None:
        """Write the mask that the policy is to obey next."""
        if self.has_mask:
            self._arrays[MASK][index] = _read_mask(self._layout, observation, info, final)

    def write_next(self, index: int, observation: Any, info: Mapping[str, Any], final: bool) -> None:
        """Write the mask that a step has given."""
        if self.has_mask:
            self._arrays["next", *MASK][index] = _read_mask(self._layout, observation, info, final)

    def of_member(self, observations: Any, infos: Mapping[str, Any], row: int) -> dict[str, Any]:
        """One env's mask out of a vector env's results, in a dict that can stand for its observation and its info."""
        assert self._layout.mask is not None
        source = observations if self._layout.mask.source == "observation" else infos
        entries = {key: source[key] for key in (MASK_NAME, f"_{MASK_NAME}") if key in source}
        return dict(unbatch(entries, row))

    def allow_all(self, index: int | Array) -> None:
        """For an env that awaits its reset. Its action will be ignored, but the policy must be able to choose one."""
        if self.has_mask:
            self._arrays[MASK][index] = True

    def refuse_unknown_mask(self, info: Mapping[str, Any]) -> None:
        """Raise `BadDataError` if a step's info has a mask, though the first reset's had none."""
        if not self.has_mask and info and info.get(MASK_NAME) is not None:
            raise BadDataError(
                'its info has an action_mask, which no policy would obey. Return info["action_mask"] from reset() too'
            )


def _read_mask(layout: Layout, observation: Any, info: Mapping[str, Any], final: bool) -> Array | bool:
    assert layout.mask is not None and layout.specs.action_space is not None
    source = observation if layout.mask.source == "observation" else info
    given = source.get(MASK_NAME)
    if given is None:
        if final:
            return True
        raise BadDataError(f"the {layout.mask.source} has no action_mask, though it had one after the first reset")
    mask = flatten_mask(given, layout.specs.action_space)
    if mask.size != layout.mask.size:
        raise BadDataError(f"action_mask has {mask.size} entries, but it had {layout.mask.size} after the first reset")
    return mask


def mask_is_in_info(layout: Layout) -> bool:
    """If so, whoever acts outside a collector must pass the mask beside the observation."""
    return layout.mask is not None and layout.mask.source == "info"


def mask_arrays(layout: Layout, observations: Any, given_masks: Any, num_envs: int) -> Arrays:
    """The flat masks for `PolicyRunner.act`, out of its arguments. The result is empty for an env with no mask."""
    if layout.mask is None:
        if given_masks is not None:
            raise ValueError("action_mask was given, but these specs have no mask that is apart from the observation")
        return {}
    if given_masks is None:
        if mask_is_in_info(layout):
            raise ValueError(
                'this env has an action mask. Pass it: act(observations, action_mask=infos["action_mask"]).'
            )
        given_masks = observations[MASK_NAME]

    masks = np.empty((num_envs, layout.mask.size), bool)
    for index in range(num_envs):
        holder = {MASK_NAME: unbatch(given_masks, index)}
        masks[index] = _read_mask(layout, holder, holder, final=True)
    return {MASK: masks}


class MaskedActions(NamedTuple):
    """A mask that has an entry for each option of the discrete actions: the env's, or a group of agents'.

    Attributes:
        key: The mask's.
        columns: Which of its entries belong to each action.
        choice_starts: The entry at which each categorical choice starts. A `MultiDiscrete` action has several.
    """

    key: Key
    columns: dict[Key, slice]
    choice_starts: list[int]


def find_masked_actions(layout: Layout) -> list[MaskedActions]:
    found = [_masked_actions(layout.specs, ())]
    found += [_masked_actions(layout.specs.of_agent(group), (group,)) for group in layout.groups]
    return [masked for masked in found if masked is not None]


def _masked_actions(specs: EnvSpecs, prefix: Key) -> MaskedActions | None:
    leaves = leaves_of(specs)
    columns = {}
    choice_starts = []
    size = 0
    for leaf in leaves.action:
        if leaf.choices:
            columns[prefix + leaf.key] = slice(size, size + sum(leaf.choices))
        for num_options in leaf.choices:
            choice_starts.append(size)
            size += num_options

    mask_fits = any(leaf.key == MASK and leaf.shape == (size,) for leaf in leaves.observation)
    if not columns or not mask_fits:
        return None
    return MaskedActions(prefix + MASK, columns, choice_starts)


def check_some_action_is_legal(
    masks: Iterable[MaskedActions], layout: Layout, arrays: Arrays, start_index: int, ended_rows: Sequence[int] = ()
) -> None:
    """Raise `ValueError` if a mask leaves some choice with no option, other than in `ended_rows`."""
    for masked in masks:
        possible = np.logical_or.reduceat(arrays[masked.key], masked.choice_starts, axis=-1)
        for ended_row in ended_rows:
            possible[ended_row] = True
        if possible.all():
            continue
        row, agent_index, *_ = np.argwhere(~possible)[0]
        problem = "action_mask allows no action, though the episode has not ended"
        if masked.key == MASK:
            raise ValueError(f"env {start_index + row}: {problem}")
        agent = layout.groups[masked.key[0]][agent_index]
        raise ValueError(
            f"env {start_index + row}, agent {agent!r}: {problem}. For a game of turns, use rollspec.envs.TwoPlayer."
        )
