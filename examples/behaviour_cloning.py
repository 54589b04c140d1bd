"""Learn to act as a dataset's player did, and evaluate the result.

rollspec collect RUN --episodes 20 -o data/cartpole-v0
python examples/behaviour_cloning.py data/cartpole-v0
"""

import sys
from pathlib import Path

import minari
import numpy as np
import torch
from tensordict import TensorDict

from rollspec.collectors import evaluate
from rollspec.policies import actor_critic
from rollspec.specs import EnvSpecs

dataset = minari.MinariDataset(Path(sys.argv[1], "data"))
steps = TensorDict(
    observation=np.concatenate([episode.observations[:-1] for episode in dataset]),
    action=np.concatenate([episode.actions for episode in dataset]),
    batch_size=[dataset.total_steps],
)
torch.manual_seed(0)
policy = actor_critic(EnvSpecs(dataset.observation_space, dataset.action_space), normalize_observations=True)
policy.update_normalization(steps)
optimizer = torch.optim.Adam(policy.actor.parameters(), 3e-3)
for _ in range(300):
    minibatch = steps[torch.randint(len(steps), [256])]
    loss = -policy.actor.get_dist(minibatch).log_prob(minibatch["action"]).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("the dataset's mean return:", np.mean([episode.rewards.sum() for episode in dataset]))
print("the clone's:", evaluate(dataset.recover_environment, policy, episodes=10).returns.mean())
