"""PPO as a TorchRL script has it. Only the import of `Collector` and `ParallelEnv` is rollspec's."""

import torch
from tensordict.nn import TensorDictModule
from torchrl.data import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement
from torchrl.envs import Compose, GymEnv, RewardSum, StepCounter, TransformedEnv
from torchrl.modules import MLP, OneHotCategorical, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from rollspec.compat import Collector, ParallelEnv

torch.manual_seed(0)
env = TransformedEnv(ParallelEnv(8, lambda: GymEnv("CartPole-v1")), Compose(StepCounter(), RewardSum()))
env.set_seed(0)
logits = TensorDictModule(MLP(4, 2, num_cells=[32]), ["observation"], ["logits"])
actor = ProbabilisticActor(
    logits, ["logits"], spec=env.full_action_spec_unbatched, distribution_class=OneHotCategorical, return_log_prob=True
)
critic = ValueOperator(MLP(4, 1, num_cells=[32]), ["observation"])
gae, loss = GAE(gamma=0.95, lmbda=0.9, value_network=critic, average_gae=True), ClipPPOLoss(actor, critic)
optimizer = torch.optim.Adam(loss.parameters(), 1e-2)
minibatches = ReplayBuffer(storage=LazyTensorStorage(512), sampler=SamplerWithoutReplacement(), batch_size=256)

collector = Collector(env, actor, frames_per_batch=512, total_frames=6144, storing_device="cpu")
for batch in collector:
    with torch.no_grad():
        minibatches.extend(gae(batch).reshape(-1))
    for minibatch in (minibatch for _ in range(4) for minibatch in minibatches):
        losses = loss(minibatch)
        (losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]).backward()
        optimizer.step()
        optimizer.zero_grad()
    collector.update_policy_weights_()
    print("mean age of an episode:", batch["next", "step_count"].float().mean().item())
collector.shutdown()
