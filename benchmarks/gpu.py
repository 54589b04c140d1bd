"""Training on a GPU, beside LeanRL's published figures for an H100. python benchmarks/gpu.py

Each run stops at its time limit. A rate leaves out the first batches, which start the envs and capture the graphs.
"""

import argparse
import csv
import subprocess
import tempfile
from pathlib import Path

from commands import BARE, ROLLSPEC

from rollspec.common.machine import usable_cores

GRAPHS = ["algo.compile=graph", "collector.cudagraph_policy=true"]
SAC = ["experiment=sac_pendulum", "env=halfcheetah", "policy.hidden_sizes=[256,256]", "total_frames=1e6"]
RATES = {"PPO on Pong": (["experiment=ppo_pong"], 6809), "SAC on HalfCheetah": (SAC, 725)}
QUICK_PONG = ["experiment=ppo_pong", "collector.num_envs=128", "collector.frames_per_batch=4096", "total_frames=6e6"]
QUICK_PONG += ["algo.minibatch_size=1024", "algo.lr=6e-4", "collector.inference=halves"]


def train(overrides, seconds):
    """The rows of `metrics.csv`. A stop by signal is orderly, so they are whole."""
    with tempfile.TemporaryDirectory() as folder:
        command = [ROLLSPEC, "train", *overrides, *BARE, f"hydra.run.dir={folder}/run"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            try:
                if process.wait(seconds):
                    raise SystemExit(f"{' '.join(overrides)} failed")
            except subprocess.TimeoutExpired:
                process.terminate()
        with Path(folder, "run", "metrics.csv").open() as file:
            return [{key: float(value or "nan") for key, value in row.items()} for row in csv.DictReader(file)]


def rate(rows):
    first, last = rows[len(rows) // 4], rows[-1]
    return (last["frames"] - first["frames"]) / (last["seconds"] - first["seconds"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu tries this script, without graphs")
    parser.add_argument("--seconds", type=float, default=30, help="for each rate")
    parser.add_argument("--learning-seconds", type=float, default=240, help="for Pong's score")
    args = parser.parse_args()
    device, graphs = f"collector.device={args.device}", GRAPHS * (args.device != "cpu")
    print("| training | frames a second | with graphs | LeanRL |\n" + "|---" * 4 + "|")
    for name, (overrides, published) in RATES.items():
        rates = [f"{rate(train([*overrides, device, *more], args.seconds)):,.0f}" for more in ([], graphs)]
        print("|", " | ".join([name, *rates, f"{published:,}"]), "|", flush=True)
    rows = train([*QUICK_PONG, f"collector.num_workers={2 * usable_cores()}", device, *graphs], args.learning_seconds)
    reached = next((f"after {row['seconds']:.0f} s" for row in rows if row["return_mean"] >= 18), "not reached")
    print(f"Pong scores {rows[-1]['return_mean']:.1f} after {rows[-1]['seconds']:.0f} s. A mean of 18: {reached}.")
