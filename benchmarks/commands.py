"""Whole commands, interleaved: a cached spec query, and PPO beside Stable-Baselines3.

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

ROLLSPEC = str(Path(sys.executable).with_name("rollspec"))
# Stable-Baselines3's `learn` neither evaluates nor records, so neither do we. Both save the result.
BARE = [
    "eval.episodes=0",
    "eval.final_episodes=0",
    "replays.count=0",
    "checkpoint.every=1e9",
    "progress=false",
]
PEER = """
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
torch.set_num_threads(1)
env = VecNormalize(make_vec_env({id!r}, {envs}, seed=0), norm_obs={normalize}, gamma={gamma})
PPO("MlpPolicy", env, gamma={gamma}, seed=0, device="cpu", {settings}).learn({frames}).save("model")
"""
CARTPOLE = "n_steps=32, batch_size=256, n_epochs=20, gae_lambda=0.95, "
CARTPOLE += "learning_rate=lambda p: 1e-3 * p, clip_range=lambda p: 0.2 * p"
CHEETAH = "n_steps=512, batch_size=128, n_epochs=10, gae_lambda=0.95, learning_rate=lambda p: 3e-4 * p"
TRAININGS = {
    "ppo_cartpole": {"id": "CartPole-v1", "envs": 8, "normalize": False, "gamma": 0.98, "settings": CARTPOLE},
    "ppo_halfcheetah": {
        "id": "HalfCheetah-v5",
        "envs": 4,
        "normalize": True,
        "gamma": 0.99,
        "settings": CHEETAH,
    },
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--frames", type=int, default=98_304)
    args = parser.parse_args()
    query = [ROLLSPEC, "specs", "HalfCheetah-v5"]
    subprocess.run(query, check=True, capture_output=True)
    hit, bare = timed([query, [sys.executable, "-c", "import gymnasium"]], 11)
    allowed = 1.5 * statistics.median(bare) + 0.1
    print(
        f"A cached spec query: {spread(hit, 2)} s. Importing gymnasium: {spread(bare, 2)} s. Target: {allowed:.2f} s.\n"
    )
    print(
        f"| {args.frames:,} frames | rollspec, s | Stable-Baselines3, s | times as fast |\n|---|---|---|---|",
        flush=True,
    )
    for name, settings in TRAININGS.items():
        ours = [ROLLSPEC, "train", f"experiment={name}", f"total_frames={args.frames}", *BARE]
        one, other = timed([ours, [sys.executable, "-c", PEER.format(frames=args.frames, **settings)]], args.rounds)
        print(f"| {name} | {spread(one, 1)} | {spread(other, 1)} | {ratio(other, one):.2f} |", flush=True)
