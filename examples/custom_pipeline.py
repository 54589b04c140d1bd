"""A training loop of your own: the collector first, then its policy, then any TorchRL loss."""

import torch
from torchrl.objectives import A2CLoss
from torchrl.objectives.value import GAE

from rollspec.collectors import MultiSyncCollector, evaluate
from rollspec.policies import actor_critic

with MultiSyncCollector("CartPole-v1", num_envs=16, frames_per_batch=256, total_frames=30_000, seed=0) as collector:
    torch.manual_seed(0)
    policy = actor_critic(collector.specs)
    collector.set_policy(policy)
    advantage = GAE(gamma=0.98, lmbda=0.95, value_network=policy.critic, average_gae=True)
    loss = A2CLoss(policy.actor, policy.critic, entropy_bonus=False)
    optimizer = torch.optim.Adam(loss.parameters(), 3e-3)
    for batch in collector:  # each batch uses the weights that the last step trained
        losses = loss(advantage(batch))
        optimizer.zero_grad()
        (losses["loss_objective"] + losses["loss_critic"]).backward()
        optimizer.step()

print("mean return:", evaluate("CartPole-v1", policy, episodes=20).returns.mean())
