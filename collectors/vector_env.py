"""Many envs as one gymnasium vector env, in any number of processes. Imports no torch."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, Self

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from ..common.arguments import whole_number
from ..common.files import check_format
from ..common.seeds import draw_seed
from ..specs import EnvSpecs, SpecRegistry
from ..specs.env_specs import leaves_of
from ..specs.leaves import MASK, Array
from ..specs.registry import EnvLike
from .batches.actions import write_vector_actions
from .batches.layout import NEEDS_RESET, REWARDS, TERMINATED, TRUNCATED, Arrays
from .batches.nesting import action_space_of, join_leaves, observation_space_of
from .batches.observations import to_env_form
from .env_groups.attributes import EnvCommand, method_call
from .env_groups.group import DISABLED, NEXT_STEP, SAME_STEP
from .env_groups.infos import Columns, add_info, batch_infos
from .env_groups.shard import Seeding, arrange
from .parallel.saving import check_state, envs_state, load_envs
from .parallel.shared_envs import SharedEnvs
from .parallel.worker_options import WorkerOptions

STATE_VERSION = 1
_POOL_EVERY = 16  # steps between sharings of the statistics in transforms


class VectorEnv(gym.vector.VectorEnv[Any, Any, Any]):
    """Gives what `SyncVectorEnv` would, step for step, with rollspec's checks, timeouts, restarts and exact resume.

    If the registry has the env's specs the constructor returns at once, while the envs start.

    Args:
        env: A gymnasium id, a registered name, an `EnvRecipe` or a function that builds an env; or a
            list of these, one for each env.
        num_envs: The total. By default a list's length, or else one for each worker.
        num_workers: By default the usable cores, and at most `num_envs`. With 0, envs run in this process.
            `"each"` gives each env a process, unless the first one built has set `shares_nothing = True`.
        autoreset_mode: Gymnasium's. By default next-step, unless a batched recipe cannot step that way.
        reset_options: Given to every reset, the automatic ones too. Those given to `reset` go over them.
        info_keys: Numeric entries of info for a `Rollout` to record. `step` always gives whole infos.
        registry: Where specs are cached.
        step_timeout: Seconds that one step or reset in a worker may take.
        startup_timeout: Seconds that a worker's start, or one env's construction, may take.
        max_restarts: How many failed workers to replace before raising.

    Raises:
        EnvError: An env raised, died, hung or returned bad data. The envs are closed then.
        SpecMismatchError: The envs disagree with each other, or with cached specs that were already used.
    """

    _asked_mode: AutoresetMode | None = None
    _stepping = False

    def __init__(
        self,
        env: EnvLike | Sequence[EnvLike],
        num_envs: int | None = None,
        *,
        num_workers: int | Literal["each"] | None = None,
        autoreset_mode: AutoresetMode | str | None = None,
        reset_options: Mapping[str, Any] | None = None,
        info_keys: Iterable[str | Sequence[str]] = (),
        registry: SpecRegistry | None = None,
        step_timeout: float = 300.0,
        startup_timeout: float = 600.0,
        max_restarts: int = 0,
    ) -> None:
        if autoreset_mode not in (None, *AutoresetMode, *(mode.value for mode in AutoresetMode)):
            raise ValueError(f"autoreset_mode must be 'NextStep', 'SameStep' or 'Disabled', not {autoreset_mode!r}")
        self._asked_mode = None if autoreset_mode is None else AutoresetMode(autoreset_mode)
        registry = registry or SpecRegistry()
        share, number = arrange(
            env, registry, num_envs, None if num_workers == "each" else num_workers, info_keys, reset_options
        )
        workers = WorkerOptions.checked(number, step_timeout, startup_timeout, max_restarts)
        if num_workers == "each":
            workers = workers._replace(number=len(share), cautious=not share.isolated)
        self._envs = SharedEnvs(share, workers, Seeding(draw_seed()), registry, reset=False)
        if self._envs.cached.specs is None or not share.counted:
            self._envs.wait()

    @classmethod
    def _of(cls, envs: SharedEnvs) -> Self:
        (self := cls.__new__(cls))._envs = envs
        return self

    @property
    def num_envs(self) -> int:  # type: ignore[override]
        return len(self._envs.share)

    @property
    def specs(self) -> EnvSpecs:
        """The specs of one env. If they are not cached and no reset has shown them, this resets the envs."""
        return self._envs.specs

    @cached_property
    def _steps(self) -> Iterator[int]:
        return itertools.count()

    @cached_property
    def _spaces(self) -> tuple[gym.Space[Any], gym.Space[Any]]:
        envs = self._envs
        # A mask or a state of several agents is among their observations, and only a reset shows those.
        known = envs.cached.specs is None and not envs.descriptions[0].specs.groups
        specs = envs.descriptions[0].specs if known else envs.specs
        return observation_space_of(specs), action_space_of(specs)

    @cached_property
    def single_observation_space(self) -> gym.Space[Any]:  # type: ignore[override]
        return self._spaces[0]

    @cached_property
    def single_action_space(self) -> gym.Space[Any]:  # type: ignore[override]
        return self._spaces[1]

    @cached_property
    def observation_space(self) -> gym.Space[Any]:  # type: ignore[override]
        return batch_space(self.single_observation_space, self.num_envs)

    @cached_property
    def action_space(self) -> gym.Space[Any]:  # type: ignore[override]
        return batch_space(self.single_action_space, self.num_envs)

    @cached_property
    def autoreset_mode(self) -> AutoresetMode:
        self._envs.wait()
        modes = self._envs.descriptions[0].modes
        if self._asked_mode not in (None, *modes):
            names = " or ".join(repr(mode.value) for mode in modes)
            raise ValueError(f"this batched env can step only with autoreset_mode={names}. Build it in another mode.")
        return self._asked_mode or (NEXT_STEP if NEXT_STEP in modes else modes[0])

    @cached_property
    def metadata(self) -> dict[str, Any]:  # type: ignore[override]
        mode = self.autoreset_mode
        return self._envs.descriptions[0].render[1] | {"autoreset_mode": mode}

    @cached_property
    def render_mode(self) -> Any:  # type: ignore[override]
        self._envs.wait()
        return self._envs.descriptions[0].render[0]

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[Any, ...]:  # type: ignore[override]
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[Any, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset every env, or those in `options["reset_mask"]`. With one seed, env `i` gets `seed + i`."""
        envs, size = self._idle(), self.num_envs
        given = [seed] * size if seed is None else seed if np.ndim(seed) else range(seed, seed + size)  # type: ignore[arg-type, operator]
        seeds = {index: None if s is None else whole_number("a seed", s, 0) for index, s in enumerate(given)}  # type: ignore[arg-type]
        if len(seeds) != size:
            raise ValueError(f"there are {len(seeds)} seeds for num_envs={size}")
        if options is not None and "reset_mask" in options:
            mask = np.asarray(options.pop("reset_mask"))  # gymnasium's take it out too, and wrappers see that
            if mask.shape != (size,) or mask.dtype != bool or not mask.any():
                raise ValueError(f"reset_mask must be {size} booleans, at least one of them True, not {mask!r}")
            seeds = {index: seeds[index] for index in np.flatnonzero(mask).tolist()}
        if len(seeds) < size:
            self._check_driving()
        mode, reseeded = self.autoreset_mode, len(seeds) == size and seeds[0] is not None
        if reseeded:
            envs.seed, envs.epochs = seeds[0], [0] * len(envs.epochs)  # type: ignore[assignment]
        envs.use_streams(None)
        envs.follow_caller()
        envs.infos = {}
        envs.reset(seeds, options, reseeded)
        envs.set_mode(mode, with_infos=True)
        envs.driver = VectorEnv
        return self._observations(envs.arrays), envs.infos

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        """Actions reach the envs as they are. One of the wrong shape, out of range or not finite is a `ValueError`."""
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: Any) -> None:
        """Start a step, and return while the workers take it."""
        envs = self._idle()
        self._check_driving()
        if self.autoreset_mode is DISABLED and (over := envs.arrays[NEEDS_RESET]).any():
            raise RuntimeError(
                f"the episodes of envs {np.flatnonzero(over).tolist()} have ended, and autoreset is disabled. Call "
                'reset(options={"reset_mask": ...}) first.'
            )
        envs.follow_caller()
        if (steps := next(self._steps)) and steps % _POOL_EVERY == 0:
            envs.pool_statistics()
        unshared = write_vector_actions(envs.layout, actions, envs.arrays)
        envs.infos, self._stepping, envs.driver = {}, True, None
        envs.submit(envs.slots, unshared)

    def step_wait(self) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        """Return the observations, rewards, terminations, truncations and infos of the step that was started."""
        if not self._stepping:
            raise RuntimeError("step_wait needs a step_async before it")
        envs, arrays, self._stepping = self._envs, self._envs.arrays, False
        if lost := envs.finish(envs.slots)[1]:
            self._truncate([index for slot in envs.slots_of(lost) for index in envs.shares[slot].indices])
        envs.driver, rewards = VectorEnv, arrays[REWARDS].copy()
        flags = arrays[TERMINATED][:, 0].copy(), arrays[TRUNCATED][:, 0].copy()
        return self._observations(arrays), rewards if rewards.shape[1] > 1 else rewards[:, 0], *flags, envs.infos

    def _truncate(self, lost: list[int]) -> None:
        """These envs' worker was replaced before they stepped. Each episode ends where it was."""
        envs, arrays, columns = self._envs, self._envs.arrays, Columns()
        for index in lost:
            info: dict[str, Any] = {"interrupted": True}
            if self.autoreset_mode is SAME_STEP:
                info = {"final_obs": self._observations(envs.before, index), "final_info": info}
            add_info(columns, index, info)
        batch_infos(envs.infos, columns, self.num_envs)
        if self.autoreset_mode is SAME_STEP:
            envs.reset(dict.fromkeys(lost))
        else:
            for key, values in envs.before.items():
                arrays[key][lost] = True if key == NEEDS_RESET else values[lost]
        arrays[REWARDS][lost], arrays[TERMINATED][lost], arrays[TRUNCATED][lost] = 0, False, True

    def _observations(self, arrays: Arrays, index: int | slice = slice(None)) -> Any:
        layout = self._envs.layout
        leaves = [leaf for leaf in layout.observation if leaf.key != MASK or leaves_of(layout.specs).mask is None]
        values = (to_env_form(leaf, arrays[leaf.key])[index] for leaf in leaves)
        return join_leaves(layout.specs.observation_space, leaves, values)

    def _idle(self) -> SharedEnvs:
        if self._stepping:
            raise RuntimeError("a step is under way. Call step_wait first.")
        self._envs.wait()
        return self._envs

    def _check_driving(self) -> None:
        if self._envs.driver is not VectorEnv:
            raise RuntimeError("call reset() first: these envs are new, were interrupted, or were stepped by a Rollout")

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method on every env, and return copies of the results. An attribute's name gives its value."""
        return tuple(self._idle().operate(dict.fromkeys(self._envs.share.indices, method_call(name, args, kwargs))))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """As `call`, which is what gymnasium's does."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or tuple has a value for each env. A name that the envs lack is added, with a warning."""
        values = values if isinstance(values, list | tuple) else [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(f"there are {len(values)} values for num_envs={self.num_envs}")
        operations = {index: EnvCommand(name, (value,)) for index, value in enumerate(values, self._envs.share.first)}
        try:
            self._idle().operate(operations)
        except AttributeError as error:
            warnings.warn(f"{error} It has been added.", stacklevel=2)
            self._envs.operate(operations, verify=False)
            for attrs in self._envs.attrs:
                del attrs[name]  # which a new env is expected to have

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def state_dict(self) -> dict[str, Any]:
        """Return all that is needed to go on in mid-episode, as data that loads with `weights_only=True`."""
        self._idle().pool_statistics()
        return {"format": "rollspec-envs", "version": STATE_VERSION, **envs_state(self._idle())}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Go on from `state_dict()`, by replaying each env's episode. Return the observations, as `reset` does.

        An env that does not arrive where it was begins a new episode, with a warning. `infos["restored"]` says which.
        """
        state, envs = check_format(dict(state_dict), "this state", "rollspec-envs", STATE_VERSION), self._idle()
        mode = self.autoreset_mode
        if mode is SAME_STEP and any(entry.get("over") for entry in state["envs"]):
            raise ValueError("the state has envs that await a reset, so it is of another autoreset_mode")
        check_state(envs, state)
        lost, _ = load_envs(envs, state)
        envs.use_streams(None)
        envs.set_mode(mode, with_infos=True)
        envs.driver = VectorEnv
        return self._observations(envs.arrays), {"restored": ~np.isin(np.arange(self.num_envs), lost)}

    def close_extras(self) -> None:
        self._envs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._envs.close(abort=kind is not None)
        self.close()

    def __repr__(self) -> str:
        return f"VectorEnv({self._envs.share.sources[0].label!r}, num_envs={self.num_envs})"
