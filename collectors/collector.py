"""The collector: envs, a policy and a rollout put together, behind TorchRL's interface."""

from __future__ import annotations

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.collectors import BaseCollector
from torchrl.envs import ExplorationType

from ..common.arguments import whole_number
from ..common.global_rng import RngScope
from ..common.machine import usable_memory
from ..common.migrations.collector_state import may_read_counters, upgrade_collector_state
from ..common.seeds import SeedPurpose, derive_seed, draw_seed
from ..common.weights import load_weights, weights_of
from ..specs import EnvSource, EnvSpecs, SpecRegistry
from ..specs.env_specs import leaves_of
from ..specs.registry import EnvLike
from .batches.layout import Layout
from .batches.segment import Episode
from .distributed import Plan, WorkerSampler
from .env_groups.attributes import EnvCommand, method_call
from .env_groups.shard import EnvShard, Seeding, arrange
from .inference.forward import check_policy, exploration_name
from .inference.recurrent_state import materialize
from .inference.staging import device_of, torch_device
from .parallel.env_workers import EnvWorkers
from .parallel.worker_options import TORCHRL, WorkerOptions
from .rollout import Rollout
from .sampler import Sampler

Policy = Callable[[TensorDictBase], Any]
# By whether the policy is built in. Those act with torch alone, which takes less than half as long to import.
PRELOADS = {True: TORCHRL[:1], False: TORCHRL}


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
    ) -> None:
        # BaseCollector's own constructor only makes shared counters, which would leave a process behind.
        _check_callables(policy, policy_factory, rollout := rollout or Rollout)
        if not isinstance(overlap, bool):
            raise TypeError(f"overlap must be true or false, not {overlap!r}")
        self._registry = registry or SpecRegistry()
        share, self.num_workers = arrange(env, self._registry, num_envs, num_workers, info_keys, reset_options)
        self.frames_per_batch = self.requested_frames_per_batch = whole_number("frames_per_batch", frames_per_batch, 1)
        total_frames = whole_number("total_frames", total_frames, -1)
        batches = -(-total_frames // self.frames_per_batch)
        self.total_frames = -1 if total_frames < 0 else batches * self.frames_per_batch
        self.init_random_frames = whole_number("init_random_frames", init_random_frames, 0)
        self.exploration_type = (name := exploration_name(exploration_type)) and ExplorationType[name]
        self.seed = draw_seed() if seed is None else whole_number("seed", seed, 0)
        self.device = torch_device(device_of(policy) or "cpu" if device is None else device)
        self.policy_factory, self._policy = policy_factory, None
        self._sampler: Sampler | None = None
        if policy is not None:
            self.set_policy(policy)
        workers = WorkerOptions.checked(self.num_workers, step_timeout, startup_timeout, max_restarts)
        self._plan = Plan(
            workers,
            device=self._policy_device(),
            rollout=rollout,
            overlap=overlap,
            halves=inference == "halves",
            graphs=cudagraph_policy,
        )
        self._auto = inference == "auto"
        self._start(share, self._plan.acts_in_workers(inference, share, self._steps(share)))

    def _policy_device(self) -> str:
        return str(self.device)

    def _open_envs(self, share: EnvShard) -> EnvWorkers:
        return self._plan.open_envs(share, Seeding(self.seed), self._registry)

    def _start(self, share: EnvShard, in_workers: bool) -> None:
        self.inference = "workers" if in_workers else "halves" if self._plan.halves else "central"
        built_in = self._plan.rollout is Rollout and _is_built_in(self._policy or self.policy_factory)
        workers = self._plan.workers._replace(preload=PRELOADS[built_in] if in_workers or self._plan.overlap else ())
        self._plan = self._plan._replace(workers=workers, in_workers=in_workers)
        self._envs, self._sampler = self._open_envs(share), None
        with self._closing_on_error():
            if self._envs.cached.specs is None:
                self._envs.wait()
            self._check_size()

    def _steps(self, share: EnvShard) -> int:
        frames, size = self.frames_per_batch, len(share)
        if frames % size:
            near = " or ".join(str(count * size) for count in (frames // size, frames // size + 1) if count)
            raise ValueError(f"frames_per_batch={frames} is not divisible by num_envs={size}. Use {near}.")
        return frames // size

    def _check_size(self) -> None:
        self.num_envs, self._batch_steps = len(self._envs.share), self._steps(self._envs.share)
        assert self._envs.cached.specs is not None
        # Two, since a loop holds one batch while it collects the next.
        needed = 2 * self.frames_per_batch * sum(f.nbytes for f in Layout(self._envs.cached.specs).row.values())
        if needed > (memory := usable_memory()):
            raise MemoryError(
                f"two batches of {self.frames_per_batch:,} frames take {needed / 1e9:,.1f} GB, but there are "
                f"{memory / 1e9:.1f} GB of memory. Lower frames_per_batch, or shrink the observations."
            )

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._envs.close(abort=True)
            raise

    def wait_for_envs(self) -> None:
        """Return once the envs have started, and their specs have been compared with the registry's."""
        self._envs.wait()

    @property
    def specs(self) -> EnvSpecs:
        """The specs of one env, from the registry or from a live worker."""
        return self._envs.specs

    @property
    def sources(self) -> tuple[EnvSource, ...]:
        """What builds each env."""
        return self._envs.share.sources

    @property
    def reset_options(self) -> Mapping[str, Any] | None:
        return self._envs.share.reset_options

    @property
    def episodes(self) -> list[Episode]:
        """Those that finished in the last batch."""
        return [] if self._sampler is None else self._sampler.episodes

    @property
    def policy(self) -> Any:
        """The policy, built now if a factory has yet to run; None if there is neither."""
        if self._policy is None and self.policy_factory is not None:
            with RngScope(derive_seed(self.seed, SeedPurpose.FACTORY)):
                self.set_policy(self.policy_factory(self.specs))
                materialize(self._policy, Layout(self.specs), self.device)
        return self._policy

    def set_policy(self, policy: Policy) -> None:
        """Attach or replace the policy. Episodes go on; a different policy's recurrent state starts at zero."""
        check_policy(policy)
        if self.device.type != "cpu" and isinstance(policy, torch.nn.Module):
            policy.to(self.device)
        self._policy = policy  # type: ignore[assignment]

    def _ready(self) -> Sampler:
        if self._sampler is None:
            self._envs.wait()
            with self._closing_on_error():
                self._check_size()
            options = {"seed": self.seed, "device": self.device, "exploration_type": self.exploration_type}
            self._sampler = self._plan.open_sampler(self._envs, self.policy, **options)
        sampler = self._sampler
        sampler.policy, sampler._random_frames = self._policy, self.init_random_frames
        sampler._runner._exploration = getattr(self.exploration_type, "name", None)
        return sampler

    @property
    def _frames(self) -> int:
        return 0 if self._sampler is None else self._sampler._frames

    def iterator(self) -> Iterator[TensorDict]:
        """No generator, since Ctrl-C would end that."""
        wanted = itertools.takewhile(lambda _: not 0 <= self.total_frames <= self._frames, itertools.count())
        return map(lambda _: self._collect(), wanted)  # noqa: C417

    def __iter__(self) -> Iterator[TensorDict]:
        """Iterating again continues."""
        return self.iterator()

    def __bool__(self) -> bool:
        return True  # BaseCollector's length raises if there is no end

    def _collect(self) -> TensorDict:
        if self.pre_collect_hook is not None:
            self.pre_collect_hook()
        sampler = self._ready()
        try:
            batch = sampler.collect(self._batch_steps)
            if self._plan.overlap and not 0 <= self.total_frames <= self._frames:
                assert isinstance(sampler, WorkerSampler)
                sampler.begin(self._batch_steps)
        except Exception:
            self._envs.close(abort=True)
            raise
        if self.post_collect_hook is not None:
            self.post_collect_hook(batch)
        return batch

    def set_env_attr(self, name: str, value: Any, *, indices: Iterable[int] | None = None) -> None:
        """Set an attribute on all envs or some, on whichever wrapper has it. It survives restarts and resumes.

        Raises:
            AttributeError: An env lacks the name. No env is changed then.
        """
        self._operate(indices, EnvCommand(name, (value,)))

    def get_env_attr(self, name: str, *, indices: Iterable[int] | None = None) -> list[Any]:
        """Return a copy of an attribute of all envs or some. Unlike `call_env`, it never calls."""
        return self._operate(indices, EnvCommand(name))

    @property
    def env_attrs(self) -> list[dict[str, Any]]:
        """What `set_env_attr` has set on each env."""
        return [dict(attrs) for attrs in self._envs.attrs]

    def call_env(self, name: str, /, *args: Any, indices: Iterable[int] | None = None, **kwargs: Any) -> list[Any]:
        """Call a method on all envs or some, and return the results. An attribute's name gives its value.

        Raises:
            AttributeError: An env lacks the name. None is called then.
            EnvError: The method raised. The collector stays open.
        """
        return self._operate(indices, method_call(name, args, kwargs))

    def _operate(self, indices: Iterable[int] | None, operation: EnvCommand) -> list[Any]:
        if not isinstance(indices, Iterable | None):
            raise TypeError(f"indices is a list such as [{indices!r}], not {indices!r}")
        chosen = list(range(self.num_envs)) if indices is None else [whole_number("an index", i, 0) for i in indices]
        if max(chosen, default=0) >= self.num_envs or len(set(chosen)) != len(chosen):
            raise ValueError(f"indices must be distinct and below num_envs={self.num_envs}, not {chosen}")
        return self._envs.operate(dict.fromkeys(chosen, operation))

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Begin new episodes, on the env seeds that this seed gives. Return a seed for the next user."""
        if static_seed:
            raise ValueError("static_seed=True would make every env play the same episodes")
        self.seed = whole_number("seed", seed, 0)
        if self._sampler is None:
            self._envs.reseed(Seeding(self.seed))
        else:
            self._sampler._reseed(self.seed)
        return derive_seed(self.seed, SeedPurpose.ENV, self.num_envs)

    def state_dict(self) -> dict[str, Any]:
        """Return all that is needed to go on in mid-episode, as data that loads with `weights_only=True`."""
        kind: Any = getattr(self._plan.rollout, "func", self._plan.rollout)
        if self._plan.in_workers and getattr(kind, "state_dict", Rollout.state_dict) is not Rollout.state_dict:
            warnings.warn(f"workers never call {kind.__name__}.state_dict. Override get_extra_state.", stacklevel=2)
        return self._ready().state_dict() | {"inference": self.inference}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from `state_dict()`, the policy's weights included, by replaying each env's episode.

        An env that does not arrive where it was begins a new episode, with a warning.
        """
        state_dict = upgrade_collector_state(state_dict)
        in_workers = state_dict.get("inference") == "workers"
        if in_workers and self._auto and not self._plan.in_workers and self._plan.workers.number:
            self._envs.close()  # even at one step a batch, a run goes on exactly as it began
            self._start(self._envs.share, self._plan.acts_in_workers("auto", self._envs.share, steps=2))
        if leaves_of(self.specs).counters and state_dict.get("format") and may_read_counters(state_dict):
            self._read_counters_if_saved_so(state_dict)
        (sampler := self._ready()).load_state_dict(state_dict)
        self.seed = sampler.seed

    def _read_counters_if_saved_so(self, state: Mapping[str, Any]) -> None:
        """The first release's built-in policies read a TorchRL env's counters, as the specs stored then still say."""
        if self.policy_factory is not None and state["policy"]:
            try:
                load_weights(self.policy, state["policy"])
            except ValueError:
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
        given = weights_of(given) if isinstance(given, torch.nn.Module) else given
        # TorchRL's trainers pass the loss's actor, which may be only a part of the policy.
        own = {tensor.data_ptr() for tensor in weights_of(self.policy).values()}
        if not all(tensor.data_ptr() in own for tensor in given.values()):
            load_weights(self.policy, given)

    def getattr_env(self, name: str) -> Any:
        """The first env's attribute. TorchRL's trainers ask for the action spec."""
        if name in ("full_action_spec", "full_action_spec_unbatched"):
            return self.specs.full_action_spec
        return self.get_env_attr(name, indices=[0])[0]

    def enable_profile(self, **_: Any) -> None:
        raise NotImplementedError("rollspec's collector has no profiler. Use torch.profiler, with num_workers=0.")

    def stats(self, workers: str = "aggregate") -> dict[str, int | float | bool]:
        """Counters of what has been collected, and of restarts."""
        stats = {"frames": self._frames, "batches": self._frames // self.frames_per_batch}
        stats |= {"workers": self.num_workers, "restarts": self._envs.pool.restarts}
        if self.total_frames >= 0:
            stats |= {"total_frames": self.total_frames, "completed": self._frames >= self.total_frames}
        return dict(stats)

    @property
    def closed(self) -> bool:
        return self._envs.pool.closed

    def close(self) -> None:
        """Close the envs and end every process. Closing again does nothing."""
        try:
            if self._frames and not self.closed and self._sampler is not None and self._sampler._unseen:
                self._sampler._warn_of_unseen()
        finally:
            self._envs.close()

    def shutdown(self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True) -> None:
        """TorchRL's name for `close`."""
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self._envs.close(abort=True)
        self.close()

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.sources[0].label!r}, num_envs={self.num_envs}, "
            f"num_workers={self.num_workers}, frames_per_batch={self.frames_per_batch})"
        )


def _check_callables(policy: Any, factory: Any, rollout: Any) -> None:
    if policy is not None and factory is not None:
        raise ValueError("give a policy or a policy_factory, not both: the factory is for building the policy")
    if factory is not None and (isinstance(factory, torch.nn.Module) or not callable(factory)):
        raise TypeError("policy_factory is a function from specs to a policy. Pass a built policy as policy=.")
    if not isinstance(kind := getattr(rollout, "func", rollout), type) or not issubclass(kind, Rollout):
        raise TypeError(f"rollout is a subclass of Rollout, or a partial of one, not {rollout!r}")


def _is_built_in(policy_or_factory: Any) -> bool:
    while isinstance(policy_or_factory, functools.partial):
        policy_or_factory = policy_or_factory.func
    return str(getattr(policy_or_factory, "__module__", "")).startswith("rollspec.policies.")
