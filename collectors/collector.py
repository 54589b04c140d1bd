"""The collector: the public face of an engine, with the policy, the registry and the counters."""

from __future__ import annotations

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.collectors import BaseCollector
from torchrl.envs import ExplorationType

from ..specs import EnvSpecs, SpecMismatchError, SpecRegistry
from ..specs.files import check_format
from ..specs.registry import EnvLike
from . import arguments
from .acting import Values, as_actor, check_fit, initial_state, materialize
from .batch import Episode, assemble
from .engine import Engine
from .groups.group import Operation, copied
from .layout import Layout, as_key, size_in_bytes
from .plain import from_plain, plain_env, to_plain
from .rollout import Request
from .seeds import Streams, Use, derive, draw_seed, sequence
from .settings import Settings, arrange, whole_number
from .weights import load_weights, weights_of
from .workers.pool import check_agreement
from .workers.system import usable_memory

Policy = Callable[[TensorDictBase], Any]
STATE_VERSION = 1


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
        device: Where the policy runs and the batch is built.
        inference: Where the policy runs: in the `"workers"`, or here (`"central"`). `"auto"` means the
            workers, unless the device is not the CPU or the recipe is isolated.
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
        device: str | torch.device = "cpu",
        inference: Literal["auto", "workers", "central"] = "auto",
        registry: SpecRegistry | None = None,
        info_keys: Iterable[str | Sequence[str]] = (),
        init_random_frames: int = 0,
        exploration_type: ExplorationType = ExplorationType.RANDOM,
        step_timeout: float = 300.0,
        startup_timeout: float = 600.0,
        max_restarts: int = 0,
    ) -> None:
        # BaseCollector's own constructor only makes shared counters, which would leave a process behind.
        if policy is not None and policy_factory is not None:
            raise ValueError("give policy_factory if policy is None else policy, not both")
        arguments.check_factory(policy_factory)
        self._registry = registry or SpecRegistry()
        sources, self.num_workers = arrange(env, self._registry, num_envs, num_workers)
        self.num_envs = len(sources)
        self.frames_per_batch = self.requested_frames_per_batch = arguments.batch_frames(
            frames_per_batch, self.num_envs
        )
        total_frames = whole_number("total_frames", total_frames, -1)
        batches = -(-total_frames // self.frames_per_batch)
        self.total_frames = -1 if total_frames < 0 else batches * self.frames_per_batch
        self.init_random_frames = whole_number("init_random_frames", init_random_frames, 0)
        self.exploration_type = arguments.exploration(exploration_type)
        self.seed = draw_seed() if seed is None else whole_number("seed", seed, 0)
        self.device = arguments.torch_device(device)
        self.episodes: list[Episode] = []  # those that finished in the last batch
        self._info_keys = tuple(map(as_key, [info_keys] if isinstance(info_keys, str) else info_keys))
        self._factory, self._policy = policy_factory, None
        self._state: Values | None = None  # the policy's recurrent state
        self._frames = 0
        self._begun = np.zeros(self.num_envs, np.int64)
        self._ready = self._specs_used = False
        in_workers = arguments.runs_in_workers(
            inference, self._policy_device_type(), any(s.recipe.isolated for s in sources), self.num_workers
        )
        self.inference = "workers" if in_workers else "central"
        self._settings = Settings(
            sources,
            self.num_workers,
            self.seed,
            in_workers,
            arguments.preload(policy_factory if policy is None else policy) if in_workers else (),
            arguments.seconds("step_timeout", step_timeout),
            arguments.seconds("startup_timeout", startup_timeout),
            whole_number("max_restarts", max_restarts, 0),
        )
        if policy is not None:
            self.set_policy(policy)
        distinct = {source.key: source for source in sources}
        self._cached = {key: self._registry._cached(source) for key, source in distinct.items()}
        self._specs = next(iter(self._cached.values()))
        if self._specs is not None:
            self._check_memory(self._specs)
        self._engine = self._start_engine()
        if self._specs is None:
            self._wait_for_envs()

    def _policy_device_type(self) -> str:
        return self.device.type

    def _start_engine(self) -> Any:
        return Engine(self._settings, self.device)

    @property
    def specs(self) -> EnvSpecs:
        """The specs of one env, from the registry or from a live worker."""
        assert self._specs is not None
        self._specs_used = True
        return self._specs

    @property
    def policy(self) -> Any:
        """The policy, built now if a factory has yet to run; None if there is neither."""
        if self._policy is None and self._factory is not None:
            with Streams(derive(self.seed, Use.FACTORY)):
                self.set_policy(self._factory(self.specs))
                materialize(self._policy, Layout(self.specs), self.device)
        return self._policy

    def set_policy(self, policy: Policy) -> None:
        """Attach or replace the policy. Episodes go on; a different policy's recurrent state starts at zero."""
        arguments.check_policy(policy)
        if self.device.type != "cpu" and isinstance(policy, torch.nn.Module):
            policy.to(self.device)
        if self._policy is not None and policy is not self._policy:
            self._state = None
        self._policy, self._materialized = policy, False  # type: ignore[assignment]

    def iterator(self) -> Iterator[TensorDict]:
        while self.total_frames < 0 or self._frames < self.total_frames:
            yield self._collect()

    def __iter__(self) -> Iterator[TensorDict]:
        """Iterating again continues."""
        return self.iterator()

    def _collect(self) -> TensorDict:
        self._wait_for_envs()
        policy = self._prepared_policy()
        random = policy is None or self._frames < self.init_random_frames
        request = Request(
            self.frames_per_batch // self.num_envs,
            self.num_envs,
            sequence(self.seed, Use.ACTIONS, self._frames) if random else None,
            self._state or {},
        )
        with self._closing_on_error():
            piece = self._engine.collect(None if policy is None else as_actor(policy, self.exploration_type), request)
            batch, self.episodes = assemble(piece, self._begun, self.device)
        if policy is not None:
            self._state = piece.state
        self._frames += self.frames_per_batch
        return batch

    def _prepared_policy(self) -> Any:
        if (policy := self.policy) is not None:
            if not self._materialized:
                check_fit(policy, self.specs)
                with Streams(derive(self.seed, Use.FACTORY)):
                    materialize(policy, Layout(self.specs), self.device)
                self._materialized = True
            if self._state is None:
                self._state = initial_state(policy, self.num_envs, self.device)
        return policy

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """Envs that stopped part-way through a batch could only give data with a hole in it."""
        try:
            yield
        except BaseException:
            self._engine.close(hasty=True)
            raise

    def _wait_for_envs(self) -> None:
        """Compare the live specs with each other and with the registry's."""
        if self._engine.closed:
            raise RuntimeError("this collector is closed, by close() or by an earlier error")
        if self._ready:
            return
        with self._closing_on_error():
            descriptions = self._engine.describe()
            live = descriptions[0].specs
            check_agreement(live, "env 0", descriptions, 0)
            sources = {s.key: (s, d.modules) for s, d in zip(self._settings.sources, descriptions, strict=True)}
            for key, (source, modules) in sources.items():
                if (cached := self._cached[key]) == live:
                    continue
                self._registry._record(source, live, modules)
                if cached is not None:
                    message = (
                        f"the cached specs of {source.label} were stale, and have been replaced. Cached against "
                        f"live:\n{cached._differences(live)}"
                    )
                    if self._specs_used and cached is self._specs:
                        raise SpecMismatchError(f"{message}\nThe stale ones were already in use, so start again.")
                    warnings.warn(message, stacklevel=4)
            if self._specs != live:
                self._specs = live
            self._check_memory(live)
            self._engine.bind(Layout(live, self._info_keys))
        self._ready = True

    def _check_memory(self, specs: EnvSpecs) -> None:
        # Two, since a loop holds one batch while it collects the next.
        needed = 2 * size_in_bytes(Layout(specs, self._info_keys).row.values(), self.frames_per_batch)
        if needed > (memory := usable_memory()):
            raise MemoryError(
                f"two batches of {self.frames_per_batch:,} frames take {needed / 1e9:,.1f} GB, but there are "
                f"{memory / 1e9:.1f} GB of memory. Lower frames_per_batch, or shrink the observations."
            )

    def set_env_attr(self, name: str, value: Any, *, indices: Iterable[int] | None = None) -> None:
        """Set an attribute on all envs or some, on whichever wrapper has it. It survives restarts and resumes.

        Raises:
            AttributeError: An env lacks the name. No env is changed then.
        """
        self._operate(indices, Operation(name, (value,), None))

    def call_env(self, name: str, /, *args: Any, indices: Iterable[int] | None = None, **kwargs: Any) -> list[Any]:
        """Call a method on all envs or some, and return the results. An attribute's name gives its value.

        Raises:
            AttributeError: An env lacks the name. None is called then.
            EnvError: The method raised. The collector stays open.
        """
        if name in ("reset", "step", "close"):
            raise ValueError(
                f"only the collector may call {name}(), or its batches would be wrong. set_seed begins new episodes."
            )
        return self._operate(indices, Operation(name, args, kwargs))

    def _read_env_attr(self, name: str) -> list[Any]:
        """Unlike `call_env`, never calls."""
        return self._operate(None, Operation(name, (), None))

    def _operate(self, indices: Iterable[int] | None, operation: Operation) -> list[Any]:
        if not isinstance(indices, Iterable | None):
            raise TypeError(f"indices is a list such as [{indices!r}], not {indices!r}")
        chosen = list(range(self.num_envs)) if indices is None else [whole_number("an index", i, 0) for i in indices]
        if max(chosen, default=0) >= self.num_envs or len(set(chosen)) != len(chosen):
            raise ValueError(f"indices must be distinct and below num_envs={self.num_envs}, not {chosen}")
        self._wait_for_envs()
        return list(self._engine.operate(chosen, copied(operation)))

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Begin new episodes, on the env seeds that this seed gives. Return a seed for the next user."""
        if static_seed:
            raise ValueError("static_seed=True would make every env play the same episodes")
        self._wait_for_envs()
        self.seed = whole_number("seed", seed, 0)
        with self._closing_on_error():
            self._engine.reseed(self.seed)
        return derive(self.seed, Use.ENV, self.num_envs)

    def state_dict(self) -> dict[str, Any]:
        """Return all that is needed to go on in mid-episode, as data that loads with `weights_only=True`."""
        self._wait_for_envs()
        policy = self._prepared_policy()
        with self._closing_on_error():
            engine = self._engine.save()
        return {
            "format": "rollspec-collector",
            "version": STATE_VERSION,
            "specs": self.specs.to_dict(),
            "seed": self.seed,
            "frames": self._frames,
            "trajectories": self._begun.tolist(),
            "envs": [plain_env(env) for env in engine["envs"]],
            "streams": to_plain(engine["streams"]),
            "recurrent_state": to_plain(self._state),
            "policy": to_plain(weights_of(policy)) if isinstance(policy, torch.nn.Module) else None,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from `state_dict()`, the policy's weights included, by replaying each env's episode.

        An env that does not arrive where it was begins a new episode, with a warning.
        """
        state = check_format(dict(state_dict), "this state", "rollspec-collector", STATE_VERSION)
        if len(state["envs"]) != self.num_envs:
            raise ValueError(f"the state is of {len(state['envs'])} envs, but num_envs is {self.num_envs}")
        if state["policy"] and self._policy is None and self._factory is None:
            raise ValueError("the state holds a policy's weights, which would be lost. Call set_policy before loading.")
        self._wait_for_envs()
        if (saved := EnvSpecs.from_dict(state["specs"])) != self.specs:
            raise SpecMismatchError(
                f"the state is of another env. Saved against live:\n{saved._differences(self.specs)}"
            )
        if state["policy"] is not None and isinstance(policy := self._prepared_policy(), torch.nn.Module):
            load_weights(policy, state["policy"])
        self.seed, self._frames, self.episodes = state["seed"], state["frames"], []
        self._begun = np.array(state["trajectories"], np.int64)
        recurrent = state["recurrent_state"]
        self._state = recurrent and {key: value.to(self.device, copy=True) for key, value in recurrent.items()}
        epoch = max(env["epoch"] for env in state["envs"]) + self._frames + 1
        with self._closing_on_error():
            parts = {part: from_plain(state[part]) for part in ("envs", "streams")}
            lost, same_streams = self._engine.restore(parts, self.seed, epoch)
        by_reason = defaultdict(list)
        for index, reason in sorted(lost.items()):
            by_reason[reason].append(index)
        for reason, envs in by_reason.items():
            warnings.warn(f"envs {envs} could not be restored, and each begins a new episode: {reason}", stacklevel=2)
        if not same_streams:
            warnings.warn("the state is of other workers or inference, so random streams start afresh", stacklevel=2)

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
        """For TorchRL's trainers, which ask for the action spec."""
        if name in ("full_action_spec", "full_action_spec_unbatched"):
            from ..specs.torch_specs import to_composite

            return to_composite(Layout(self.specs).action)
        return self.call_env(name, indices=[0])[0]

    def stats(self, workers: str = "aggregate") -> dict[str, int | float | bool]:
        """Counters of what has been collected, and of restarts."""
        stats = {"frames": self._frames, "batches": self._frames // self.frames_per_batch}
        stats |= {"workers": self.num_workers, "restarts": self._engine.restarts}
        if self.total_frames >= 0:
            stats |= {"total_frames": self.total_frames, "completed": self._frames >= self.total_frames}
        return dict(stats)

    def close(self) -> None:
        """Close the envs and end every process. Closing again does nothing."""
        self._engine.close()

    def shutdown(self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True) -> None:
        """TorchRL's name for `close`."""
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._engine.close(hasty=kind is not None)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self._settings.sources[0].label!r}, num_envs={self.num_envs}, "
            f"num_workers={self.num_workers}, frames_per_batch={self.frames_per_batch})"
        )
