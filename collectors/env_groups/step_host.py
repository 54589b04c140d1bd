"""The host of a worker that only steps envs. Each public method answers one request from `SharedEnvs`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...common.captured_tensors import TensorChanges
from ...common.global_rng import get_global_rng_state, set_global_rng_state
from ...specs import EnvSpecs
from ...specs.errors import BadDataError, EnvError, env_error
from ...specs.source import import_code
from ..adapters.selection import is_batched_torchrl
from ..batches.copying import snapshot
from ..batches.layout import AUTORESET, WITH_INFOS, Arrays, Layout, allocate, numeric_fields, take_rows, text_fields
from ..processes.backend import WorkerContext
from ..processes.shared_memory import Region, view_arrays
from .attributes import CommandResult, EnvCommand, apply_command, missing_attribute_message, owner_of, set_command
from .batched import BatchedEnvGroup
from .group import EnvGroup
from .phases import Phase, describe_phase
from .protocol import AUTORESET_MODES, Applied, BatchSizeError, EnvMetadata, InfoNames, Restored, UnexpectedBatchError
from .report import EnvReport, Reporter
from .saved_envs import SavedEnvs, SavedRngs
from .serial import SerialEnvGroup
from .shard import EnvShard, Seeding

# Added to a restart count, this gives a seed that no restart will ever use.
_SECOND_SEEDING = 2**32


class SharedArrays(NamedTuple):
    """Where the step's arrays are in shared memory. They have a row for each of these envs."""

    region: Region
    env_indices: range


class RngStates(NamedTuple):
    """The states of each env's own generators, and of the process's global ones."""

    of_envs: list[Any]
    of_process: Any


class StepHost:
    """An `EnvHost`. Whatever an env raises leaves here as an `EnvError` that names the env and the call."""

    def __init__(self, shard: EnvShard, context: WorkerContext) -> None:
        self._shard = shard
        self._heartbeat = context.heartbeat
        self._arena_descriptor = context.arena_descriptor
        self._reporter = Reporter(shard)
        self._group: EnvGroup = SerialEnvGroup(shard, self._heartbeat, self._reporter)  # `start` chooses again.
        self._libraries: frozenset[str] = frozenset()
        self._arrays: Arrays = {}
        self._actions: Arrays = {}
        self._reported_texts: Arrays = {}

    def start(self, seeding: Seeding, reset: bool) -> list[EnvMetadata]:
        # The code is imported first, since torch's generator can be seeded only once torch is there.
        for source in self._shard.distinct_sources:
            import_code(source)
        self._libraries = frozenset(name for name in ("torch", "torchrl") if name in sys.modules)
        seeding.seed_global_rngs(self._shard)

        seeds = seeding.env_seeds(self._shard)
        with self._blaming_the_env():
            self._group = self._choose_group()
            # No env is reset before all are built, since a constructor can disturb state that envs share.
            self._group.build(seeds, seeding.attrs)
            for row, attrs in enumerate(seeding.attrs):
                for name, value in attrs.items():
                    self._reporter.add_command(row, set_command(name, value))
            if reset:
                self._group.reset(dict(enumerate(seeds)))

        if "torch" in sys.modules and "torch" not in self._libraries:
            seeding._replace(seed_epoch=seeding.seed_epoch + _SECOND_SEEDING).seed_global_rngs(self._shard)
        return self.describe()

    def _choose_group(self) -> EnvGroup:
        """A recipe says whether it is batched. A function has to be called to find out."""
        shard = self._shard
        if shard.build_env is not None:
            return SerialEnvGroup(shard, self._heartbeat, self._reporter)
        if shard.sources[0].recipe.batched:
            return BatchedEnvGroup(shard, self._heartbeat, self._reporter)
        self._heartbeat.begin(Phase.CONSTRUCTOR)
        first_env = shard.sources[0].build()
        if is_batched_torchrl(first_env):
            return BatchedEnvGroup(shard, self._heartbeat, self._reporter, first_env)
        return SerialEnvGroup(shard, self._heartbeat, self._reporter, first_env)

    def describe(self) -> list[EnvMetadata]:
        with self._blaming_the_env():
            described = self._group.describe()
        # Equal specs become one object, which is then pickled and parsed only once.
        distinct: dict[EnvSpecs, EnvSpecs] = {}
        return [
            metadata._replace(specs=distinct.setdefault(metadata.specs, metadata.specs), libraries=self._libraries)
            for metadata in described
        ]

    def bind(self, layout: Layout, arrays: SharedArrays | Arrays) -> EnvReport | None:
        """Take the step's arrays. A worker in the caller's own process is given the arrays themselves."""
        if isinstance(arrays, SharedArrays):
            arrays = self._map_own_rows(layout, arrays)
            self._reported_texts = {key: arrays[key] for key in text_fields(layout.row)}
        self._arrays = arrays
        self._actions = {leaf.key: arrays[leaf.key] for leaf in layout.action}
        with self._blaming_the_env():
            self._group.bind(layout, arrays)
        return self._report()

    def _map_own_rows(self, layout: Layout, shared: SharedArrays) -> Arrays:
        assert self._arena_descriptor is not None
        memory = shared.region.map_bytes(self._arena_descriptor)
        all_rows = view_arrays(memory, numeric_fields(layout.step), len(shared.env_indices))
        start = self._shard.start_index - shared.env_indices.start
        own_rows = take_rows(all_rows, slice(start, start + len(self._shard)))
        return own_rows | allocate(text_fields(layout.step), len(self._shard))

    def step(self, unshared_actions: Arrays | None = None) -> EnvReport | None:
        """Step with the actions in the arrays, and any that shared memory could not hold."""
        actions = self._actions if unshared_actions is None else self._actions | unshared_actions
        mode = AUTORESET_MODES[self._arrays[AUTORESET].item(0)]
        self._reporter.begin_request(with_infos=self._arrays[WITH_INFOS].item(0))
        picker = self._reporter.picker
        if picker is not None:
            picker.begin_step()
        try:
            self._group.step(mode, actions)
        except Exception as error:
            raise self._env_error(error) from None
        return self._report(None if picker is None else picker.end_step())

    def _report(self, picked_infos: Arrays | None = None) -> EnvReport | None:
        return self._reporter.take_report(self._reported_texts, picked_infos or {})

    def reset(self, seeds: Mapping[int, int | None], options: Any, seeding: Seeding | None) -> EnvReport | None:
        """Reset the envs whose indices are the keys of `seeds`. A seeding is only for the global generators."""
        if seeding is not None:
            seeding.seed_global_rngs(self._shard)
        self._reporter.begin_request(with_infos=True)
        with self._blaming_the_env():
            self._group.reset({self._row_of(index): seed for index, seed in seeds.items()}, options)
        return self._report()

    def reseed(self, seeding: Seeding) -> EnvReport | None:
        seeding.seed_global_rngs(self._shard)
        self._reporter.begin_request(with_infos=False)
        with self._blaming_the_env():
            self._group.reseed(seeding.env_seeds(self._shard), seeding.attrs)
        return self._report()

    def check_commands(self, commands: Mapping[int, EnvCommand]) -> None:
        self._heartbeat.begin(Phase.COMMAND)
        for index, holder in self._holders_of(commands).items():
            name = commands[index].name
            if owner_of(holder, name) is None:
                label = self._shard.sources[self._row_of(index)].label
                raise AttributeError(missing_attribute_message(f"env {index} ({label})", holder, name))

    def apply_commands(self, commands: Mapping[int, EnvCommand]) -> tuple[Applied, EnvReport | None]:
        self._reporter.begin_request(with_infos=False)
        results: dict[int, CommandResult] = {}
        by_holder: dict[int, CommandResult] = {}  # A vector env that stands for several envs is asked once.
        for index, holder in self._holders_of(commands).items():
            command = commands[index]
            if id(holder) not in by_holder:
                self._heartbeat.begin(Phase.COMMAND, self._row_of(index))
                try:
                    result = apply_command(holder, command)
                except Exception as error:
                    call = f"setting {command.name}" if command.is_set else f"{command.name}()"
                    return Applied(results, self._env_error(error, call)), self._report()
                by_holder[id(holder)] = result._replace(value=snapshot(result.value))
            results[index] = by_holder[id(holder)]
            # Rendering is taken to change nothing, or it would be done again at every restore.
            if results[index].may_have_changed_env and command.name != "render":
                self._reporter.add_command(self._row_of(index), command)
        return Applied(results, None), self._report()

    def live_envs(self) -> list[Any]:
        """Only a caller in this process may ask for these."""
        return self._group.attribute_holders(range(len(self._shard)))

    def _holders_of(self, commands: Mapping[int, EnvCommand]) -> dict[int, Any]:
        rows = [self._row_of(index) for index in commands]
        if any(not command.is_read for command in commands.values()):
            return dict(zip(commands, self._group.attribute_holders(rows), strict=True))
        # A read changes nothing, so it may be for only some members of a vector env.
        all_holders = self.live_envs()
        return {index: all_holders[row] for index, row in zip(commands, rows, strict=True)}

    def _row_of(self, env_index: int) -> int:
        return env_index - self._shard.start_index

    def apply_tensor_changes(self, changes_by_env: Mapping[int, TensorChanges]) -> None:
        self._shard.apply_tensor_changes(changes_by_env)

    def info_names(self) -> list[InfoNames]:
        assert self._reporter.picker is not None
        return [self._reporter.picker.names()]

    def rng_states(self) -> RngStates:
        self._heartbeat.begin(Phase.COMMAND)
        return RngStates(self._group.generator_states(), get_global_rng_state())

    def restore(self, saved: SavedEnvs, seeding: Seeding) -> tuple[Restored, EnvReport | None]:
        """`saved.rngs` has only the entry that fits the caller's workers, if there is one."""
        seeding.seed_global_rngs(self._shard)
        self._reporter.begin_request(with_infos=False)
        with self._blaming_the_env():
            lost_rows = self._group.restore(saved.envs, seeding.env_seeds(self._shard), seeding.attrs)
        for rngs in saved.rngs:
            self._restore_global_rngs(rngs)
        lost = {self._shard.start_index + row: reason for row, reason in lost_rows.items()}
        return Restored(lost, rngs_fit=bool(saved.rngs)), self._report()

    def _restore_global_rngs(self, rngs: SavedRngs) -> None:
        # There are no states of workers if the envs are in the caller's process.
        start_index = rngs["first"]
        for size, state in zip(rngs["sizes"], rngs["workers"], strict=False):
            if start_index == self._shard.start_index:
                set_global_rng_state(state)
            start_index += size

    def close(self) -> None:
        self._group.close()

    @contextlib.contextmanager
    def _blaming_the_env(self) -> Iterator[None]:
        try:
            yield
        except (EnvError, BatchSizeError, UnexpectedBatchError):
            raise
        except Exception as error:
            raise self._env_error(error) from None

    def _env_error(self, cause: Exception, call: str | None = None) -> EnvError:
        """The heartbeat says which env was being called, and how."""
        phase, row, _ = self._heartbeat.place
        source = self._shard.sources[row]
        if isinstance(cause, BadDataError) and phase in (Phase.RESET, Phase.STEP) and not self._shard.borrowed:
            advice = f'"rollspec check {source.label}".' if source.factory is None else "check() on it."
            cause = BadDataError(f"{cause}. Run {advice}")
        if call is None:
            call = describe_phase(phase)
        return env_error(self._shard.start_index + row, source.label, call, cause)
