"""Collection from one cheap torch env of many members: rollspec, a hand-written loop, and TorchRL's collector.

    python benchmarks/batched.py [--members 4096] [--steps 32] [--rounds 9]

All three run on one thread, and sample from the same network, on the same pendulums. The hand-written loop stores what
PPO needs and no more: it checks nothing, and keeps no episodes. They take turns.
Each figure is a median, in frames for a second of CPU time.
"""

import argparse
import math
import statistics
import time

import gymnasium as gym
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from rollspec.collectors import MultiSyncCollector
from rollspec.policies import actor_critic
from rollspec.specs import EnvRecipe

TIME_LIMIT = 200


class Pendulums:
    """Their clocks start apart, so that some episodes end in every step."""

    def __init__(self, members):
        self.angle = torch.zeros(members)
        self.speed = torch.zeros(members)
        self.restart(torch.ones(members, dtype=torch.bool), clock=torch.zeros(members, dtype=torch.long))
        self.clock = torch.randint(TIME_LIMIT, (members,))

    def restart(self, mask, clock):
        self.angle = torch.where(mask, (2 * torch.rand_like(self.angle) - 1) * math.pi, self.angle)
        self.speed = torch.where(mask, 2 * torch.rand_like(self.speed) - 1, self.speed)
        self.clock = clock * ~mask

    def observe(self):
        return torch.stack([self.angle.cos(), self.angle.sin(), self.speed], 1)

    def advance(self, action):
        torque = action[:, 0].clamp(-2, 2)
        upright = (self.angle + math.pi) % (2 * math.pi) - math.pi
        reward = -(upright**2 + 0.1 * self.speed**2 + 0.001 * torque**2)
        self.speed = (self.speed + 0.75 * self.angle.sin() + 0.15 * torque).clamp(-8, 8)
        self.angle = self.angle + 0.05 * self.speed
        self.clock = self.clock + 1
        return reward, self.clock >= TIME_LIMIT


class VectorPendulums(gym.vector.VectorEnv):
    """As a gymnasium vector env that speaks tensors."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012
    single_observation_space = spaces.Box(-8, 8, (3,))
    single_action_space = spaces.Box(-2, 2, (1,))

    def __init__(self, num_envs):
        self.num_envs = num_envs
        self.pendulums = Pendulums(num_envs)

    def reset(self, *, seed=None, options=None):
        return self.pendulums.observe(), {}

    def step(self, action):
        reward, truncated = self.pendulums.advance(action)
        final = self.pendulums.observe()
        self.pendulums.restart(truncated, self.pendulums.clock)
        return self.pendulums.observe(), reward, torch.zeros_like(truncated), truncated, {"final_obs": final}


class TorchRLPendulums(EnvBase):
    def __init__(self, num_envs):
        super().__init__(batch_size=[num_envs])
        self.pendulums = Pendulums(num_envs)
        self.observation_spec = Composite(observation=Bounded(-8, 8, (num_envs, 3)), shape=[num_envs])
        self.action_spec = Bounded(-2, 2, (num_envs, 1))
        self.reward_spec = Unbounded((num_envs, 1))
        flags = {name: Categorical(2, (num_envs, 1), dtype=torch.bool) for name in ("done", "terminated", "truncated")}
        self.done_spec = Composite(flags, shape=[num_envs])

    def _set_seed(self, seed):
        pass

    def _reset(self, data):
        if data is not None and "_reset" in data:
            self.pendulums.restart(data["_reset"][:, 0], self.pendulums.clock)
        return TensorDict(observation=self.pendulums.observe(), batch_size=self.batch_size)

    def _step(self, data):
        reward, truncated = self.pendulums.advance(data["action"])
        truncated = truncated[:, None]
        flags = {"done": truncated, "truncated": truncated.clone(), "terminated": torch.zeros_like(truncated)}
        return TensorDict(
            {"observation": self.pendulums.observe(), "reward": reward[:, None], **flags}, self.batch_size
        )


def by_hand(step, observation, policy, steps):
    """Yield batches. `step` returns the next observation, the final one, the reward and the two flags."""
    network = policy.acting_network()
    mlp = network.mlp
    while True:
        rows = []
        with torch.inference_mode():
            scale = network.head.scale()
            for _ in range(steps):
                loc = mlp(observation)
                noise = torch.randn_like(loc)
                action = loc + scale * noise
                log_prob = (-0.5 * noise**2 - scale.log() - 0.5 * math.log(2 * math.pi)).sum(-1)
                following, *results = step(action)
                rows.append((observation, action, log_prob, *results))
                observation = following
            batch = [torch.stack(column) for column in zip(*rows, strict=True)]
        yield batch


def vector_by_hand(members, policy, steps):
    env = VectorPendulums(members)

    def step(action):
        observation, reward, terminated, truncated, infos = env.step(action)
        return observation, infos["final_obs"], reward, terminated, truncated

    return by_hand(step, env.reset()[0], policy, steps)


def torchrl_by_hand(members, policy, steps):
    env = TorchRLPendulums(members)
    current = env.reset()

    def step(action):
        nonlocal current
        stepped, current = env.step_and_maybe_reset(current.set("action", action))
        after = stepped["next"]
        return current["observation"], after["observation"], after["reward"], after["terminated"], after["truncated"]

    return by_hand(step, current["observation"], policy, steps)


def contestants(members, steps):
    def rollspec(env_class):
        recipe = EnvRecipe(env_class, batched=True)
        size = {"num_envs": members, "frames_per_batch": members * steps}
        return MultiSyncCollector(recipe, policy_factory=actor_critic, num_workers=0, seed=0, **size)

    ours = rollspec(VectorPendulums)
    ours_on_torchrl = rollspec(TorchRLPendulums)
    policy = ours.policy
    theirs = Collector(TorchRLPendulums(members), ours_on_torchrl.policy, frames_per_batch=members * steps)
    return {
        "vector env, by hand": vector_by_hand(members, policy, steps),
        "vector env, rollspec": iter(ours),
        "TorchRL env, by hand": torchrl_by_hand(members, policy, steps),
        "TorchRL env, rollspec": iter(ours_on_torchrl),
        "TorchRL env, TorchRL's Collector": iter(theirs),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    torch.set_num_threads(1)

    batches = contestants(args.members, args.steps)
    seconds = {name: [] for name in batches}
    for _ in range(1 + args.rounds):
        for name, source in batches.items():
            start = time.process_time()
            next(source)
            seconds[name].append(time.process_time() - start)
    for name, (_, *times) in seconds.items():
        print(f"{name:34} {args.members * args.steps / statistics.median(times):12,.0f} frames/s")


if __name__ == "__main__":
    main()
