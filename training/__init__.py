"""Algorithms on TorchRL's losses, the loop that they share, and the run folder."""

from .dqn import DQN
from .export import export_policy
from .loop import train
from .loss_step import LossStep
from .ppo import PPO
from .run import load_policy
from .sac import SAC
from .self_play import SelfPlay
from .session import Progress

__all__ = ["DQN", "PPO", "SAC", "LossStep", "Progress", "SelfPlay", "export_policy", "load_policy", "train"]
