"""The form in which envs are saved. These keys are stored in users' checkpoints, so none may be renamed.

Pickling an env would silently lose the state of a simulator such as MuJoCo's or Atari's. So what is saved is how the
current episode began and all that has been done to the env since, from which the episode can be played again.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypedDict

from ..batches.layout import RETURNS, Arrays, Layout
from .attributes import EnvCommand, make_command

BEFORE_RESET = -1  # In place of a step, for a command from before the current episode.
RNG_OUTCOME = "random generator"  # The key, in an outcome, of the state of the env's own generators.


class SavedEnv(TypedDict, total=False):
    """One env. If its episode cannot be played again, it has only `lost`, `attrs` and `epoch`."""

    lost: str  # Why it cannot.
    attrs: dict[str, Any]  # The latest value of each attribute that has been set.
    epoch: int  # Its worker's `seed_epoch`.

    seed: int  # The last seed that it was given.
    episodes: int  # How often it has been reset since.
    origin: Any  # The current episode's seed, or else the state of the env's generators before that reset.
    options: Any  # Those given to that reset.
    steps: int
    actions: Arrays
    operations: list[tuple[int, tuple[Any, ...]]]  # Each command's step, and its name, args and kwargs.
    over: bool  # The episode has ended, and the env awaits its reset.
    outcome: dict[str, Any]  # Where playing the episode again must arrive.


class SavedRngs(TypedDict):
    """The global random generators of one set of workers, and of the process that steps them.

    They are of use only to workers that divide the same envs in the same way.
    """

    first: int  # The index of the first env.
    sizes: list[int]  # How many envs each worker has.
    here: Any  # The state in the stepping process, or None if the generators there are the user's own.
    workers: list[Any]  # The state in each worker process.


class ExtraState(NamedTuple):
    """What a subclass of `Rollout` has returned from `get_extra_state`, and which envs that rollout had."""

    start_index: int
    num_envs: int
    state: Any


class SavedEnvs(NamedTuple):
    envs: list[SavedEnv]
    rngs: list[SavedRngs]
    extra_states: list[ExtraState]


def join_saved(parts: list[SavedEnvs]) -> SavedEnvs:
    joined = SavedEnvs([], [], [])
    for part in parts:
        joined.envs.extend(part.envs)
        joined.rngs.extend(part.rngs)
        joined.extra_states.extend(part.extra_states)
    return joined


class TimedCommand(NamedTuple):
    """A command, and the step of the episode that it came before, or `BEFORE_RESET`."""

    step: int
    command: EnvCommand


def commands_of(saved: SavedEnv) -> list[TimedCommand]:
    """For an env whose episode is lost, these only set its attributes again."""
    stored = saved.get("operations")
    if stored is None:
        stored = [(BEFORE_RESET, (name, (value,), None)) for name, value in saved["attrs"].items()]
    return [TimedCommand(step, make_command(*fields)) for step, fields in stored]


def outcome_of(layout: Layout, arrays: Arrays, row: int) -> dict[str, Any]:
    """An env's observation and return, by the names that a warning gives them."""
    outcome = {leaf.name: arrays[leaf.key][row : row + 1].astype(leaf.dtype) for leaf in layout.observation}
    outcome["return"] = arrays[RETURNS][row].copy()
    return outcome
