"""SAC as a TorchRL script has it, with workers that fill the replay buffer in the background."""

import time

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymEnv
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

from rollspec.compat import Collector


def make_env():
    return GymEnv("Pendulum-v1")


torch.manual_seed(0)
network = torch.nn.Sequential(MLP(3, 2, num_cells=[32]), NormalParamExtractor())
actor = ProbabilisticActor(
    TensorDictModule(network, ["observation"], ["loc", "scale"]),
    ["loc", "scale"],
    spec=make_env().action_spec,
    distribution_class=TanhNormal,
    distribution_kwargs={"low": -2.0, "high": 2.0},
)
loss = SACLoss(actor, ValueOperator(MLP(4, 1, num_cells=[32]), ["observation", "action"]))
optimizer, targets = torch.optim.Adam(loss.parameters(), 1e-2), SoftUpdate(loss, tau=0.05)
buffer = ReplayBuffer(storage=LazyTensorStorage(100_000), batch_size=128)

options = {"frames_per_batch": 50, "init_random_frames": 100, "track_policy_version": True}
collector = Collector(make_env, actor, num_collectors=1, replay_buffer=buffer, **options)
collector.set_seed(0)
collector.start()
while buffer.write_count < 200:
    time.sleep(0.01)
for _ in range(5):
    for _ in range(10):
        losses = loss(buffer.sample())
        (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_alpha"]).backward()
        optimizer.step()
        optimizer.zero_grad()
        targets.step()
    collector.update_policy_weights_()
    print("newest policy version in the buffer:", buffer[:]["next", "policy_version"].max().item())
collector.async_shutdown()
