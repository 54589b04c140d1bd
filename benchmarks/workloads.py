"""The envs and networks that every contestant runs."""

from dataclasses import dataclass

import gymnasium as gym

STEPS = 128


def make_cartpole():
    return gym.make("CartPole-v1", disable_env_checker=True)


def make_halfcheetah():
    return gym.make("HalfCheetah-v5", disable_env_checker=True)


def make_pong():
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = gym.make("ALE/Pong-v5", frameskip=1, repeat_action_probability=0.0, disable_env_checker=True)
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env), 4)


def make_simple_spread():
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env()


@dataclass(frozen=True)
class Workload:
    make: object
    num_envs: int
    envpool_id: str
    inputs: int  # 0 for images
    outputs: int
    continuous: bool = False


WORKLOADS = {
    "CartPole": Workload(make_cartpole, 64, "CartPole-v1", 4, 2),
    "HalfCheetah": Workload(make_halfcheetah, 32, "HalfCheetah-v5", 17, 6, continuous=True),
    "Pong": Workload(make_pong, 16, "Pong-v5", 0, 6),
}
TEAMS = {"simple_spread": Workload(make_simple_spread, 8, "", 18, 5)}


def vector_env(workload, num_envs, kind=gym.vector.SyncVectorEnv):
    return kind([workload.make] * num_envs, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
