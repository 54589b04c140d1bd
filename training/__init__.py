"""Algorithms on TorchRL's losses, the loop that they share, and the run folder."""

from .algorithms.dqn import DQN
from .algorithms.ppo import PPO
from .algorithms.sac import SAC
from .callbacks.self_play import SelfPlay
from .compiled.loss_step import LossStep
from .export import export_policy
from .loop import train
from .runs.stored_policy import load_policy
from .trainer import Progress

__all__ = ["DQN", "PPO", "SAC", "LossStep", "Progress", "SelfPlay", "export_policy", "load_policy", "train"]
