"""Starts the workers that hold some envs, asks them things, and replaces those that fail."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from ...common.machine import usable_cores
from ...specs import EnvSpecs, SpecRegistry
from ..batches.layout import Layout
from ..env_groups.protocol import BatchSizeError, EnvHost, EnvMetadata, Restored
from ..env_groups.saved_envs import SavedEnv, SavedEnvs
from ..env_groups.shard import EnvShard, Seeding
from ..processes.backend import Failure, HostBuilder, Reply, Request, WorkerContext, request
from ..processes.heartbeat import Heartbeat
from ..processes.in_process_backend import InProcessBackend
from ..processes.shared_memory import Arena
from .cached_specs import CachedSpecs, check_same_specs
from .env_pool import open_pool
from .env_scope import EnvScope
from .mirror import EnvMirror
from .ownership import Ownership
from .preloads import remember_libraries
from .replacement import Binding, Replacement
from .starting_points import StartingPoints
from .worker_options import WorkerOptions


class Stage(enum.Enum):
    """How far the workers have started."""

    STARTING = "The workers have been asked to build their envs."
    BUILT = "They have, and have described them. The specs are final once the envs have been reset."
    BOUND = "The specs have been checked, and the workers are ready to step."


class EnvWorkers:
    """The caller's hold on some workers, each with one shard of the envs. The constructor does not wait for any.

    `SharedEnvs` and `RolloutEnvs` each have one. Its attributes are only to be read: its methods make every change.

    Args:
        all_envs: Those to divide among the workers.
        make_host: Called in each worker, with its shard.
        mirror: Follows the workers' reports, and supplies what a replacement is restored from.
        registry: Where the specs are looked up and recorded, if anywhere.
        reset: Reset the envs from the seeding as soon as they are built.
        ownership: Given if it has to outlive these workers, or if others hold the same live envs.

    Attributes:
        shards: Each worker's.
        metadata: Of each env, once they are built.
        scope: To enter around all that runs the envs' or the policy's code in this process.
        ownership: For each user of the envs to take, and to claim them in. It is revoked when they begin anew.
        launch_counts: How many processes each worker has had.
    """

    def __init__(
        self,
        all_envs: EnvShard,
        options: WorkerOptions,
        seeding: Seeding,
        make_host: Callable[[EnvShard, WorkerContext], EnvHost],
        mirror: EnvMirror,
        registry: SpecRegistry | None = None,
        reset: bool = True,
        ownership: Ownership | None = None,
    ) -> None:
        self.all_envs = all_envs
        self.options = options
        self._make_host = make_host
        self._mirror = mirror
        self.cached_specs = CachedSpecs(registry, all_envs.sources)
        self._starting_points = StartingPoints(all_envs, seeding)
        self.heartbeat = Heartbeat() if options.heartbeat is None else options.heartbeat
        self._scope = EnvScope({} if options.num_workers else all_envs.environ)
        self.scope: contextlib.AbstractContextManager[None] = self._scope
        self.ownership = Ownership() if ownership is None else ownership
        if reset:
            self.use_own_rngs(seeding)
            self.ownership.set_free()

        self.stage = Stage.STARTING
        self.metadata: list[EnvMetadata] = []
        self._have_been_reset = reset
        self._binding: Binding | None = None
        self._interrupted = False
        self._being_replaced: set[int] = set()

        self.shards = all_envs.split(options.num_workers)
        self.launch_counts: dict[int, int] = {}
        self._builders: dict[int, HostBuilder] = {}
        self._pool = open_pool(self.all_envs, self.shards, self.options, self.heartbeat)
        with self._closing_on_error():
            self._launch_all()

    @property
    def indices(self) -> range:
        return range(len(self.shards))

    @property
    def layout(self) -> Layout:
        """This is known once the workers are bound."""
        assert self._binding is not None
        return self._binding.layout

    @property
    def specs(self) -> EnvSpecs:
        """The registry's, for as long as the live ones are unknown. If it has none, this waits, and resets the envs."""
        if self.cached_specs.known is None:
            self.wait_until_bound()
        return self.cached_specs.hand_out()

    @property
    def restarts(self) -> int:
        """How many failures have been counted against `max_restarts`."""
        return self._pool.restarts

    @property
    def closed(self) -> bool:
        return self._pool.closed

    @property
    def arena(self) -> Arena | None:
        """The memory that the workers share with this process, if they can."""
        return self._pool.backend.arena

    def rows_of(self, worker_index: int) -> slice:
        return self.all_envs.rows_of(self.shards[worker_index])

    def workers_of(self, env_indices: Collection[int]) -> list[int]:
        wanted = set(env_indices)
        return [index for index, shard in enumerate(self.shards) if not wanted.isdisjoint(shard.indices)]

    def seeding_of(self, worker_index: int) -> Seeding:
        seeding = self._starting_points.seeding_of(self.shards[worker_index])
        if worker_index == 0 and self.options.num_workers and self._scope.has_own_rngs:
            # A policy in this process draws from generators that are seeded by the first env's index too.
            seeding = seeding._replace(global_stream=1)
        return seeding._replace(seeds_global_rngs=self._seeds_global_rngs)

    @property
    def _seeds_global_rngs(self) -> bool:
        return self.options.num_workers > 0 or self._scope.has_own_rngs

    # Starting

    def _launch_all(self) -> None:
        first_is_launched = self.options.isolate_unless_declared and self._try_first_env_alone()
        for worker_index in self.indices[1:] if first_is_launched else self.indices:
            self._launch(worker_index, self.seeding_of(worker_index))

    def _try_first_env_alone(self) -> bool:
        """If it declares that it shares nothing, the others need only a worker for each core. Return if it runs."""
        all_envs = self.all_envs
        if len(all_envs) <= usable_cores() + 1 or len(all_envs.distinct_sources) > 1:
            return False
        metadata = self._launch_and_wait(0, self.seeding_of(0))
        if isinstance(metadata, Failure):
            return False
        if metadata[0].shares_nothing:
            self.shards[1:] = all_envs.part(1, len(all_envs)).split(usable_cores())
        # Its first reply has been taken, so it is asked for the same again.
        self.submit(0, request(EnvHost.describe))
        return True

    def _launch(self, worker_index: int, seeding: Seeding) -> None:
        shard = self.shards[worker_index]
        if worker_index not in self._builders:
            self._builders[worker_index] = functools.partial(self._make_host, shard)
        self._mirror.forget(shard)
        self.launch_counts[worker_index] = self.launch_counts.get(worker_index, 0) + 1
        self._pool.backend.start(worker_index, self._builders[worker_index])
        self.submit(worker_index, request(EnvHost.start, seeding, self._have_been_reset))

    def _launch_and_wait(self, worker_index: int, seeding: Seeding) -> list[EnvMetadata] | Failure:
        self._launch(worker_index, seeding)
        reply: list[EnvMetadata] | Failure = self.results([worker_index])[worker_index]
        return reply

    def use_current_sources(self) -> None:
        """A replacement is built from the sources as they were at the start, unless this is called."""
        self.all_envs.forget_pickles()
        self._builders = {}

    def wait_until_built(self) -> list[EnvMetadata]:
        """This is enough for whoever checks the specs itself, and then calls `bind`."""
        self._check_usable()
        if self.stage is Stage.STARTING:
            with self._closing_on_error(), self.interruptible():
                self.metadata = self._gather_first_replies()
                self.stage = Stage.BUILT
            if self.options.workers_only_step:
                remember_libraries(self.all_envs, self.metadata)
        return self.metadata

    def ensure_ready(self) -> None:
        """Wait until the envs are built. If they have been reset, also check their specs and bind the workers."""
        if self.stage is Stage.BOUND and not self._interrupted and not self._pool.closed:
            return
        self.wait_until_built()
        if self.stage is Stage.BUILT and self._have_been_reset:
            with self._closing_on_error(), self.interruptible():
                start_index = self.all_envs.start_index
                check_same_specs(self.metadata[0].specs, f"env {start_index}", self.metadata, start_index)
                self.bind(Layout(self.cached_specs.confirm(self.all_envs.sources, self.metadata)))
            for warning in {metadata.warning for metadata in self.metadata if metadata.warning}:
                warnings.warn(warning, stacklevel=4)

    def wait_until_bound(self) -> None:
        """As `ensure_ready`, but first reset the envs if they never have been."""
        self.ensure_ready()
        if self.stage is not Stage.BOUND:
            self._ask_for_reports(lambda index: request(EnvHost.reseed, self.seeding_of(index)))
            self.finish_first_reset()

    def finish_first_reset(self) -> None:
        """Only a reset shows the final specs, so the envs are described again."""
        with self._closing_on_error(), self.interruptible():
            self._have_been_reset = True
            replies = self.ask(lambda _: request(EnvHost.describe))
            self.metadata = [metadata for reply in replies.values() for metadata in reply]
        self.ensure_ready()

    def _gather_first_replies(self) -> list[EnvMetadata]:
        replies: dict[int, list[EnvMetadata]] = {}
        while len(replies) < len(self.shards):
            try:
                results = self.results([index for index in self.indices if index not in replies])
            except BatchSizeError as error:
                self._start_again_in_multiples(error)
                replies = {}
                continue
            for worker_index, reply in results.items():
                if not isinstance(reply, Failure):
                    replies[worker_index] = reply
                    continue
                if not reply.retry:
                    self._starting_points.count_restart(self.shards[worker_index])
                self._launch(worker_index, self.seeding_of(worker_index))
        return [metadata for worker_index in self.indices for metadata in replies[worker_index]]

    def _start_again_in_multiples(self, error: BatchSizeError) -> None:
        """The envs' function builds several at a time, so each worker needs a whole multiple of that."""
        if self.all_envs.size_is_default:
            sources = self.all_envs.sources * error.size
            self.all_envs = dataclasses.replace(
                self.all_envs, sources=sources, total_envs=len(sources), size_is_default=False
            )
            self._starting_points = self._starting_points.repeated_for(self.all_envs)
        elif len(self.all_envs) % error.size:
            raise error
        self.close()
        self.shards = self.all_envs.split(self.options.num_workers, error.size)
        self._builders = {}
        self._pool = open_pool(self.all_envs, self.shards, self.options, self.heartbeat)
        self._launch_all()

    def bind(self, layout: Layout) -> None:
        self.cached_specs.adopt(layout.specs)
        bind_request = self._mirror.bind(layout, self.all_envs, self.arena)
        self._binding = Binding(layout, bind_request)
        self._ask_for_reports(lambda _: bind_request)
        self.stage = Stage.BOUND

    # Asking

    def submit(self, worker_index: int, request: Request[Any]) -> None:
        self._pool.backend.submit(worker_index, request)

    def broadcast(self, value: object) -> object:
        """Return what to send, as the last argument of a request, for a large value that all workers are to get."""
        return self._pool.backend.broadcast(value)

    def results(self, worker_indices: Collection[int]) -> dict[int, Any]:
        """Each worker's reply. For one that has failed it is a `Failure`, and the caller must `replace` that worker."""
        if self.options.num_workers or self._scope.is_entered:
            return self._pool.results(worker_indices)
        with self._scope:
            return self._pool.results(worker_indices)

    def host_in_reach(self) -> Any:
        """The only host, if calling it is all that `submit` and `results` would do. Otherwise None.

        Whoever calls it must `close` these workers if it raises.
        """
        backend = self._pool.backend
        if type(backend) is InProcessBackend and self.options.max_restarts == 0 and self._scope.is_entered:
            return backend.hosts[0]
        return None

    def gather(
        self, worker_indices: Collection[int], submit_again: Callable[[int, Failure], None]
    ) -> Iterator[tuple[int, Any]]:
        """Yield each worker's index with its reply. One that fails is replaced, and `submit_again` asks the new one.

        Two other loops wait for workers and deal with failures, and differ from this one. `SharedEnvs.finish` does not
        ask again if the replacement has lost any episode. `_gather_first_replies` has nothing to restore or to ask
        again, since launching a worker is its first request.
        """
        while worker_indices:
            replies = self.results(worker_indices)
            worker_indices = []
            for worker_index, reply in replies.items():
                if isinstance(reply, Failure):
                    self.replace(worker_index, reply)
                    submit_again(worker_index, reply)
                    worker_indices.append(worker_index)
                else:
                    yield worker_index, reply
        self.end_retries()

    def ask(
        self, make_request: Callable[[int], Request[Reply]], worker_indices: Collection[int] | None = None
    ) -> dict[int, Reply]:
        """Return the replies of some workers in order, by default of all. If one fails, its replacement is asked."""
        asked = self.indices if worker_indices is None else worker_indices
        with self.interruptible():
            for worker_index in asked:
                self.submit(worker_index, make_request(worker_index))
            replies = dict(self.gather(asked, lambda index, _: self.submit(index, make_request(index))))
        return {worker_index: replies[worker_index] for worker_index in asked}

    def _ask_for_reports(self, make_request: Callable[[int], Request[Any]]) -> None:
        with self.interruptible():
            for worker_index, report in self.ask(make_request).items():
                self.add_report(worker_index, report)

    def add_report(self, worker_index: int, report: object) -> None:
        self._mirror.add_report(self.shards[worker_index], report)

    def cancel(self) -> None:
        """Drop every unanswered request. Do this before `close`, which would kill a busy worker with its envs open."""
        self._pool.backend.cancel()

    # Seeds, attributes and saved state

    @property
    def seed(self) -> int:
        return self._starting_points.seed

    @property
    def highest_seed_epoch(self) -> int:
        return self._starting_points.highest_seed_epoch

    @property
    def num_seedings(self) -> int:
        """How often all envs have been given a new start. Whoever holds steps from before one drops them."""
        return self._starting_points.num_seedings

    @property
    def attrs(self) -> Sequence[Mapping[str, Any]]:
        """For each env, the latest value of every attribute that has been set. A new env is given the same."""
        return self._starting_points.attrs

    def remember_attr(self, env_index: int, name: str, value: object) -> None:
        self._starting_points.set_attr(env_index, name, value)

    def forget_attr(self, name: str) -> None:
        self._starting_points.forget_attr(name)

    def remember_seed(self, seed: int) -> None:
        """For whoever is about to reset all envs itself. A replacement's seeds follow from this one."""
        self._starting_points.reseed(seed, seed_epoch=0)

    def use_own_rngs(self, seeding: Seeding, state: dict[str, Any] | None = None) -> None:
        """Give `scope` global generators of its own. They begin from a saved `rng_state`, or else from the seeding."""
        self._scope.use_own_rngs(seeding.global_seed(self.all_envs), state)

    def use_callers_rngs(self) -> None:
        self._scope.use_callers_rngs()

    def rng_state(self) -> dict[str, Any] | None:
        return self._scope.rng_state()

    def reseed(self, seeding: Seeding) -> None:
        """Begin new episodes in all envs."""
        self.ensure_ready()
        self.ownership.revoke()
        self._starting_points.reseed(seeding.seed, seeding.seed_epoch)
        self.use_own_rngs(seeding)
        if self.stage is Stage.BOUND:
            self._ask_for_reports(lambda index: request(EnvHost.reseed, self.seeding_of(index)))
        else:
            self.wait_until_bound()
        self.ownership.set_free()

    def with_starting_point(self, worker_index: int, envs: list[SavedEnv]) -> list[SavedEnv]:
        """Add what only the caller knows to a worker's saved envs."""
        seeding = self.seeding_of(worker_index)
        return [
            {**saved, "attrs": dict(attrs), "epoch": seeding.seed_epoch}
            for saved, attrs in zip(envs, seeding.attrs, strict=True)
        ]

    def restore(self, saved: SavedEnvs, seeding: Seeding) -> Restored:
        """An env that cannot be brought back begins a new episode from the seeding."""
        self.wait_until_bound()
        self.ownership.revoke()
        self._starting_points.load(seeding, saved.envs)
        self.use_own_rngs(seeding)

        def make_request(worker_index: int) -> Request[tuple[Restored, object]]:
            own = saved._replace(envs=saved.envs[self.rows_of(worker_index)])
            return request(EnvHost.restore, own, self.seeding_of(worker_index))

        lost: dict[int, str] = {}
        rngs_fit = True
        for worker_index, (restored, report) in self.ask(make_request).items():
            self.add_report(worker_index, report)
            if not restored.lost:
                self._starting_points.go_back_to(self.shards[worker_index], saved.envs[self.rows_of(worker_index)])
            lost |= restored.lost
            rngs_fit &= restored.rngs_fit
        self.ownership.set_free()
        return Restored(lost, rngs_fit)

    # Failures

    def replace(self, worker_index: int, failure: Failure | None) -> list[int]:
        """Start another worker in place of this one. Return the envs that have had to begin new episodes.

        If the failure was a first crash, the envs are restored. None stands for a worker that Ctrl-C has left stuck.
        """
        saved = None
        if failure is not None and failure.retry and self.stage is Stage.BOUND:
            saved = self._mirror.last_known(self.shards[worker_index])
            saved = saved._replace(envs=self.with_starting_point(worker_index, saved.envs))

        replacement = Replacement(
            shard=self.shards[worker_index],
            binding=self._binding if self.stage is Stage.BOUND else None,
            mirror=self._mirror,
            starting_points=self._starting_points,
            seeds_global_rngs=self._seeds_global_rngs,
            global_stream=1 + self.launch_counts[worker_index],
            launch=functools.partial(self._launch_and_wait, worker_index),
            ask=functools.partial(self._ask_once, worker_index),
        )
        self._being_replaced.add(worker_index)
        with self._closing_on_error():
            lost = replacement.run(saved)
        self._being_replaced.discard(worker_index)

        if failure is not None and self.stage is Stage.BOUND:
            warn_of_lost_envs(lost, "after replacing a worker, envs", RuntimeWarning)
        return sorted(lost)

    def _ask_once(self, worker_index: int, request: Request[Reply]) -> Reply | Failure:
        self.submit(worker_index, request)
        reply: Reply | Failure = self.results([worker_index])[worker_index]
        return reply

    def end_retries(self) -> None:
        """The work that replacements did again has succeeded, so a later crash in the same place is a new failure."""
        self._pool.end_retries()

    def interrupt(self) -> None:
        """Something has stopped part-way. Every episode ends here, and `ensure_ready` will put the workers right."""
        self._interrupted = True
        self.ownership.revoke()

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Put this around whatever Ctrl-C could leave half done."""
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            self.interrupt()
            raise

    def _check_usable(self) -> None:
        if self._pool.closed:
            raise RuntimeError("these envs are closed, by close() or by an earlier error")
        if self._interrupted:
            self._recover_from_interrupt()
            self._interrupted = False

    def _recover_from_interrupt(self) -> None:
        stuck = self._being_replaced.union(self._pool.backend.cancel())
        if self.stage is Stage.BOUND:
            for worker_index in sorted(stuck):
                self.replace(worker_index, None)
            return
        self.stage = Stage.STARTING
        self._being_replaced = set()
        for worker_index in self.indices:
            self._launch(worker_index, self.seeding_of(worker_index))

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.close(abort=True)
            raise

    def close(self, abort: bool = False) -> None:
        self._pool.close(abort)


def warn_of_lost_envs(lost: Mapping[int, str], subject: str = "envs", category: type[Warning] = UserWarning) -> None:
    for reason in dict.fromkeys(lost.values()):
        indices = sorted(index for index in lost if lost[index] == reason)
        message = f"{subject} {indices} could not be restored, and each begins a new episode: {reason}"
        warnings.warn(message, category, stacklevel=3)
