"""The training that Ray and torchrun both carry out. Every row of its batches is checked."""

from pathlib import Path

import torch
from soak import Counter, verify

import rollspec
from rollspec.training.runs.checkpoints import read_checkpoint

NUM_ENVS = 16
FRAMES_PER_BATCH = 256
NUM_BATCHES = 16
OVERRIDES = {
    "collector.num_envs": NUM_ENVS,
    "collector.frames_per_batch": FRAMES_PER_BATCH,
    "collector.num_workers": 0,
    "policy.hidden_sizes": [256, 256],  # Its weights, or its gradient, then keep a slow link busy.
    "policy.normalize_observations": True,
    "algo.epochs": 2,
    "algo.minibatch_size": FRAMES_PER_BATCH,
    "algo.compile": False,
    "checkpoint.every": 2 * FRAMES_PER_BATCH,
    "eval.episodes": 0,
    "eval.final_episodes": 0,
    "replays.count": 0,
    "threads": 1,
    "progress": False,
}


class RowCheck:
    def __init__(self):
        self._last_rows = None

    def check(self, batch):
        num_interrupted, self._last_rows = verify(batch, self._last_rows, NUM_ENVS)
        assert num_interrupted == 0, "an episode was interrupted"

    def after_update(self, progress, metrics):
        self.check(progress.batch)


def train(folder, overrides):
    options = {"total_frames": NUM_BATCHES * FRAMES_PER_BATCH, "seed": 0, "resume": "auto", "callbacks": [RowCheck()]}
    rollspec.train(Counter, "ppo", folder, overrides=OVERRIDES | overrides, **options)


def batches_done(folder):
    table = Path(folder, "metrics.csv")
    return max(0, table.read_text().count("\n") - 1) if table.exists() else 0


def assert_same_run(folder, other):
    last = f"checkpoints/{NUM_BATCHES * FRAMES_PER_BATCH:012}.pt"
    weights = [read_checkpoint(Path(run, last))["policy"] for run in (folder, other)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert batches_done(folder) == batches_done(other) == NUM_BATCHES, "metrics.csv has lost or repeated a batch"
    print("The run has ended with the weights of an unbroken one, to the bit.")
