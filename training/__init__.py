"""Algorithms on TorchRL's losses, the loop that they share, and the run folder.

Start at `trainer.py`, which has the loop. `building.py` makes its parts from the arguments of `train`.

Each sub-package imports only those before it here: `ranks/` (several processes as one run), `compiled/` (one quick step
on a loss), `algorithms/`, `runs/` (the run folder), `tracking/` (what a run reports) and `callbacks/`.
"""

from .algorithms.base import Algorithm
from .algorithms.buffers.hindsight_buffer import HindsightBuffer
from .algorithms.buffers.prioritized_buffer import PrioritizedBuffer
from .algorithms.buffers.replay_buffer import ReplayBuffer
from .algorithms.dqn import DQN
from .algorithms.off_policy import OffPolicyAlgorithm
from .algorithms.ppo import PPO
from .algorithms.sac import SAC
from .algorithms.td3 import TD3
from .building import train
from .callbacks.base import Callback, Progress
from .callbacks.self_play import SelfPlay
from .compiled.loss_step import LossStep
from .export import export_policy
from .ranks.ranks import Ranks
from .runs.stored_policy import load_policy

__all__ = [
    "DQN",
    "PPO",
    "SAC",
    "TD3",
    "Algorithm",
    "Callback",
    "HindsightBuffer",
    "LossStep",
    "OffPolicyAlgorithm",
    "PrioritizedBuffer",
    "Progress",
    "Ranks",
    "ReplayBuffer",
    "SelfPlay",
    "export_policy",
    "load_policy",
    "train",
]
