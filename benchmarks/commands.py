"""Whole commands, interleaved: a cached spec query, a run of one batch, and trainings beside Stable-Baselines3 and SBX.

python benchmarks/commands.py
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from arena import ratio, spread

from rollspec.common.machine import usable_cores

ROLLSPEC = str(Path(sys.executable).with_name("rollspec"))
# The peers' `learn` neither evaluates nor records, so neither do we. All save the result.
BARE = ["eval.episodes=0", "eval.final_episodes=0", "replays.count=0", "checkpoint.every=1e9", "progress=false"]
PEER = """
import torch
from {library} import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
torch.set_num_threads({threads})
{algorithm}("MlpPolicy", {env}, seed=0, device="cpu", {settings}).learn({frames}).save("model")
"""
# Each preset's frames, and its env and settings in the peers' terms: the same networks, minibatches and updates.
TRAININGS = {
    "ppo_cartpole": (
        99_840,
        'VecNormalize(make_vec_env("CartPole-v1", 8, seed=0), norm_obs=False, gamma=0.98)',
        "gamma=0.98, n_steps=32, batch_size=256, n_epochs=20, learning_rate=lambda p: 1e-3 * p, "
        "clip_range=lambda p: 0.2 * p",
    ),
    "ppo_halfcheetah": (
        204_800,
        'VecNormalize(make_vec_env("HalfCheetah-v5", 4, seed=0))',
        "n_steps=512, batch_size=128, n_epochs=10, learning_rate=lambda p: 3e-4 * p",
    ),
    "dqn_cartpole": (
        51_200,
        'make_vec_env("CartPole-v1", 8, seed=0)',
        "learning_rate=2.3e-3, buffer_size=100_000, batch_size=64, learning_starts=1000, train_freq=32, "
        "gradient_steps=128, target_update_interval=256, exploration_fraction=0.16, exploration_final_eps=0.04, "
        "policy_kwargs=dict(net_arch=[256, 256])",
    ),
    "sac_pendulum": (
        8_000,
        'make_vec_env("Pendulum-v1", 4, seed=0)',
        "learning_rate=1e-3, train_freq=25, gradient_steps=100, policy_kwargs=dict(net_arch=[128, 128])",
    ),
}


def timed(commands, rounds):
    seconds = [[] for _ in commands]
    for turn in range(rounds):
        for own, command in list(zip(seconds, commands, strict=True))[:: -1 if turn % 2 else 1]:
            with tempfile.TemporaryDirectory() as folder:
                start = time.perf_counter()
                subprocess.run(command, cwd=folder, check=True, capture_output=True)
                own.append(time.perf_counter() - start)
    return seconds


def spec_query():
    query = [ROLLSPEC, "specs", "HalfCheetah-v5"]
    subprocess.run(query, check=True, capture_output=True)
    hit, bare = timed([query, [sys.executable, "-c", "import gymnasium"]], 11)
    allowed = 1.5 * statistics.median(bare) + 0.1
    print(
        f"A cached spec query: {spread(hit, 2)} s. Importing gymnasium: {spread(bare, 2)} s. Target: {allowed:.2f} s."
    )


def one_batch(rounds):
    train = [ROLLSPEC, "train", "total_frames=256", *BARE]
    ours, imports = timed([train, [sys.executable, "-c", "import torchrl.objectives"]], rounds)
    print(f"A run of one batch: {spread(ours, 1)} s, {ratio(ours, imports):.2f} times the import of TorchRL's losses")


def peer_command(name, library, frames, threads=1):
    _, env, settings = TRAININGS[name]
    fields = {"algorithm": name[:3].upper(), "env": env, "settings": settings, "frames": frames, "threads": threads}
    return [sys.executable, "-c", PEER.format(library=library, **fields)]


def commands(name):
    """Stable-Baselines3 gets the number of threads that is quicker on a tenth of the run. JAX takes every core."""
    frames = TRAININGS[name][0]
    choices = sorted({1, usable_cores()})
    trials = timed([peer_command(name, "stable_baselines3", frames // 10, threads) for threads in choices], rounds=1)
    _, threads = min(zip(trials, choices, strict=True))
    yield [ROLLSPEC, "train", f"experiment={name}", f"total_frames={frames}", *BARE]
    yield peer_command(name, "stable_baselines3", frames, threads)
    yield peer_command(name, "sbx", frames)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--presets", nargs="*", choices=TRAININGS, default=TRAININGS)
    args = parser.parse_args()
    spec_query()
    one_batch(args.rounds)
    print("\n| preset | frames | rollspec, s | Stable-Baselines3, s | times | SBX, s | times |\n" + "|---" * 7 + "|")
    for name in args.presets:
        ours, *peers = timed(list(commands(name)), args.rounds)
        cells = [cell for peer in peers for cell in (spread(peer, 1), f"{ratio(peer, ours):.2f}")]
        print("|", " | ".join([f"`{name}`", f"{TRAININGS[name][0]:,}", spread(ours, 1), *cells]), "|", flush=True)
