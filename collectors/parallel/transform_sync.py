"""Keeps the copies of an env's TorchRL transforms in step, across envs and processes.

There are two things to keep in step: tensors that the env's function has captured from the caller, such as a network
inside a transform, and the running statistics of `VecNormV2`. For envs that have neither, nothing here does anything.
"""

from __future__ import annotations

from ...common.captured_tensors import TensorWatcher
from ...common.transform_statistics import STATISTICS, merge_statistics
from ...specs.source import captured_by
from ..env_groups.attributes import read_command, set_command
from ..env_groups.protocol import EnvHost
from ..processes.backend import request
from .env_commands import ask_by_env, run_commands
from .env_workers import EnvWorkers


class TransformSync:
    """The keeper of both, for one `EnvWorkers`. It is called before and after each batch."""

    def __init__(self, workers: EnvWorkers) -> None:
        self._workers = workers
        self._watchers: dict[int, TensorWatcher] = {}  # By the `id` of the source.
        # Envs in this process use the caller's own tensors.
        if workers.options.num_workers:
            for source in workers.all_envs.distinct_sources:
                tensors = captured_by(source).tensors
                if tensors:
                    self._watchers[id(source)] = TensorWatcher(tensors)

    def send_tensor_changes(self) -> None:
        """Send the workers whichever captured tensors have changed since the last call."""
        if not self._watchers:
            return
        all_envs = self._workers.all_envs
        changes = {source_id: watcher.changes() for source_id, watcher in self._watchers.items()}
        changes_by_env = {
            index: changes[id(source)]
            for index, source in zip(all_envs.indices, all_envs.sources, strict=True)
            if changes.get(id(source))
        }
        if changes_by_env:
            self._workers.use_current_sources()
            ask_by_env(self._workers, changes_by_env, lambda own: request(EnvHost.apply_tensor_changes, own))

    def pool_statistics(self) -> None:
        """Give every env's transforms the statistics of all. They are then among each env's attributes."""
        workers = self._workers
        if not workers.metadata[0].has_statistics:
            return
        env_indices = workers.all_envs.indices
        readings = run_commands(workers, dict.fromkeys(env_indices, read_command(STATISTICS)), check=False)
        # Statistics that the function has captured are also written back to the caller's tensors.
        captured = captured_by(workers.all_envs.sources[0]).tensors if workers.options.num_workers else []
        merged = merge_statistics(readings, captured)
        run_commands(workers, dict.fromkeys(env_indices, set_command(STATISTICS, merged)), check=False)
