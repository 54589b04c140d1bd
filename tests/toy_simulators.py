"""Tiny batched envs that live in tensors. Each notes in the file `builds` that it has been built."""

from pathlib import Path

import gymnasium as gym
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

SHORT = 2
LONG = 9


def note_build():
    with open("builds", "a") as file:
        file.write("x")


def num_builds():
    return len(Path("builds").read_text())


class Clocks:
    """An episode lasts `SHORT` steps in even members and `LONG` in odd ones. All draw from one generator."""

    def __init__(self, num_envs, device):
        note_build()
        self.generator = torch.Generator()
        self.lengths = torch.tensor([SHORT, LONG]).repeat(num_envs)[:num_envs].to(device)
        self.steps = torch.zeros_like(self.lengths)

    def observe(self):
        noise = torch.rand(len(self.steps), generator=self.generator).to(self.steps.device)
        return torch.stack([self.steps.float(), noise], 1)

    def restart(self, mask):
        self.steps = self.steps * ~mask

    def tick(self):
        self.steps = self.steps + 1
        return self.steps == self.lengths


class TorchRLClocks(EnvBase):
    """It takes no seed."""

    def __init__(self, num_envs=4, pay=1.0, choices=2):
        super().__init__(batch_size=[num_envs])
        self.clocks = Clocks(num_envs, "cpu")
        self.pay = pay
        self.observation_spec = Composite(observation=Unbounded((num_envs, 2)), shape=[num_envs])
        self.action_spec = Categorical(choices, (num_envs,))
        self.reward_spec = Unbounded((num_envs, 1))

    def _set_seed(self, seed):
        self.clocks.generator.manual_seed(seed)

    def _reset(self, data):
        is_partial = data is not None and "_reset" in data
        self.clocks.restart(data["_reset"][:, 0] if is_partial else torch.ones(self.batch_size, dtype=torch.bool))
        return TensorDict(observation=self.clocks.observe(), batch_size=self.batch_size)

    def _step(self, data):
        done = self.clocks.tick()[:, None]
        reward = torch.full(done.shape, self.pay)
        return TensorDict(observation=self.clocks.observe(), reward=reward, done=done, batch_size=self.batch_size)


class TensorClocks(gym.vector.VectorEnv):
    """As Isaac Lab's envs do, it takes only tensors on its device, resets in the same step, and reuses its buffer."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, num_envs, device="cpu", final_obs=True, continuous=False, pay=1.0):
        self.num_envs = num_envs
        self.clocks = Clocks(num_envs, device)
        self.buffer = torch.zeros(num_envs, 2).to(device)
        self.has_final_obs = final_obs
        self.pay = pay
        self.actions = []
        self.single_observation_space = spaces.Dict(policy=spaces.Box(0, 100, (2,)))
        self.single_action_space = spaces.Box(-0.1, 0.1, (3,)) if continuous else spaces.Discrete(2, start=1)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.clocks.generator.manual_seed(seed)
        self.clocks.restart(self.clocks.steps >= 0)
        return {"policy": self.buffer.copy_(self.clocks.observe())}, {}

    def step(self, actions):
        assert isinstance(actions, torch.Tensor) and actions.device == self.buffer.device
        self.actions.append(actions)
        done = self.clocks.tick()
        infos = {"steps": self.clocks.steps}
        if self.has_final_obs:
            infos |= {"final_obs": {"policy": self.clocks.observe()}, "final_info": dict(infos)}
        self.clocks.restart(done)
        self.buffer.copy_(self.clocks.observe())
        return {"policy": self.buffer}, self.pay * torch.ones_like(done).float(), done & False, done, infos
