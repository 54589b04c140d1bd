"""Tiny envs, each with one trait. No torch here: workers import this module."""

import copy
import ctypes
import os
import random
import signal
import subprocess
import sys
import threading
import time
import zlib
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv


def box(*shape):
    return spaces.Box(-np.inf, np.inf, shape, np.float32)


class Counter(gym.Env):
    """Observes 100 * episode + step, and pays `pay` a step."""

    def __init__(self, length=5, truncate=False, log=None, delay=0.0):
        self.observation_space, self.action_space = box(1), spaces.Discrete(2)
        self.length, self.truncate, self.episode, self.pay = length, truncate, -1, 1.0
        if log:
            with open(log, "a") as file:
                print(os.getpid(), file=file)
        time.sleep(delay)

    def observe(self):
        return np.array([100 * self.episode + self.t], np.float32)

    def info(self):
        return {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t, self.seed = self.episode + 1, 0, seed
        return self.observe(), self.info()

    def step(self, action):
        self.t += 1
        over = self.t == self.length
        return self.observe(), self.pay, over and not self.truncate, over and self.truncate, self.info()

    def pid(self):
        return os.getpid()

    def has_torch(self):
        return "torch" in sys.modules

    def variable(self, name):
        return os.environ.get(name)

    def divide(self, one, by=1):
        return one / by


class InPlace(Counter):
    shared = np.zeros(1, np.float32)  # even between instances

    def observe(self):
        self.shared[:] = super().observe()
        return self.shared


class Hoarder(Counter):
    """Keeps the first action, and overwrites the rest."""

    def __init__(self):
        super().__init__()
        self.action_space, self.kept = spaces.Box(-1, 1, (2,)), None

    def step(self, action):
        if self.kept is None:
            self.kept = action
        else:
            action[:] = 99
        return super().step(action)


class GlobalNoise(Counter):
    def observe(self):
        return np.array([np.random.rand() + random.random()], np.float32)


class Chatty(Counter):
    def __init__(self):
        super().__init__(length=4)
        self.reused = {}

    def info(self):
        self.reused.clear()
        self.reused.update(
            word=f"t{self.t}", deep={"x": self.t / 2, "items": [self.t]}, big=2**31 - 1, lock=threading.Lock()
        )
        if self.t % 2:
            self.reused["odd"] = float(self.t)
        return self.reused


class Sized(Counter):
    """Its spaces depend on something that no recipe shows."""

    def __init__(self, high=1.0, **options):
        super().__init__(**options)
        self.observation_space = spaces.Box(-high, high, (int(os.environ.get("TOY_SIZE", 1)),))

    def observe(self):
        return np.zeros(self.observation_space.shape, np.float32)


class Walk(gym.Env):
    """A random walk that its generator, its actions and `drift` determine."""

    observation_space, action_space = box(2), spaces.Discrete(3)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, length=None, render_mode=None):
        self.drift, self.length, self.render_mode = 0.0, length, render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.left = (
            self.np_random.normal(size=2),
            self.length or self.np_random.integers(3, 15),
        )
        return self.position.astype(np.float32), {}

    def push(self, amount):
        self.position = self.position + amount

    def step(self, action):
        self.position = self.position + self.np_random.normal(size=2) + action + self.drift
        self.left -= 1
        info = {"score": 2.0 * self.left + 6, "lines": 3, "name": "=1+1", "drift": self.drift}
        return self.position.astype(np.float32), float(self.position[0]), self.left == 0, False, info

    def render(self):
        return np.full((16, 16, 3), self.left * 16 % 256, np.uint8)


class Pids(Walk):
    def pid(self):
        return os.getpid()


class BySeed(Counter):
    """An episode lasts 1 step or 50, by its seed, and pays its actions."""

    def reset(self, *, seed=None, options=None):
        self.length, self.episode = 50 if seed % 2 else 1, -1
        return super().reset(seed=seed)

    def info(self):
        return {"seed": self.seed}


class Echo(gym.Env):
    """Observes the action that it was given, in any space."""

    def __init__(self, space):
        self.observation_space = self.action_space = copy.deepcopy(space)
        self.actions = []

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.actions.append(copy.deepcopy(action))
        self.t += 1
        return action, 0.0, self.t == 3, False, {}


class Masked(gym.Env):
    """Raises on an illegal action. Its last observation has no legal one."""

    def __init__(self, source="info", multi=False):
        self.source, self.sizes = source, (3, 2) if multi else (5,)
        self.action_space = spaces.MultiDiscrete([3, 2]) if multi else spaces.Discrete(5)
        masked = spaces.Dict(x=box(1), action_mask=spaces.MultiBinary(5))
        self.observation_space = box(1) if source == "info" else masked

    def show(self, over=False):
        self.parts = [(self.np_random.random(n) < 0.3).astype(np.int8) for n in self.sizes]
        for part in self.parts:
            part[self.np_random.integers(len(part))] = 1
        mask, x = np.concatenate(self.parts) * np.int8(not over), np.zeros(1, np.float32)
        return (x, {"action_mask": mask}) if self.source == "info" else ({"x": x, "action_mask": mask}, {})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show()

    def step(self, action):
        assert all(part[choice] for part, choice in zip(self.parts, np.ravel(action), strict=True)), "illegal"
        self.t += 1
        observation, info = self.show(self.t == 4)
        return observation, float(np.sum(action)), self.t == 4, False, info


class TwoGoals(Counter):
    """One step. Action 0 pays (1, 0), and action 1 pays (0, 3)."""

    def __init__(self):
        super().__init__(length=1)
        self.reward_space = spaces.Box(0, 3, (2,))

    def observe(self):
        return np.ones(1, np.float32)

    def step(self, action):
        return self.observe(), np.array([[1.0, 0.0], [0.0, 3.0]])[action], True, False, {}


class Quiz(gym.Env):
    """Shows one of `questions`, and `delay` blank steps later pays 1 for the matching answer."""

    def __init__(self, observation_space, questions, action_space=None, answers=(0, 1), delay=0, blank=None):
        self.observation_space, self.action_space = observation_space, action_space or spaces.Discrete(2)
        self.questions, self.answers, self.delay, self.blank = questions, answers, delay, blank

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.which, self.left = self.np_random.integers(len(self.questions)), self.delay
        return self.questions[self.which], {}

    def step(self, action):
        self.left -= 1
        if self.left >= 0:
            return self.blank, 0.0, False, False, {}
        error = np.abs(np.asarray(action, float) - self.answers[self.which]).max()
        return self.questions[0], float(max(0, 1 - error)), True, False, {}


class Alternate(Counter):
    """Shows nothing, and pays for an action other than the last: 1 an episode at best."""

    def observe(self):
        return np.zeros(1, np.float32)

    def step(self, action):
        self.pay, self.last = float(self.t > 0 and action != self.last) / 4, action
        return super().step(action)


class Stubborn(Exception):
    def __init__(self, one, other):
        super().__init__(f"stubborn {one} {other}")
        self.lock = threading.Lock()


class Faulty(Counter):
    """Fails in `where`, at its step number `at`. With a `once` file, only the first to get there does."""

    def __init__(self, fault="raise", where="step", at=3, once=None, length=5):
        super().__init__(length=length)
        self.fault, self.where, self.at, self.once, self.steps = fault, where, at, once, 0
        if fault == "uint8":
            self.observation_space = spaces.Box(0, 255, (4,), np.uint8)
        elif fault in ("shape", "nan"):
            self.observation_space = box(4)
        elif fault == "index":
            self.observation_space = spaces.Discrete(3, start=1)
        self.fail("constructor")

    def observe(self):
        return super().observe() if self.observation_space == box(1) else self.observation_space.sample()

    def fail(self, where):
        if where != self.where or (where == "step" and self.steps != self.at):
            return False
        try:
            Path(self.once or f"fault-{os.getpid()}").touch(exist_ok=not self.once)
        except FileExistsError:
            return False
        if self.fault == "stubborn":
            raise Stubborn(1, 2)
        if self.fault == "raise":
            raise RuntimeError("boom")
        faults = {
            "exit": lambda: sys.exit(3),
            "abort": lambda: (signal.signal(signal.SIGABRT, signal.SIG_DFL), os.abort()),
            "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
            "hang": lambda: ctypes.PyDLL(None).sleep(600),  # holding the GIL
        }
        faults.get(self.fault, lambda: None)()
        return True

    def reset(self, *, seed=None, options=None):
        self.fail("reset" if self.steps else "first reset")
        return super().reset(seed=seed)

    def step(self, action):
        self.steps += 1
        result = super().step(action)
        if not self.fail("step"):
            return result
        observations = {
            "shape": np.zeros(1, np.float32),
            "uint8": np.full(4, 300.5),
            "nan": np.full(4, np.nan),
            "index": 0,
        }
        reward = {"nan reward": np.nan, "no reward": None, "two rewards": np.ones(2)}.get(self.fault, 1.0)
        result = (observations.get(self.fault, result[0]), reward, *result[2:])
        return result[:4] if self.fault == "four" else result


class Parent(Counter):
    def __init__(self, detached=False):
        super().__init__()
        self.child = subprocess.Popen(["sleep", "600"], start_new_session=detached).pid


class OutOfBounds(Walk):
    observation_space = spaces.Box(-1, 1, (2,))


class Pictures(Counter):
    def __init__(self, side=128):
        super().__init__()
        self.observation_space = spaces.Box(0, 255, (side, side, 3), np.uint8)

    def observe(self):
        return np.full(self.observation_space.shape, (7 * self.episode + self.t) % 256, np.uint8)


class Opaque(gym.vector.VectorEnv):
    """Steps all together, and cannot reset one env."""

    def __init__(self, inner, final_obs=True):
        self.inner, self.final_obs, self.metadata, self.num_envs = (
            inner,
            final_obs,
            dict(inner.metadata),
            inner.num_envs,
        )
        self.single_observation_space, self.single_action_space = (
            inner.single_observation_space,
            inner.single_action_space,
        )

    def reset(self, *, seed=None, options=None):
        return self.inner.reset(seed=seed)

    def step(self, actions):
        *result, info = self.inner.step(actions)
        return *result, {key: value for key, value in info.items() if self.final_obs or "final_obs" not in key}


class Reusing(InPlace):
    def __init__(self, length):
        super().__init__(length)
        self.shared = np.zeros(1, np.float32)


class Timed(Counter):
    def info(self):
        return {"t": self.t}


def counters(num_envs, mode="NextStep", opaque=False, final_obs=True, reusing=False):
    """Of lengths 2, 5, 2, ..."""
    makers = [lambda i=i: (Reusing if reusing else Timed)((2, 5)[i % 2]) for i in range(num_envs)]
    env = SyncVectorEnv(makers, autoreset_mode=AutoresetMode(mode))
    return Opaque(env, final_obs) if opaque else env


def masked_vector(num_envs, source, mode, opaque=False):
    env = SyncVectorEnv([lambda: Masked(source)] * num_envs, autoreset_mode=AutoresetMode(mode))
    return Opaque(env) if opaque else env


def first_legal(observation, mask, rng):
    return int(mask.argmax())


def rock(observation, mask, rng):
    return 0


class Native(Walk):
    def native_replay(self):
        return {".native.txt": str(self.left).encode()}


class Reseeding(Counter):
    """Takes a reset without a seed for a request to draw one from the system."""

    def reset(self, *, seed=None, options=None):
        self.noise = np.random.default_rng(seed).random()
        return super().reset(seed=seed)

    def observe(self):
        return np.array([self.noise], np.float32)


class Levelled(Counter):
    """Has no `level` until its first reset."""

    def reset(self, *, seed=None, options=None):
        self.pay = self.level = getattr(self, "level", 1.0)
        return super().reset(seed=seed)


class Large(Counter):
    def __init__(self):
        super().__init__(1000)
        self.observation_space = box(10_000)

    def observe(self):
        return np.full(10_000, self.t, np.float32)


class Scored(Counter):
    def info(self):
        return {"game": {"score": self.t}}

    def arguments(self):
        return sys.argv


class Listed(Counter):
    """Pays 1 if it is given a tuple, and 2 for a list. Its actions lie off centre."""

    def __init__(self, features, shape=(1,), table=None):
        super().__init__(length=1)
        self.given, self.pay = (features, shape, table), 1.0 + isinstance(features, list)
        self.action_space = spaces.Box(1, 1.2, (1,))


def register_envs():
    gym.register("Registered-v0", Counter)


class Worded(Counter):
    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Dict(word=spaces.Text(3), number=box(1))

    def observe(self):
        return {"word": f"t{self.t}", "number": super().observe()}


class Particular(gym.Env):
    """Its observation changes with any value or type in its `setting`, its reset options and `TOY_SETTING`."""

    observation_space = spaces.Discrete(2**32)
    action_space = spaces.Discrete(2)
    setting = None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.checksum = zlib.crc32(repr([self.setting, options, os.environ.get("TOY_SETTING")]).encode())
        if options:
            options.clear()
        return self.checksum, {}

    def step(self, action):
        return self.checksum, 0.0, True, False, {}


class Remote(gym.Env):
    """Works only with the right credentials, and shows them wherever an env can."""

    observation_space = box(1)
    action_space = spaces.Discrete(2)

    def __init__(self, uri, render_mode=None):
        assert uri == "sim://me:s3cr3t-typed@host"
        self.uri, self.session, self.render_mode = uri, "none", render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        assert options in (None, {"token": "s3cr3t-variable"}) and "$" not in str(self.session)
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.full(1, self.t, np.float32), 1.0, self.t == 3, False, {"uri": self.uri}

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)

    def native_replay(self):
        return {".log": f"connected to {self.uri}".encode()}
