"""The `EnvGroup` that is one vector env, whichever autoreset mode that has."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.vector import AutoresetMode

from ...common.keys import Values
from ...common.nested_tensors import copy_nested, device_in, to_host
from ...common.transform_statistics import normalizers
from ...specs.describe import describe
from ...specs.errors import BadDataError
from ...specs.leaves import Array
from ...specs.live_envs import is_torchrl, layers, unbatch
from ...specs.versions import modules_of
from ..adapters.gymnasium_vector import batched_final_observations, final_step_of
from ..adapters.interfaces import Info, VectorAdapter, VectorReset
from ..adapters.selection import adapt_torchrl_envs, build_vector_env
from ..batches.copying import snapshot
from ..batches.layout import Arrays, Layout
from ..batches.nesting import join_leaves, pick_leaf
from ..batches.observations import as_numbers, to_batch_form
from ..processes.heartbeat import Heartbeat
from .attributes import set_attrs
from .group import AttrsByEnv, close_all
from .infos import InfoPicker
from .phases import Phase
from .protocol import AUTORESET_MODES, DISABLED, NEXT_STEP, SAME_STEP, BatchSizeError, EnvMetadata
from .report import Reporter
from .saved_envs import SavedEnv
from .shard import EnvShard
from .step_writer import StepWriter

if TYPE_CHECKING:
    import torch

    from .device_values import DeviceValues

CANNOT_RESTORE = "a batched env cannot replay one episode"


class BatchedEnvGroup:
    """It comes from a batched recipe, or from a function that returns a batched TorchRL env.

    `first_env` is what such a function returned when it was first called.
    """

    def __init__(self, shard: EnvShard, heartbeat: Heartbeat, reporter: Reporter, first_env: Any = None) -> None:
        self._shard = shard
        self._heartbeat = heartbeat
        self._reporter = reporter
        self._first_env = first_env
        self._all_rows = {row: row for row in range(len(shard))}
        self._batch_shape = (len(shard),)
        self._built_adapter: VectorAdapter | None = None
        self._resets_are_ours = False  # This group resets a finished member at once, so the env never does that itself.
        self._attrs: AttrsByEnv = ()
        self._unused_seeds: list[int] | None = None  # Those that it was built with, until its first reset.
        self._tensors: Values = {}  # What stays on a device. The policy's staging holds this very dict.
        self._on_device: DeviceValues | None = None
        self._writer: StepWriter | None = None
        self._first_reset: VectorReset | None = None  # Kept for `describe` and `bind`.

    @property
    def _adapter(self) -> VectorAdapter:
        assert self._built_adapter is not None
        return self._built_adapter

    def build(self, seeds: Sequence[int], attrs: AttrsByEnv) -> None:
        self._close_adapter()
        self._heartbeat.begin(Phase.CONSTRUCTOR)
        source = self._shard.sources[0]
        adapter = build_vector_env(source, seeds) if source.recipe.batched else self._build_torchrl_envs()
        self._built_adapter = adapter
        self._resets_are_ours = adapter.autoreset_mode is not SAME_STEP and adapter.can_reset_finished_members
        self._attrs = attrs
        self._unused_seeds = list(seeds)

        if adapter.num_envs != len(self._shard):
            raise BadDataError(f"it was asked for num_envs={len(self._shard)}, but has {adapter.num_envs}")
        if self._shard.reset_options and not self._resets_are_ours:
            raise BadDataError("it resets its own episodes, so reset_options would reach only the first")
        for row, holder in enumerate(self.attribute_holders(list(self._all_rows))):
            self._heartbeat.begin(Phase.ATTRIBUTES, row)
            set_attrs(holder, attrs[row])

    def _build_torchrl_envs(self) -> VectorAdapter:
        """Call the function as often as it takes to have an env for each row."""
        source = self._shard.sources[0]
        if any(other != source for other in self._shard.sources):
            raise BadDataError("a function that returns a batched env cannot be listed with others")
        if self._first_env is None:
            self._first_env = source.build()
        size = self._first_env.batch_size.numel()
        if len(self._shard) % size:
            message = f"{source.label} builds {size} envs at a time, so num_envs must be a multiple of {size}"
            raise BatchSizeError(f"{message}, not {self._shard.total_envs}", size)
        envs = [self._first_env]
        envs += [source.build() for _ in range(len(self._shard) // size - 1)]
        self._first_env = None
        return adapt_torchrl_envs(envs)

    def _autoreset_modes(self) -> tuple[AutoresetMode, ...]:
        own_mode = self._adapter.autoreset_mode
        if not self._resets_are_ours:
            return (own_mode,)
        if own_mode is NEXT_STEP:
            return AUTORESET_MODES
        return (SAME_STEP, DISABLED)

    def describe(self) -> list[EnvMetadata]:
        env = self._adapter.env
        metadata = EnvMetadata(
            describe(env, {} if self._first_reset is None else self._first_reset.infos),
            modules_of(env, self._shard.sources[0]),
            self._autoreset_modes(),
            warning=self._adapter.warning,
            has_statistics=bool(normalizers(env)),
            on_device=None if self._device_to_stay_on() is None else self._tensors,
        )
        if not is_torchrl(env):
            metadata = metadata._replace(render_mode=env.render_mode, gym_metadata=snapshot(dict(env.metadata)))
        return [metadata] * len(self._shard)

    def _device_to_stay_on(self) -> torch.device | None:
        """On the CPU, a tensor and an array are views of each other, so there is nothing to gain."""
        if not self._shard.stays_on_device or self._first_reset is None:
            return None
        device = device_in(self._first_reset.observations)
        return None if device is None or device.type == "cpu" else device

    def bind(self, layout: Layout, arrays: Arrays) -> None:
        assert self._first_reset is not None
        leaves = layout.env_observation
        device = self._device_to_stay_on()
        if device is not None:
            from .device_values import DeviceValues  # This imports torch.

            self._on_device = DeviceValues(layout, self._tensors, device, len(self._shard))
            leaves = tuple(self._on_device.host_leaves)
        self._writer = StepWriter(layout, arrays, leaves, self._shard.start_index, self._heartbeat)
        self._heartbeat.begin(Phase.RESET)
        self._write_reset(self._writer, self._first_reset)

    def reseed(self, seeds: Sequence[int], attrs: AttrsByEnv) -> None:
        # It is built again, since its builder is given a seed too.
        if not self._shard.borrowed:
            self.build(seeds, attrs)
        self.reset(dict(enumerate(seeds)))

    def reset(self, seeds: Mapping[int, int | None], options: Mapping[str, Any] | None = None) -> None:
        self._rebuild_for_seeds(list(seeds.values()))
        adapter = self._adapter
        first_row = next(iter(seeds))
        self._heartbeat.begin(Phase.FIRST_RESET if self._writer is None else Phase.RESET, first_row)
        if len(seeds) < len(self._shard) and not (adapter.can_reset_finished_members or adapter.takes_reset_mask):
            raise BadDataError("it is not known to reset some of its envs and not the others")

        self._unused_seeds = None
        result = adapter.reset_members(seeds, self._shard.options_for_reset(options))
        self._report_infos(result.infos, result.rows)
        if self._writer is None:
            observations = copy_nested(result.observations)
            self._first_reset = result._replace(observations=observations, infos=copy.deepcopy(result.infos))
        else:
            self._write_reset(self._writer, result)

    def _rebuild_for_seeds(self, seeds: list[int | None]) -> None:
        """An env that ignores the seed of a reset has to be built again for new ones."""
        if not self._adapter.seeded_when_built or self._shard.borrowed or None in seeds:
            return
        if seeds != self._unused_seeds:
            self.build([seed for seed in seeds if seed is not None], self._attrs)

    def _on_host(self, observations: Any) -> Any:
        """The observations with an array for each leaf that the writer takes."""
        return to_host(observations) if self._on_device is None else self._on_device.host_part(observations)

    def _write_reset(self, writer: StepWriter, reset: VectorReset) -> None:
        rows = np.fromiter(reset.rows, np.intp)
        if self._on_device is not None:
            self._on_device.write_reset(reset.observations, rows)
        observations = self._on_host(reset.observations)
        given_rows = np.fromiter(reset.rows.values(), np.intp)
        for leaf in writer.leaves:
            values = to_batch_form(leaf, pick_leaf(observations, leaf), (reset.num_rows,))
            if isinstance(values, tuple | list):
                writer.arrays[leaf.key][rows] = [values[row] for row in given_rows]
            else:
                writer.arrays[leaf.key][rows] = values[given_rows]
        if writer.masks.has_mask:
            for row, given_row in reset.rows.items():
                self._heartbeat.item = row
                mask = writer.masks.of_member(observations, reset.infos, given_row)
                writer.masks.write_current(row, mask, mask)
        writer.begin_episode(rows)
        writer.check_resets()

    def step(self, mode: AutoresetMode, actions: Arrays) -> None:
        writer = self._writer
        assert writer is not None
        observations, terminated, truncated, infos = self._step_env(writer, actions)
        has_finished = terminated | truncated
        (finished,) = has_finished.nonzero()
        finished_rows = finished.tolist()
        self._write_next(writer, observations, infos, has_finished)

        # There are three cases for a member that has finished: the env has reset it, we do so now, or it waits.
        has_reset_itself = self._adapter.autoreset_mode is SAME_STEP
        we_reset_now = mode is SAME_STEP and self._resets_are_ours
        if has_reset_itself and finished_rows:
            self._write_final_steps(writer, finished, infos)
        final_infos = self._final_infos(infos, finished_rows)
        if self._reporter.picker is not None:
            self._pick_infos(self._reporter.picker, infos, final_infos)
        if self._reporter.wants_infos:
            self._report_step_infos(observations, infos, final_infos if we_reset_now else {})

        writer.end_step()
        waiting_rows = writer.rows_needing_reset()
        if waiting_rows:
            writer.begin_episodes(waiting_rows)  # They have spent the step on the env's own reset.
        if not finished_rows:
            return
        self._reporter.add_finished(*writer.end_episodes(finished, terminated, truncated, list(final_infos.values())))

        if has_reset_itself:
            rows = {row: row for row in finished_rows}
            self._write_reset(writer, VectorReset(observations, infos, rows, len(self._shard)))
        elif we_reset_now:
            self.reset(dict.fromkeys(finished_rows))
        else:
            writer.await_reset(finished_rows)

    def _step_env(self, writer: StepWriter, actions: Arrays) -> tuple[Any, Array, Array, Info]:
        """Write the rewards, and return the observations, the two flags and the infos."""
        self._heartbeat.begin(Phase.STEP)
        layout = writer.layout
        copies = [
            self._tensors.pop(leaf.key) if leaf.key in self._tensors else actions[leaf.key].copy()
            for leaf in layout.action
        ]
        result = self._adapter.step(join_leaves(layout.specs.action_space, layout.action, copies))
        if len(result) != 5:
            raise BadDataError(f"it returned {len(result)} values, but gymnasium's step returns 5")
        observations, rewards, terminated, truncated, infos = result

        rewards = as_numbers("reward", rewards)
        if rewards.size != writer.rewards.size:
            raise BadDataError(f"reward has shape {rewards.shape}, but the specs say {writer.rewards.shape}")
        writer.rewards[...] = rewards.reshape(writer.rewards.shape)
        return observations, np.asarray(terminated, bool).ravel(), np.asarray(truncated, bool).ravel(), infos

    def _write_next(self, writer: StepWriter, observations: Any, infos: Info, has_finished: Array) -> None:
        if self._on_device is not None:
            self._on_device.write_step(observations)
        observations = self._on_host(observations)
        for leaf, target in writer.next_arrays:
            values = to_batch_form(leaf, pick_leaf(observations, leaf), self._batch_shape)
            target[...] = values
        if writer.masks.has_mask:
            for row in self._all_rows:
                self._heartbeat.item = row
                mask = writer.masks.of_member(observations, infos, row)
                writer.masks.write_next(row, mask, mask, final=has_finished.item(row))
        elif infos and not self._reporter.passes_mask_on:
            writer.masks.refuse_unknown_mask(infos)

    def _write_final_steps(self, writer: StepWriter, rows: Array, infos: Info) -> None:
        """The step's results belong to these members' new episodes. Replace them with the old ones'."""
        self._heartbeat.item = rows.item(0)
        final_observations = batched_final_observations(infos, rows)
        if self._on_device is not None:
            self._on_device.write_final(infos["final_obs"], rows, is_batched=final_observations is not None)
        has_text = any(leaf.kind == "text" for leaf in writer.leaves)
        if final_observations is None or has_text or writer.masks.has_mask:
            for row in rows.tolist():
                self._heartbeat.item = row
                observation, final_info = final_step_of(infos, row)
                writer.write_next(row, observation)
                writer.masks.write_next(row, observation, final_info, final=True)
            return
        # The other rows may hold anything, so only these are checked.
        for leaf, target in writer.next_arrays:
            values = np.asarray(to_host(pick_leaf(final_observations, leaf)))
            target[rows] = to_batch_form(leaf, values[rows], (len(rows),))

    def _final_infos(self, infos: Info, rows: list[int]) -> dict[int, dict[str, Any]]:
        if self._adapter.autoreset_mode is SAME_STEP:
            infos = infos.get("final_info", {})
        if len(infos) == 0:
            return {row: {} for row in rows}
        return {row: dict(snapshot(unbatch(infos, row))) for row in rows}

    def _pick_infos(self, picker: InfoPicker, infos: Info, final_infos: Mapping[int, Info]) -> None:
        for row in self._all_rows:
            picker.add(row, final_infos[row] if row in final_infos else unbatch(infos, row))

    def _report_step_infos(self, observations: Any, infos: Info, infos_before_reset: Mapping[int, Info]) -> None:
        """A member that is about to be reset gets the entries that a same-step vector env would give it."""
        self._report_infos(infos, {row: row for row in self._all_rows if row not in infos_before_reset})
        for row, final_info in infos_before_reset.items():
            self._reporter.add_info(row, {"final_obs": to_host(unbatch(observations, row)), "final_info": final_info})

    def _report_infos(self, infos: Info, rows: Mapping[int, int]) -> None:
        if self._reporter.wants_infos and infos:
            for row, given_row in rows.items():
                self._reporter.add_info(row, to_host(unbatch(infos, given_row)))

    def attribute_holders(self, rows: Sequence[int]) -> list[Any]:
        holders = [self._adapter.attribute_holder(row) for row in self._all_rows]
        asked_for = {id(holders[row]) for row in rows}
        for other_row in self._all_rows.keys() - set(rows):
            if id(holders[other_row]) in asked_for:
                raise self._inseparable_error(holders, holders[other_row])
        return [holders[row] for row in rows]

    def _inseparable_error(self, holders: list[Any], holder: Any) -> ValueError:
        members = [index for index, other in zip(self._shard.indices, holders, strict=True) if other is holder]
        *_, core = layers(holder)
        kind = type(holder if is_torchrl(holder) else core).__name__
        return ValueError(
            f"envs {members[0]} to {members[-1]} are one {kind}, so indices must hold all of them or none"
        )

    def generator_states(self) -> list[Any]:
        return [None] * len(self._shard)

    def restore(self, saved: list[SavedEnv], seeds: Sequence[int], attrs: AttrsByEnv) -> dict[int, str]:
        self.reseed(seeds, attrs)
        return dict.fromkeys(self._all_rows, CANNOT_RESTORE)

    def close(self) -> None:
        if self._first_env is not None:
            close_all([self._first_env])
            self._first_env = None
        self._close_adapter()

    def _close_adapter(self) -> None:
        if self._built_adapter is not None and not self._shard.borrowed:
            close_all([self._built_adapter])
        self._built_adapter = None
