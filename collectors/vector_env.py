"""`VectorEnv`: many envs as one gymnasium vector env, in any number of processes. It imports no torch."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from ..common.arguments import whole_number
from ..common.files import check_format
from ..common.refusals import Fixed, NotSupportedError, Refused
from ..common.secrets import reveal
from ..common.seeds import draw_seed
from ..specs import EnvSpecs, SpecRegistry
from ..specs.leaves import Array
from ..specs.registry import EnvLike
from .batches.actions import VectorActionWriter
from .batches.layout import NEEDS_RESET, REWARDS, TERMINATED, TRUNCATED, Arrays
from .batches.nesting import action_space_of, observation_space_of
from .batches.observations import vector_observations
from .env_groups.attributes import call_command, set_command
from .env_groups.infos import InfoColumns, add_info, batch_infos
from .env_groups.protocol import DISABLED, NEXT_STEP, SAME_STEP, EnvMetadata
from .env_groups.shard import Seeding
from .env_groups.space_generators import SpaceGenerators, with_generators
from .env_groups.step_host import StepHost
from .parallel.env_arguments import resolve_envs
from .parallel.env_commands import run_commands
from .parallel.saving import check_state_fits, load_envs, save_envs
from .parallel.shared_envs import SharedEnvs
from .parallel.worker_options import checked_options, with_local_worker
from .processes.backend import request

STATE_FORMAT = "rollspec-envs"
STATE_VERSION = 1
_STEPS_BETWEEN_POOLINGS = 16  # Of the statistics in the envs' transforms.

# Keywords of gymnasium's own vector envs: those that can change no result, and those that must stay at their defaults.
_WITHOUT_EFFECT = ("copy", "shared_memory", "context", "daemon")
_ONLY_AT_DEFAULT = {"observation_mode": "same", "worker": None, "max_concurrency": None}
_NO_PROCESSES = "It keeps its processes to itself. Reach the envs with call, get_attr and set_attr."


class _Spaces(NamedTuple):
    single_observation: gym.Space[Any]
    single_action: gym.Space[Any]
    observation: gym.Space[Any]
    action: gym.Space[Any]


class VectorEnv(gym.vector.VectorEnv[Any, Any, Any]):
    """Gives what `SyncVectorEnv` would, step for step, with rollspec's checks, timeouts, restarts and exact resume.

    If the registry has the env's specs the constructor returns at once, while the envs start.

    Args:
        env: A gymnasium id, a registered name, an `EnvRecipe` or a function that builds an env; or a
            list of these, one for each env.
        num_envs: The total. By default a list's length, or else one for each worker.
        num_workers: By default the usable cores, and at most `num_envs`. With 0, envs run in this process.
            `"each"` gives each env a process, unless the first one built has set `shares_nothing = True`.
        local_worker: This process is one of the `num_workers`, and steps its share of the envs instead of waiting.
            That is quicker, but those envs have no timeouts, and a crash in one ends this process.
        autoreset_mode: Gymnasium's. By default next-step, unless a batched recipe cannot step that way.
        reset_options: Given to every reset, the automatic ones too. Those given to `reset` go over them.
        info_keys: Numeric entries of info for a `Rollout` to record. `step` always gives whole infos.
        registry: Where specs are cached.
        step_timeout: Seconds that one step or reset in a worker may take.
        startup_timeout: Seconds that a worker's start, or one env's construction, may take.
        max_restarts: How many failed workers to replace before raising.
        gymnasium_keywords: Those of `SyncVectorEnv` and `AsyncVectorEnv`. `env_fns` is another name for `env`, and
            each of the others either can change no result, or is refused unless it is at its default.

    Raises:
        EnvError: An env raised, died, hung or returned bad data. The envs are closed then.
        SpecMismatchError: The envs disagree with each other, or with cached specs that were already used.
    """

    observation_mode = Fixed("same")
    worker = Fixed(None)
    max_concurrency = Fixed(None)
    reset_async = Refused("Call reset.")
    reset_wait = Refused("Call reset.")
    call_async = Refused("Use call.")
    call_wait = Refused("Use call.")
    observations = Refused("Keep what reset and step return.")
    processes = Refused(_NO_PROCESSES)
    parent_pipes = Refused(_NO_PROCESSES)
    error_queue = Refused(_NO_PROCESSES)

    def __init__(
        self,
        env: EnvLike | Sequence[EnvLike] | SharedEnvs | None = None,
        num_envs: int | None = None,
        *,
        num_workers: int | Literal["each"] | None = None,
        local_worker: bool = False,
        autoreset_mode: AutoresetMode | str | None = None,
        reset_options: Mapping[str, Any] | None = None,
        info_keys: Iterable[str | Sequence[str]] = (),
        registry: SpecRegistry | None = None,
        step_timeout: float = 300.0,
        startup_timeout: float = 600.0,
        max_restarts: int = 0,
        **gymnasium_keywords: Any,
    ) -> None:
        if env is None:
            env = gymnasium_keywords.pop("env_fns", None)
        if env is None:
            raise TypeError("VectorEnv needs an env: a gymnasium id, a function that builds one, or a list of these")
        _check_gymnasium_keywords(gymnasium_keywords)
        self.copy = gymnasium_keywords.get("copy", True)
        self.shared_memory = gymnasium_keywords.get("shared_memory", True)
        self.context = gymnasium_keywords.get("context")
        self.daemon = gymnasium_keywords.get("daemon", True)

        self._asked_mode = _checked_autoreset_mode(autoreset_mode)
        self._token = object()
        self._step_is_running = False
        self._steps_taken = 0

        # A collector passes its own envs, to give its `Rollout` this view of them.
        if isinstance(env, SharedEnvs):
            self._envs = env
        else:
            if registry is None:
                registry = SpecRegistry()
            one_each = num_workers == "each"
            wanted_workers = None if num_workers == "each" else num_workers
            all_envs, count = resolve_envs(env, registry, num_envs, wanted_workers, info_keys, reset_options)
            options = checked_options(len(all_envs) if one_each else count, step_timeout, startup_timeout, max_restarts)
            options = options._replace(isolate_unless_declared=one_each and not all_envs.isolated)
            options = with_local_worker(options, local_worker, all_envs)
            self._envs = SharedEnvs(all_envs, options, Seeding(draw_seed()), registry, reset=False)

        self._workers = self._envs.workers
        self._ownership = self._workers.ownership
        self._lock = self._ownership.lock
        # Otherwise the spaces, or the number of envs, would be unknown.
        if self._workers.cached_specs.known is None or self._workers.all_envs.size_is_default:
            self._workers.ensure_ready()

    # Gymnasium declares the following as plain attributes. Here they wait for the envs only when they are read.

    @property
    def num_envs(self) -> int:  # type: ignore[override]
        return len(self._workers.all_envs)

    @property
    def specs(self) -> EnvSpecs:
        """The specs of one env. If they are not cached and no reset has shown them, this resets the envs."""
        with self._lock:
            return self._workers.specs

    @property
    def envs(self) -> list[Any]:
        """The envs themselves, if they are in this process."""
        if self._workers.options.num_workers:
            raise NotSupportedError("the envs are in workers. Use call, get_attr and set_attr, or give num_workers=0.")
        with self._lock:
            self._wait_until_idle()
            (envs,) = self._workers.ask(lambda _: request(StepHost.live_envs)).values()
            return envs

    @property
    def env_fns(self) -> list[Callable[[], Any]]:
        sources = self._workers.all_envs.sources
        return [source.build if source.factory is None else source.factory for source in sources]

    @cached_property
    def _spaces(self) -> _Spaces:
        """All are made at once, since a batched space begins with a copy of the single one's generator."""
        generators: SpaceGenerators = {}
        if not self._workers.closed:
            generators = self._first_metadata().space_generators
        specs = self._specs_for_spaces()
        observation = with_generators(observation_space_of(specs), "observation_space", generators)
        action = with_generators(action_space_of(specs), "action_space", generators)
        return _Spaces(observation, action, batch_space(observation, self.num_envs), batch_space(action, self.num_envs))

    def _specs_for_spaces(self) -> EnvSpecs:
        """The spaces are known without a reset, except that only a reset shows several agents' masks and state."""
        workers = self._workers
        if workers.cached_specs.known is None and not workers.metadata[0].specs.groups:
            return workers.metadata[0].specs
        return self.specs

    @cached_property
    def single_observation_space(self) -> gym.Space[Any]:  # type: ignore[override]
        return self._spaces.single_observation

    @cached_property
    def single_action_space(self) -> gym.Space[Any]:  # type: ignore[override]
        return self._spaces.single_action

    @cached_property
    def observation_space(self) -> gym.Space[Any]:  # type: ignore[override]
        return self._spaces.observation

    @cached_property
    def action_space(self) -> gym.Space[Any]:  # type: ignore[override]
        return self._spaces.action

    @cached_property
    def autoreset_mode(self) -> AutoresetMode:
        possible = self._first_metadata().autoreset_modes
        if self._asked_mode is None:
            return NEXT_STEP if NEXT_STEP in possible else possible[0]
        if self._asked_mode not in possible:
            names = " or ".join(repr(mode.value) for mode in possible)
            raise ValueError(f"this batched env can step only with autoreset_mode={names}. Build it in another mode.")
        return self._asked_mode

    @cached_property
    def metadata(self) -> dict[str, Any]:  # type: ignore[override]
        return {**self._first_metadata().gym_metadata, "autoreset_mode": self.autoreset_mode}

    @cached_property
    def render_mode(self) -> Any:  # type: ignore[override]
        return self._first_metadata().render_mode

    def _first_metadata(self) -> EnvMetadata:
        with self._lock:
            self._workers.ensure_ready()
            return self._workers.metadata[0]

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
        with self._lock:
            self._wait_until_idle()
            seeds = dict(enumerate(self._seed_for_each_env(seed)))
            if options is not None and "reset_mask" in options:
                # The caller's dict keeps the mask, since `RecordEpisodeStatistics` looks for it after this call.
                options = dict(options)
                rows = self._rows_in_mask(options.pop("reset_mask"))
                seeds = {row: seeds[row] for row in rows}
            is_partial = len(seeds) < self.num_envs
            if is_partial:
                self._check_ownership()
            mode = self.autoreset_mode

            workers = self._workers
            first_seed = None if is_partial else seeds[0]
            if first_seed is not None:
                workers.remember_seed(first_seed)
            with workers.interruptible():
                workers.use_callers_rngs()
                self._envs.transforms.send_tensor_changes()
                infos = self._envs.reset(seeds, options, seed_global_rngs=first_seed is not None)
                self._envs.set_mode(mode, with_infos=True)
                self._ownership.claim(self._token)
                return self._observations(), batch_infos(infos, self.num_envs)

    def _seed_for_each_env(self, seed: Any) -> list[int | None]:
        if seed is None:
            return [None] * self.num_envs
        if np.ndim(seed) == 0:
            seed = range(seed, seed + self.num_envs)
        seeds = [None if value is None else whole_number("a seed", value, 0) for value in seed]
        if len(seeds) != self.num_envs:
            raise ValueError(f"there are {len(seeds)} seeds for num_envs={self.num_envs}")
        return seeds

    def _rows_in_mask(self, reset_mask: Any) -> list[int]:
        mask = np.asarray(reset_mask)
        if mask.shape != (self.num_envs,) or mask.dtype != bool or not mask.any():
            raise ValueError(f"reset_mask must be {self.num_envs} booleans, at least one of them True, not {mask!r}")
        return list(np.flatnonzero(mask).tolist())

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        """Actions reach the envs as they are. One of the wrong shape, out of range or not finite is a `ValueError`."""
        with self._lock:
            unshared_actions = self._prepare_step(actions)
            try:
                self._envs.submit(self._workers.indices, unshared_actions)
                return self._finish_step()
            except BaseException:
                self._workers.interrupt()
                raise

    def step_async(self, actions: Any) -> None:
        """Start a step, and return while the workers take it."""
        with self._lock:
            unshared_actions = self._prepare_step(actions)
            try:
                # Nobody knows the envs' episodes until `step_wait` has seen this step.
                self._ownership.revoke()
                self._envs.submit(self._workers.indices, unshared_actions)
                self._step_is_running = True
            except BaseException:
                self._workers.interrupt()
                raise

    def step_wait(self, timeout: float | None = None) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        """Return the observations, rewards, terminations, truncations and infos of the step that was started."""
        if timeout is not None:
            raise NotImplementedError("step_wait does not support a timeout. Give the VectorEnv a step_timeout.")
        with self._lock:
            if not self._step_is_running:
                raise RuntimeError("step_wait needs a step_async before it")
            try:
                self._step_is_running = False
                result = self._finish_step()
                self._ownership.claim(self._token)
                return result
            except BaseException:
                self._workers.interrupt()
                raise

    def _prepare_step(self, actions: Any) -> Arrays:
        """Check that the envs can step, and write the actions. Return those that the arrays cannot hold."""
        envs = self._envs
        self._wait_until_idle()
        self._check_ownership()
        if self.autoreset_mode is DISABLED and envs.arrays[NEEDS_RESET].any():
            raise RuntimeError(
                f"the episodes of envs {np.flatnonzero(envs.arrays[NEEDS_RESET]).tolist()} have ended, and "
                'autoreset is disabled. Call reset(options={"reset_mask": ...}) first.'
            )
        envs.transforms.send_tensor_changes()
        if self._steps_taken > 0 and self._steps_taken % _STEPS_BETWEEN_POOLINGS == 0:
            envs.transforms.pool_statistics()
        self._steps_taken += 1
        return self._action_writer.write(actions)

    @cached_property
    def _action_writer(self) -> VectorActionWriter:
        return VectorActionWriter(self._workers.layout, self._envs.arrays)

    def _finish_step(self) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        arrays = self._envs.arrays
        result = self._envs.finish(self._workers.indices)
        rewards = arrays[REWARDS].copy()
        terminated = arrays[TERMINATED][:, 0].copy()
        truncated = arrays[TRUNCATED][:, 0].copy()
        infos = result.infos()
        if result.lost_envs:
            rows = self._rows_of_workers_with(result.lost_envs)
            rewards[rows] = 0
            terminated[rows] = False
            # An env that had just ended its episode has none to cut off, and takes the reset that was due.
            was_due_reset = self._envs.arrays_before_step[NEEDS_RESET]
            truncated[rows] = ~was_due_reset[rows]
            infos += self._cut_episodes_off([row for row in rows if not was_due_reset[row]])
            infos += self._envs.reset({row: None for row in rows if was_due_reset[row]})

        if rewards.shape[1] == 1:
            rewards = rewards[:, 0]
        return self._observations(), rewards, terminated, truncated, batch_infos(infos, self.num_envs)

    def _rows_of_workers_with(self, env_indices: list[int]) -> list[int]:
        workers = self._workers
        return [row for index in workers.workers_of(env_indices) for row in workers.shards[index].indices]

    def _cut_episodes_off(self, rows: list[int]) -> list[InfoColumns]:
        """These envs' worker was replaced before they stepped, so each episode ends where it was. Return the infos."""
        envs = self._envs
        infos: InfoColumns = {}
        if self.autoreset_mode is not SAME_STEP:
            for row in rows:
                add_info(infos, row, {"interrupted": True})
            envs.end_where_they_were(rows)
            return [infos]
        for row in rows:
            final_observation = vector_observations(self._workers.layout, envs.arrays_before_step, row)
            add_info(infos, row, {"final_obs": final_observation, "final_info": {"interrupted": True}})
        return [infos, *envs.reset(dict.fromkeys(rows))]

    def _observations(self) -> Any:
        return vector_observations(self._workers.layout, self._envs.arrays)

    def _wait_until_idle(self) -> None:
        if self._step_is_running:
            raise RuntimeError("a step is under way. Call step_wait first.")
        self._workers.ensure_ready()

    def _check_ownership(self) -> None:
        if not self._ownership.is_held_by(self._token):
            raise RuntimeError("call reset() first: these envs are new, were interrupted, or were stepped by a Rollout")

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method on every env, and return copies of the results. An attribute's name gives its value."""
        with self._lock:
            self._wait_until_idle()
            commands = dict.fromkeys(self._workers.all_envs.indices, call_command(name, args, kwargs))
            return tuple(run_commands(self._workers, commands))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """As `call`, which is what gymnasium's does."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or tuple has a value for each env. A name that the envs lack is added, with a warning."""
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(f"there are {len(values)} values for num_envs={self.num_envs}")
        workers = self._workers
        commands = {
            index: set_command(name, value) for index, value in zip(workers.all_envs.indices, values, strict=True)
        }
        with self._lock:
            self._wait_until_idle()
            try:
                run_commands(workers, commands)
            except AttributeError as error:
                warnings.warn(f"{error} It has been added.", stacklevel=2)
                run_commands(workers, commands, check=False)
                # A new env would be expected to have it already.
                workers.forget_attr(name)

    def render(self) -> tuple[Any, ...]:
        """Return what each env's `render` gives."""
        return self.call("render")

    def state_dict(self) -> dict[str, Any]:
        """Return all that is needed to go on in mid-episode, as data that loads with `weights_only=True`."""
        with self._lock:
            self._wait_until_idle()
            self._envs.transforms.pool_statistics()
            return {"format": STATE_FORMAT, "version": STATE_VERSION, **save_envs(self._envs)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Go on from `state_dict()`, by replaying each env's episode. Return the observations, as `reset` does.

        An env that does not arrive where it was begins a new episode, with a warning. `infos["restored"]` says which.
        """
        stored = check_format(dict(state_dict), "this state", STATE_FORMAT, STATE_VERSION)
        state = reveal(stored, given=self._workers.attrs)
        with self._lock:
            self._wait_until_idle()
            mode = self.autoreset_mode
            if mode is SAME_STEP and any(env.get("over") for env in state["envs"]):
                raise ValueError("the state has envs that await a reset, so it is of another autoreset_mode")
            check_state_fits(self._envs, state)
            loaded = load_envs(self._envs, state)
            self._workers.use_callers_rngs()
            self._envs.set_mode(mode, with_infos=True)
            self._ownership.claim(self._token)
            restored = ~np.isin(np.arange(self.num_envs), loaded.lost_envs)
            return self._observations(), {"restored": restored}

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """`timeout` is gymnasium's limit on the wait for a step that is under way, and none is waited for here."""
        with self._lock:
            self._workers.close(abort=terminate)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None:
            self._workers.close(abort=True)
        self.close()

    def __repr__(self) -> str:
        return f"VectorEnv({self._workers.all_envs.sources[0].label!r}, num_envs={self.num_envs})"


def _check_gymnasium_keywords(keywords: Mapping[str, Any]) -> None:
    for name, value in keywords.items():
        if name in _WITHOUT_EFFECT:
            continue
        if name not in _ONLY_AT_DEFAULT:
            raise TypeError(f"VectorEnv got an unexpected keyword argument {name!r}")
        default = _ONLY_AT_DEFAULT[name]
        if value != default:
            raise NotImplementedError(f"VectorEnv does not support {name}={value!r}. Leave it at {default!r}.")


def _checked_autoreset_mode(mode: AutoresetMode | str | None) -> AutoresetMode | None:
    if mode is None:
        return None
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise ValueError(f"autoreset_mode must be 'NextStep', 'SameStep' or 'Disabled', not {mode!r}") from None


def shared_envs_of(envs: VectorEnv) -> SharedEnvs:
    """The inside of a vector env, so that a `Rollout` can use its flat arrays. A member would be promised to users."""
    return envs._envs  # noqa: SLF001
