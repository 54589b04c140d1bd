"""Soft actor-critic for discrete actions, which rollspec does not ship: python examples/discrete_sac.py

As a subclass it gets the replay buffer, a traced loss, schedules, live tuning, a small best.pt and an exact resume.
"""

import tempfile
from functools import partial

from tensordict.nn import TensorDictModule
from torchrl.modules import MLP
from torchrl.objectives import DiscreteSACLoss

from rollspec.collectors import MultiSyncCollector
from rollspec.policies import actor_critic
from rollspec.training import OffPolicyAlgorithm, train


class DiscreteSAC(OffPolicyAlgorithm):
    def __init__(self, policy, specs, *, lr=3e-3, gamma=0.98, tau=0.05, **options):
        num_actions = specs.action_size()
        network = MLP(specs.observation_size(), num_actions, num_cells=[64, 64])
        loss = DiscreteSACLoss(
            policy.actor,
            TensorDictModule(network, in_keys=["observation"], out_keys=["action_value"]),
            action_space="categorical",
            num_actions=num_actions,
            alpha_init=0.1,
            target_entropy_weight=0.7,
        )
        super().__init__(loss, specs, {"lr": lr, "gamma": gamma, "tau": tau}, **options)

    def gradient_step(self, minibatch, settings):
        self.optimize(minibatch)
        self.update_targets(settings["tau"])


if __name__ == "__main__":
    algorithm = partial(DiscreteSAC, minibatch_size=128, updates_per_frame=0.25, schedules={"lr": "linear"})
    sizes = {"num_envs": 4, "num_workers": 0, "frames_per_batch": 128, "total_frames": 5120}
    with (
        MultiSyncCollector("CartPole-v1", policy_factory=actor_critic, seed=0, **sizes) as collector,
        tempfile.TemporaryDirectory() as folder,
    ):
        evaluation = {"episodes": 4, "final_episodes": 8}
        summary = train(collector, algorithm, folder, evaluation=evaluation, checkpoint_every=2560)
    print("mean return:", summary["eval_return_mean"])
