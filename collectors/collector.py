"""`MultiSyncCollector`: envs, a policy that may come later, and a `Rollout`, behind TorchRL's interface."""

from __future__ import annotations

import functools
import logging
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self, cast

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.collectors import BaseCollector
from torchrl.envs import ExplorationType

from ..common.arguments import whole_number
from ..common.global_rng import RngScope
from ..common.machine import cores_per_rank
from ..common.migrations.collector_state import may_read_counters
from ..common.seeds import SeedPurpose, derive_seed, draw_seed
from ..common.weights import load_weights, weights_of
from ..specs import EnvSource, EnvSpecs, SpecRegistry
from ..specs.env_specs import leaves_of
from ..specs.registry import EnvLike
from .batches.layout import Layout
from .batches.segment import Episode
from .batches.sizes import check_batches_fit_in_memory, steps_per_batch
from .env_groups.attributes import EnvCommand, call_command, read_command, set_command
from .env_groups.shard import EnvShard, Seeding
from .inference.devices import move_policy, resolve_device
from .inference.forward import acting_network_of
from .inference.preparing import check_policy, exploration_name, initialize_lazy_layers
from .parallel.env_arguments import resolve_envs
from .parallel.env_commands import run_commands
from .parallel.env_workers import EnvWorkers
from .parallel.ownership import Ownership
from .parallel.rank_shares import envs_of_rank, state_with_new_episodes
from .parallel.saving import check_state_fits
from .parallel.worker_options import checked_options, with_local_worker
from .placement import Cluster, Placement, Wishes, choose_placement, class_of, open_envs, open_rollout
from .rollout import Rollout, producer_of
from .rollouts.producer import read_state
from .rollouts.state import ActingOptions

Policy = Callable[[TensorDictBase], Any]

_logger = logging.getLogger("rollspec")


class MultiSyncCollector(BaseCollector):
    """Steps envs in worker processes and yields `[num_envs, steps]` batches in TorchRL's layout.

    It can be built before its policy. If the registry has the env's specs the constructor returns at
    once, while the envs start. Each batch uses the policy as it is when the batch is asked for.

    Args:
        env: A gymnasium id, a registered name, an `EnvRecipe` or a function that builds an env; or a
            list of these, one for each env.
        policy: A TensorDict module. With neither it nor a factory, actions are seeded random samples.
        frames_per_batch: A multiple of `num_envs`.
        total_frames: Rounded up to whole batches; -1 is endless.
        policy_factory: Called once with the specs, in this process, when the policy is first needed.
        num_envs: The total. By default a list's length, or else one for each worker.
        num_workers: By default the usable cores, and at most `num_envs`. With 0, envs run in this process.
        local_worker: This process is one of the `num_workers`, and steps its share of the envs instead of waiting. The
            policy runs here then. Short batches are quicker, but those envs have no timeouts, and a crash in one ends
            this process.
        seed: Fixes the envs, the sampled actions and the factory's weights. None draws one.
        device: Where the policy runs and the batch is built. None is wherever the given policy is.
        inference: Where the policy runs: in the `"workers"`, or here (`"central"`). `"auto"` means the
            workers, unless the device is not the CPU, the recipe is isolated, or a batch has one step. `"halves"` is
            central, and acts for half of the workers' envs while the other half steps.
        cudagraph_policy: Replay the policy's step as a CUDA graph. One that cannot be captured runs plainly.
        rollout: A subclass of `Rollout`, or a partial of one. It is built wherever the policy runs.
        overlap: Collect the next batch while the caller learns, with the weights as they are when this one is handed
            over. What `set_env_attr` and `call_env` do then comes after that batch.
        reset_options: Given to every reset.
        registry: Where specs are cached.
        info_keys: Numeric entries of info to record under `("next", "info")`. A tuple or dots name a nested one.
        init_random_frames: Until this many frames, rounded up to whole batches, actions are random.
        exploration_type: How the policy picks its actions.
        step_timeout: Seconds that one step or reset in a worker may take.
        startup_timeout: Seconds that a worker's start, or one env's construction, may take.
        max_restarts: How many failed workers to replace before raising.
        rank, world_size: Make this one of several collectors, each of which holds an equal share of the envs. Its
            batches have only those envs' rows. Env indices, `num_envs` and all counts of frames are of the whole.

    Attributes:
        seed: The seed that was given, or else the one that was drawn.
        num_envs: The total, and so the first dimension of a batch.

    Raises:
        EnvError: An env raised, died, hung or returned bad data. The collector is closed then.
        SpecMismatchError: The envs disagree with each other, or with cached specs that were already used.
    """

    def __init__(
        self,
        env: EnvLike | Sequence[EnvLike],
        policy: Policy | None = None,
        *,
        frames_per_batch: int,
        total_frames: int = -1,
        policy_factory: Callable[[EnvSpecs], Policy] | None = None,
        num_envs: int | None = None,
        num_workers: int | None = None,
        local_worker: bool = False,
        seed: int | None = None,
        device: str | torch.device | None = "cpu",
        inference: Literal["auto", "workers", "central", "halves"] = "auto",
        cudagraph_policy: bool = False,
        rollout: Callable[..., Rollout] | None = None,
        overlap: bool = False,
        reset_options: Mapping[str, Any] | None = None,
        registry: SpecRegistry | None = None,
        info_keys: Iterable[str | Sequence[str]] = (),
        init_random_frames: int = 0,
        exploration_type: ExplorationType = ExplorationType.RANDOM,
        step_timeout: float = 300.0,
        startup_timeout: float = 600.0,
        max_restarts: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        # BaseCollector's own constructor only makes shared counters, which would leave a process behind.
        if rollout is None:
            rollout = Rollout
        _check_arguments(policy, policy_factory, rollout, overlap)
        self._registry = SpecRegistry() if registry is None else registry
        self.rank = whole_number("rank", rank, 0)
        self.world_size = whole_number("world_size", world_size, 1)
        if num_workers is None and self.world_size > 1:
            num_workers = cores_per_rank()
        whole, num_workers = resolve_envs(env, self._registry, num_envs, num_workers, info_keys, reset_options)
        self._sources_of_all_ranks = whole.sources
        all_envs = envs_of_rank(whole, self.rank, self.world_size)
        self.num_workers = min(num_workers, len(all_envs))

        self.frames_per_batch = whole_number("frames_per_batch", frames_per_batch, 1)
        self.requested_frames_per_batch = self.frames_per_batch
        self.total_frames = whole_number("total_frames", total_frames, -1)
        if self.total_frames > 0:
            self.total_frames = math.ceil(self.total_frames / self.frames_per_batch) * self.frames_per_batch
        self.init_random_frames = whole_number("init_random_frames", init_random_frames, 0)
        exploration = exploration_name(exploration_type)
        self.exploration_type = None if exploration is None else ExplorationType[exploration]
        self.seed = draw_seed() if seed is None else whole_number("seed", seed, 0)
        self.device = resolve_device(device, policy)

        self.policy_factory = policy_factory
        self._policy: Any = None
        if policy is not None:
            self.set_policy(policy)

        workers = checked_options(self.num_workers, step_timeout, startup_timeout, max_restarts)
        workers = with_local_worker(workers, local_worker, all_envs)
        self._wishes = Wishes(inference, workers, str(self.device), rollout, overlap, cudagraph_policy, self._cluster())
        self._ownership = Ownership()
        self._lock = self._ownership.lock
        self._rollout: Rollout | None = None  # It needs the policy, and so is made when it is first needed.
        self._placement = self._choose_placement(all_envs, steps_per_batch(self.frames_per_batch, len(whole)) == 1)
        self._envs = open_envs(self._placement, all_envs, Seeding(self.seed), self._registry, self._ownership)
        if self._workers.cached_specs.known is None:
            self._workers.ensure_ready()
        self._check_batch_size()

    def _cluster(self) -> Cluster | None:
        """`RayCollector` overrides this."""
        return None

    def _choose_placement(self, all_envs: EnvShard, one_step_batches: bool) -> Placement:
        needs_torchrl = self._wishes.rollout is not Rollout or not self._policy_is_built_in()
        placement = choose_placement(self._wishes, all_envs, one_step_batches, needs_torchrl)
        _logger.debug("inference=%r, since %s.", placement.inference, placement.reason)
        return placement

    def _policy_is_built_in(self) -> bool:
        """For a factory that has yet to run, this is a guess. A wrong one only costs the workers time to import."""
        if self._policy is not None:
            return acting_network_of(self._policy) is not None
        factory = self.policy_factory
        while isinstance(factory, functools.partial):
            factory = factory.func
        return str(getattr(factory, "__module__", "")).startswith("rollspec.policies.")

    def _check_batch_size(self) -> None:
        """The number of envs and their specs may have changed once the envs were built."""
        specs = self._workers.cached_specs.known
        assert specs is not None
        try:
            steps_per_batch(self.frames_per_batch, self.num_envs)
            check_batches_fit_in_memory(self.frames_per_batch // self.world_size, Layout(specs))
        except Exception:
            self._workers.close(abort=True)
            raise

    @property
    def _workers(self) -> EnvWorkers:
        return self._envs.workers

    # What the collector has

    @property
    def num_envs(self) -> int:
        return self._workers.all_envs.total_envs

    @property
    def env_indices(self) -> range:
        """The env of each row of a batch. These are all the envs, unless there are several ranks."""
        return self._workers.all_envs.indices

    @property
    def inference(self) -> str:
        """Where the policy runs: `"workers"`, `"central"` or `"halves"`."""
        return self._placement.inference

    @property
    def overlap(self) -> bool:
        """Whether the next batch is collected while the caller learns."""
        return self._wishes.overlap

    @property
    def rollout_factory(self) -> Callable[..., Rollout]:
        """What was given as `rollout`, or else `Rollout`."""
        return self._wishes.rollout

    @property
    def specs(self) -> EnvSpecs:
        """The specs of one env, from the registry or from a live worker."""
        return self._workers.specs

    @property
    def sources(self) -> tuple[EnvSource, ...]:
        """What builds each env."""
        return self._sources_of_all_ranks if self.world_size > 1 else self._workers.all_envs.sources

    @property
    def reset_options(self) -> Mapping[str, Any] | None:
        """What every reset is given."""
        return self._workers.all_envs.reset_options

    @property
    def episodes(self) -> list[Episode]:
        """Those that finished in the last batch."""
        return [] if self._rollout is None else self._rollout.episodes

    @property
    def policy(self) -> Any:
        """The policy, built now if a factory has yet to run; None if there is neither."""
        if self._policy is None and self.policy_factory is not None:
            with self._lock, RngScope(derive_seed(self.seed, SeedPurpose.FACTORY)):
                if self._policy is None:  # Another thread may have built it meanwhile.
                    self.set_policy(self.policy_factory(self.specs))
                    initialize_lazy_layers(self._policy, Layout(self.specs), self.device)
        return self._policy

    def set_policy(self, policy: Policy) -> None:
        """Attach or replace the policy. A different policy's recurrent state starts at zero.

        Episodes go on, unless `overlap=True` has collected a batch ahead. That is dropped, and new episodes begin.
        """
        check_policy(policy)
        move_policy(policy, self.device)
        self._policy = policy

    def wait_for_envs(self) -> None:
        """Return once the envs have started, and their specs have been compared with the registry's."""
        with self._lock:
            self._workers.ensure_ready()

    # Batches

    def _current_rollout(self) -> Rollout:
        """The rollout, with the policy and the options that the collector has now."""
        with self._lock:
            if self._rollout is None:
                self._workers.ensure_ready()
                self._check_batch_size()
                options = {"seed": self.seed, "device": self.device, "exploration_type": self.exploration_type}
                self._rollout = open_rollout(self._placement, self._envs, self.policy, **options)
            self._rollout.policy = self._policy
            acting = ActingOptions(
                exploration_name(self.exploration_type),
                self.init_random_frames,
                in_halves=self.inference == "halves",
                cuda_graph=self._wishes.cuda_graph,
            )
            producer_of(self._rollout).set_options(acting)
            return self._rollout

    @property
    def _frames(self) -> int:
        """TorchRL reads the count under this name."""
        return 0 if self._rollout is None else producer_of(self._rollout).state.frames

    def _is_exhausted(self) -> bool:
        return 0 <= self.total_frames <= self._frames

    def iterator(self) -> Iterator[TensorDict]:
        return _BatchIterator(self._next_batch)

    def __iter__(self) -> Iterator[TensorDict]:
        """Iterating again continues."""
        return self.iterator()

    def __bool__(self) -> bool:
        return True  # Otherwise Python would ask for BaseCollector's length, which raises if there is no end.

    def _next_batch(self) -> TensorDict:
        if self._is_exhausted():
            raise StopIteration
        if self.pre_collect_hook is not None:
            self.pre_collect_hook()
        rollout = self._current_rollout()
        return producer_of(rollout).hand_over(functools.partial(self._collect, rollout))

    def _collect(self, rollout: Rollout) -> TensorDict:
        # Another thread may have taken the last batch while this one waited for the lock.
        if self._is_exhausted():
            raise StopIteration
        num_steps = self.frames_per_batch // self.num_envs
        try:
            batch = rollout.collect(num_steps)
            if self._placement.overlap and not self._is_exhausted():
                producer_of(rollout).start_job(num_steps)
        except Exception:
            self._workers.close(abort=True)
            raise
        if self.post_collect_hook is not None:
            self.post_collect_hook(batch)
        return batch

    # The envs' attributes and methods

    def set_env_attr(self, name: str, value: Any, *, indices: Iterable[int] | None = None) -> None:
        """Set an attribute on all envs or some, on whichever wrapper has it. It survives restarts and resumes.

        Raises:
            AttributeError: An env lacks the name. No env is changed then.
        """
        self._run_command(set_command(name, value), indices)

    def get_env_attr(self, name: str, *, indices: Iterable[int] | None = None) -> list[Any]:
        """Return a copy of an attribute of all envs or some. Unlike `call_env`, it never calls."""
        return self._run_command(read_command(name), indices)

    @property
    def env_attrs(self) -> list[dict[str, Any]]:
        """What `set_env_attr` has set on each env of `env_indices`."""
        return [dict(attrs) for attrs in self._workers.attrs]

    def call_env(self, name: str, /, *args: Any, indices: Iterable[int] | None = None, **kwargs: Any) -> list[Any]:
        """Call a method on all envs or some, and return the results. An attribute's name gives its value.

        Raises:
            AttributeError: An env lacks the name. None is called then.
            EnvError: The method raised. The collector stays open.
        """
        return self._run_command(call_command(name, args, kwargs), indices)

    def _run_command(self, command: EnvCommand, indices: Iterable[int] | None) -> list[Any]:
        """The envs of other ranks are left to those."""
        own_indices = self.env_indices
        commands = {index: command for index in _checked_indices(indices, self.num_envs) if index in own_indices}
        with self._lock:
            if self._rollout is not None and not self.closed:
                producer_of(self._rollout).wait_for_job()
            return run_commands(self._workers, commands)

    def getattr_env(self, name: str) -> Any:
        """The first env's attribute. TorchRL's trainers ask for the action spec."""
        if name in ("full_action_spec", "full_action_spec_unbatched"):
            return self.specs.full_action_spec
        return self.get_env_attr(name, indices=self.env_indices[:1])[0]

    # Seeds, saved state and weights

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Begin new episodes, on the env seeds that this seed gives. Return a seed for the next user."""
        if static_seed:
            raise ValueError("static_seed=True would make every env play the same episodes")
        with self._lock:
            self.seed = whole_number("seed", seed, 0)
            if self._rollout is None:
                self._workers.reseed(Seeding(self.seed))
            else:
                producer_of(self._rollout).set_seed(self.seed)
            return derive_seed(self.seed, SeedPurpose.ENV, self.num_envs)

    def state_dict(self) -> dict[str, Any]:
        """Return all that is needed to go on in mid-episode, as data that loads with `weights_only=True`."""
        rollout_class = class_of(self._placement.rollout)
        if self.inference == "workers" and rollout_class.state_dict is not Rollout.state_dict:
            message = f"workers never call {rollout_class.__name__}.state_dict. Override get_extra_state."
            warnings.warn(message, stacklevel=2)
        return self._current_rollout().state_dict() | {"inference": self.inference}

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Go on from `state_dict()`, the policy's weights included, by replaying each env's episode.

        An env that does not arrive where it was begins a new episode, with a warning. All do if this is given a
        list, which has the state of each rank of another `world_size`.
        """
        if isinstance(state_dict, list | tuple):
            states = [read_state(each, self._envs) for each in state_dict]
            state = state_with_new_episodes(states, self._workers.all_envs)
        else:
            state = read_state(cast(Mapping[str, Any], state_dict), self._envs)
        with self._lock:
            check_state_fits(self._envs, state)  # What follows may replace the workers or the policy.
            if state.get("inference") == "workers" and self.inference != "workers":
                self._place_as_for_long_batches()
            if leaves_of(self.specs).counters and may_read_counters(state):
                self._rebuild_policy_if_it_differs(state)
            rollout = self._current_rollout()
            rollout.load_state_dict(state)
            self.seed = rollout.seed

    def _place_as_for_long_batches(self) -> None:
        """The policy draws other numbers in workers. A run that began there stays there, even at one step a batch."""
        all_envs = self._workers.all_envs
        placement = self._choose_placement(all_envs, one_step_batches=False)
        if placement.inference == self.inference:
            return
        self._workers.close()
        self._placement = placement
        self._envs = open_envs(placement, all_envs, Seeding(self.seed), self._registry, self._ownership)
        self._rollout = None

    def _rebuild_policy_if_it_differs(self, state: Mapping[str, Any]) -> None:
        """If the saved weights do not fit the factory's policy, build it for the specs that were saved with them."""
        if self.policy_factory is None or not state["policy"]:
            return
        try:
            load_weights(self.policy, state["policy"])
        except ValueError:
            with RngScope(derive_seed(self.seed, SeedPurpose.FACTORY)):
                self.set_policy(self.policy_factory(EnvSpecs.from_dict(state["specs"])))

    def update_policy_weights_(self, policy_or_weights: Any = None, *, weights: Any = None, policy: Any = None) -> None:
        """Never needed for the collector's own policy. Weights from elsewhere are copied into it."""
        given = next((item for item in (policy_or_weights, weights, policy) if item is not None), None)
        if given is None or given is self.policy:
            return
        if not isinstance(self.policy, torch.nn.Module):
            raise ValueError("there is no policy with weights to update")
        if isinstance(given, TensorDictBase):
            given = given.flatten_keys(".").to_dict()
        elif isinstance(given, torch.nn.Module):
            given = weights_of(given)
        # TorchRL's trainers pass the loss's actor, which may be only a part of the policy.
        own_addresses = {tensor.data_ptr() for tensor in weights_of(self.policy).values()}
        if not all(tensor.data_ptr() in own_addresses for tensor in given.values()):
            load_weights(self.policy, given)

    # The rest of TorchRL's interface

    def enable_profile(self, **_: Any) -> None:
        raise NotImplementedError("rollspec's collector has no profiler. Use torch.profiler, with num_workers=0.")

    def stats(self, workers: str = "aggregate") -> dict[str, int | float | bool]:
        """Counters of what has been collected, and of restarts."""
        stats: dict[str, int | float | bool] = {
            "frames": self._frames,
            "batches": self._frames // self.frames_per_batch,
            "workers": self.num_workers,
            "restarts": self._workers.restarts,
        }
        if self.total_frames >= 0:
            stats["total_frames"] = self.total_frames
            stats["completed"] = self._is_exhausted()
        return stats

    @property
    def closed(self) -> bool:
        """Whether `close`, or an env's fault, has closed the collector."""
        return self._workers.closed

    def close(self) -> None:
        """Close the envs and end every process. Closing again does nothing."""
        with self._lock:
            try:
                if self._rollout is not None:
                    producer_of(self._rollout).close()
            finally:
                self._workers.close()

    def shutdown(self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True) -> None:
        """TorchRL's name for `close`."""
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None:
            self._workers.close(abort=True)
        self.close()

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.sources[0].label!r}, num_envs={self.num_envs}, "
            f"num_workers={self.num_workers}, frames_per_batch={self.frames_per_batch}, inference={self.inference!r})"
        )


class _BatchIterator(Iterator[TensorDict]):
    """A generator would not do, since Ctrl-C would end it for good."""

    def __init__(self, next_batch: Callable[[], TensorDict]) -> None:
        self._next_batch = next_batch

    def __next__(self) -> TensorDict:
        return self._next_batch()


def _check_arguments(policy: Any, factory: Any, rollout: Any, overlap: Any) -> None:
    if policy is not None and factory is not None:
        raise ValueError("give a policy or a policy_factory, not both: the factory is for building the policy")
    if factory is not None and (isinstance(factory, torch.nn.Module) or not callable(factory)):
        raise TypeError("policy_factory is a function from specs to a policy. Pass a built policy as policy=.")
    if not isinstance(class_of(rollout), type) or not issubclass(class_of(rollout), Rollout):
        raise TypeError(f"rollout is a subclass of Rollout, or a partial of one, not {rollout!r}")
    if not isinstance(overlap, bool):
        raise TypeError(f"overlap must be true or false, not {overlap!r}")


def _checked_indices(indices: Iterable[int] | None, num_envs: int) -> list[int]:
    if indices is None:
        return list(range(num_envs))
    if not isinstance(indices, Iterable):
        raise TypeError(f"indices is a list such as [{indices!r}], not {indices!r}")
    chosen = [whole_number("an index", index, 0) for index in indices]
    if max(chosen, default=0) >= num_envs or len(set(chosen)) != len(chosen):
        raise ValueError(f"indices must be distinct and below num_envs={num_envs}, not {chosen}")
    return chosen
