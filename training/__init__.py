"""Algorithms on TorchRL's losses, the loop that they share, and the run folder."""

from .dqn import DQN
from .loop import Progress, train
from .ppo import PPO
from .run import load_policy
from .sac import SAC

__all__ = ["DQN", "PPO", "SAC", "Progress", "load_policy", "train"]
