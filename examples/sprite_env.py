"""An env whose instances corrupt each other, as simulators with global assets do.

From this folder:

    rollspec check sprite_env:SpriteEnv --seed-each-episode              # fails, and names the mend
    rollspec check sprite_env:SpriteEnv --seed-each-episode --isolated   # passes
    python sprite_env.py                                                 # 64 of them, isolated
"""

import os

import gymnasium as gym
import numpy as np

SPRITES = np.zeros((4, 8, 8), np.uint8)  # the fault: one table for the whole process


def sprites_of(level):
    return np.random.default_rng(level).integers(256, size=SPRITES.shape, dtype=np.uint8)


class SpriteEnv(gym.Env):
    """Shows the sprite that the action picks, from a table that each level paints anew."""

    observation_space = gym.spaces.Box(0, 255, (8, 8), np.uint8)
    action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = int(self.np_random.integers(2**31)) if seed is None else seed
        self.steps = 0
        SPRITES[:] = sprites_of(self.level)
        return SPRITES[0].copy(), {}

    def step(self, action):
        self.steps += 1
        return SPRITES[action].copy(), 0.0, False, self.steps == 10, {"level": self.level}

    def pid(self):
        return os.getpid()


def count_wrong_frames(batch):
    columns = (
        batch[key].flatten(0, 1).numpy() for key in [("next", "info", "level"), "action", ("next", "observation")]
    )
    return sum((sprites_of(int(level))[action] != seen).any() for level, action, seen in zip(*columns, strict=True))


if __name__ == "__main__":
    import psutil

    from rollspec.collectors import MultiSyncCollector
    from rollspec.specs import EnvRecipe

    for isolated in (False, True):
        recipe = EnvRecipe("sprite_env:SpriteEnv", isolated=isolated, seed_each_episode=True)
        options = {
            "num_envs": 64,
            "frames_per_batch": 64 * 25,
            "info_keys": ["level"],
            "inference": "central",
        }
        with MultiSyncCollector(recipe, **options) as collector:
            wrong = count_wrong_frames(next(iter(collector)))
            pids = set(collector.call_env("pid"))
            most = max(psutil.Process(pid).memory_full_info().pss for pid in pids) / 1e6
        print(f"isolated={isolated}: {wrong} wrong frames, {len(pids)} workers, at most {most:.1f} MB each")
