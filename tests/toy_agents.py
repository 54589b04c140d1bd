"""Tiny PettingZoo envs. No torch here: workers import this module."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv
from toy_envs import box


class Shifts(ParallelEnv):
    """Each agent works from one step to another, counts the steps, and is paid its action.

    `red_0` is truncated, the other reds are terminated, and `blue` has a mask and other spaces.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 100}  # noqa: RUF012

    def __init__(self, late=True, fault=None, render_mode=None):
        self.hours = {"red_0": (0, 2), "red_1": (0, 4), "red_2": (2 * late, 5), "blue": (0, 6)}
        self.possible_agents, self.fault, self.render_mode = list(self.hours), fault, render_mode
        self.np_random = np.random.default_rng()

    def observation_space(self, agent):
        return spaces.Dict(x=box(3), action_mask=spaces.MultiBinary(4)) if agent == "blue" else box(2)

    def action_space(self, agent):
        return spaces.Discrete(4 if agent == "blue" else 2)

    def observe(self, agent):
        noise = self.np_random.normal()
        if agent != "blue":
            return np.float32([self.t, noise])
        self.legal = np.int8(np.arange(4) % 2 == self.t % 2)
        return {"x": np.float32([self.t, noise, 1]), "action_mask": self.legal}

    def state(self):
        return np.float32([self.t, len(self.agents)])

    def render(self):
        return np.full((16, 16, 3), 40 * self.t, np.uint8)

    def reset(self, seed=None, options=None):
        self.np_random = self.np_random if seed is None else np.random.default_rng(seed)
        self.t, self.agents = 0, [agent for agent, (start, _) in self.hours.items() if not start]
        return {agent: self.observe(agent) for agent in self.agents}, {agent: {} for agent in self.agents}

    def step(self, actions):
        assert self.legal[actions["blue"]] and (not self.hours["red_2"][0] or set(actions) == set(self.agents))
        self.t += 1
        seen = [agent for agent, (start, end) in self.hours.items() if start <= self.t <= end]
        self.agents = [agent for agent in seen if self.t < self.hours[agent][1]]
        result = (
            {agent: self.observe(agent) for agent in seen},
            {agent: float(actions.get(agent, 0)) for agent in seen},
            {agent: agent not in self.agents and agent != "red_0" for agent in seen},
            {agent: agent not in self.agents and agent == "red_0" for agent in seen},
            {agent: {} for agent in seen},
        )
        if self.fault and self.t == 3:
            FAULTS[self.fault](self, *result)
        return result


FAULTS = {
    "observations lack": lambda env, observations, *_: observations.pop("red_1"),
    "rewards lack": lambda env, _, rewards, *__: rewards.pop("red_1"),
    "shape": lambda env, observations, *_: observations.update(red_1=np.zeros(5)),
    "NaN": lambda env, observations, *_: observations["red_1"].fill(np.nan),
    "finite": lambda env, _, rewards, *__: rewards.update(red_1=np.inf),
    "still among": lambda env, _, __, terminations, *___: terminations.update(red_1=True),
    "neither": lambda env, *_: env.agents.remove("red_1"),
    "possible_agents": lambda env, *_: env.agents.append("red_10"),
}


class Unlike(Shifts):
    """Its reds differ, and their masks are in their infos."""

    def __init__(self):
        self.possible_agents = self.agents = ["red_0", "red_1"]

    def action_space(self, agent):
        return spaces.Discrete(3, start=5) if agent == "red_0" else spaces.Box(-0.1, 0.1, (1,), np.float64)

    state = ParallelEnv.state

    def reset(self, seed=None, options=None):
        return dict.fromkeys(self.agents, np.zeros(2)), {"red_0": {"action_mask": np.int8([0, 0, 1])}, "red_1": {}}

    def step(self, actions):
        assert actions["red_0"] == 7 and self.action_space("red_1").contains(actions["red_1"])
        (observations, infos), never = self.reset(), dict.fromkeys(self.agents, False)
        return observations, dict.fromkeys(self.agents, 0), never, never, infos


class Team(ParallelEnv):
    """Any number of agents that are alike."""

    metadata = {}  # noqa: RUF012

    def __init__(self, size=2, options=2):
        self.possible_agents, self.options = [f"agent_{index}" for index in range(size)], options

    def observation_space(self, agent):
        return box(2)

    def action_space(self, agent):
        return spaces.Discrete(self.options)

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, list(self.possible_agents)
        return dict.fromkeys(self.agents, np.zeros(2)), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.t += 1
        everyone = self.agents
        self.agents = everyone if self.t < 3 else []
        observations = {agent: np.float32([self.t, actions[agent]]) for agent in everyone}
        rewards = {agent: float(actions[agent]) for agent in everyone}
        ended = dict.fromkeys(everyone, not self.agents)
        return observations, rewards, ended, dict.fromkeys(everyone, False), {agent: {} for agent in everyone}
