"""DQN as a TorchRL script has it, with memory if it is given `--recurrent`."""

import sys

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from torchrl.envs import GymEnv, InitTracker, TransformedEnv
from torchrl.modules import MLP, EGreedyModule, GRUModule, QValueModule, set_recurrent_mode
from torchrl.objectives import DQNLoss, SoftUpdate

from rollspec.compat import Collector

torch.manual_seed(0)
recurrent = "--recurrent" in sys.argv
env = TransformedEnv(GymEnv("CartPole-v1"), InitTracker())
env.set_seed(0)
layers = [TensorDictModule(MLP(out_features=16, num_cells=[16]), ["observation"], ["features"])]
if recurrent:
    layers.append(GRUModule(16, 16, in_key="features", out_key="features"))
    env.append_transform(layers[-1].make_tensordict_primer())
layers.append(TensorDictModule(torch.nn.Linear(16, 2), ["features"], ["action_value"]))
policy = TensorDictSequential(*layers, QValueModule(spec=env.action_spec))
greedy = EGreedyModule(env.action_spec, annealing_num_steps=1000)

options = {"frames_per_batch": 100, "total_frames": 600, "init_random_frames": 100, "max_frames_per_traj": 200}
collector = Collector(env, TensorDictSequential(policy, greedy), **options)
loss = DQNLoss(policy, action_space=env.action_spec, delay_value=True)
optimizer, targets = torch.optim.Adam(loss.parameters(), 3e-3), SoftUpdate(loss, tau=0.2)
sampler = (
    {"sampler": SliceSampler(slice_len=4, traj_key=("collector", "traj_ids"), strict_length=False)} if recurrent else {}
)
buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(10_000), batch_size=64, **sampler)
for batch in collector:
    buffer.extend(batch)
    greedy.step(batch.numel())
    for _ in range(10):
        with set_recurrent_mode(recurrent):
            loss(buffer.sample())["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        targets.step()
    print("mean value:", batch["chosen_action_value"].mean().item())
collector.shutdown()
