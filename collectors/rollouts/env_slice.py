"""The envs that one `StepLoop` acts for, with what can be prepared for them once and used in every batch."""

from __future__ import annotations

import torch

from ..batches.layout import take_rows
from ..batches.masks import find_masked_actions
from ..inference.staging import staging_for
from ..parallel.shared_envs import SharedEnvs


class EnvSlice:
    """The envs of consecutive workers: usually all, or else one of two halves.

    Attributes:
        rows: Where they are in `envs.arrays`.
        env_indices: Where they are in the whole batch, which may have more envs in other processes.
    """

    def __init__(self, envs: SharedEnvs, worker_indices: range, device: torch.device) -> None:
        workers = envs.workers
        self.envs = envs
        self.worker_indices = worker_indices
        self.layout = workers.layout
        self.rows = slice(workers.rows_of(worker_indices[0]).start, workers.rows_of(worker_indices[-1]).stop)
        self.env_indices = workers.all_envs.indices[self.rows]
        self.start_index = self.env_indices.start
        self.arrays = take_rows(envs.arrays, self.rows)
        self.masks = find_masked_actions(self.layout)
        self.picks_infos = bool(workers.all_envs.info_keys)
        self.staging = staging_for(self.layout, self.arrays, device, self.start_index, workers.metadata[0].on_device)
