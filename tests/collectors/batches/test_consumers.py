"""Unmodified TorchRL takes our batches."""

from functools import partial

import pytest
import torch
from support import acts, collect, make, take
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl import data, modules, objectives
from torchrl.collectors import Collector
from torchrl.collectors.utils import split_trajectories
from torchrl.envs import GymEnv, InitTracker, TransformedEnv
from torchrl.objectives.value import GAE
from torchrl.trainers.algorithms import PPOTrainer
from toy_envs import Counter

from rollspec.collectors import evaluate
from rollspec.common.seeds import SeedPurpose, derive_seed
from rollspec.policies import actor_critic, q_network, soft_actor_critic


def test_the_value_target_bootstraps_only_when_truncated(mode):
    batch = collect([partial(Counter, 2, truncate) for truncate in (True, False)], steps=2, **mode)
    GAE(gamma=0.5, lmbda=1.0, value_network=acts(lambda x: x * 0 + 10, out_keys=["state_value"]))(batch)
    torch.testing.assert_close(batch["value_target"][..., 0], torch.tensor([[4.0, 6.0], [1.5, 1.0]]))


def assert_trains(loss, batch, policy):
    outputs = loss(batch)
    sum(value for key, value in outputs.items() if key.startswith("loss")).backward()
    gradients = [parameter.grad for parameter in policy.parameters()]
    assert all(gradient is not None and gradient.isfinite().all() and gradient.any() for gradient in gradients)
    return outputs


@pytest.mark.parametrize("kind", [objectives.ClipPPOLoss, objectives.KLPENPPOLoss, objectives.A2CLoss])
@pytest.mark.parametrize(("env", "options"), [("Taxi-v4", {}), ("Pendulum-v1", {"recurrent": "lstm"})])
def test_on_policy_losses(mode, kind, env, options):
    with make(env, policy_factory=partial(actor_critic, **options), **mode) as collector:
        policy, batch = collector.policy, take(collector)
    GAE(gamma=0.9, lmbda=0.9, value_network=policy.critic)(batch)
    outputs = assert_trains(kind(policy.actor, policy.critic), batch, policy)
    assert abs(outputs.get("kl_approx", 0)) < 1e-5


def replayed(batch):
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(100), batch_size=16)
    buffer.extend(batch.reshape(-1))
    return buffer.sample()


def test_dqn_and_sac_losses(mode):
    with make("Taxi-v4", policy_factory=q_network, **mode) as collector:
        objectives.SoftUpdate(loss := objectives.DQNLoss(collector.policy.qvalue, action_space="categorical"), tau=0.1)
        assert_trains(loss, replayed(take(collector)), collector.policy)
    with make("Pendulum-v1", policy_factory=soft_actor_critic, **mode) as collector:
        policy = collector.policy
        loss = objectives.SACLoss(policy.actor, policy.qvalues, action_spec=collector.specs.action_spec)
        objectives.SoftUpdate(loss, tau=0.1)
        assert_trains(loss, replayed(take(collector)), policy)


def test_td3_loss(mode):
    actor = TensorDictModule(nn.Sequential(nn.Linear(3, 1), nn.Tanh()), ["observation"], ["action"])
    qvalue = modules.ValueOperator(modules.MLP(4, 1, num_cells=[8]), ["observation", "action"])
    with make("Pendulum-v1", actor, **mode) as collector:
        objectives.SoftUpdate(
            loss := objectives.TD3Loss(actor, qvalue, action_spec=collector.specs.action_spec), tau=0.1
        )
        assert_trains(loss, replayed(take(collector)), actor)


def test_slices_are_consecutive_steps_of_one_episode(mode):
    sampler = data.SliceSampler(slice_len=3, traj_key=("collector", "traj_ids"))
    buffer = data.ReplayBuffer(
        storage=data.LazyTensorStorage(300, ndim=2), sampler=sampler, batch_size=600, dim_extend=1
    )
    with make([partial(Counter, length) for length in (2, 5, 30)], steps=7, **mode) as collector:
        for _ in range(5):
            buffer.extend(take(collector))
    assert (buffer.sample()["observation"].view(200, 3).diff() == 1).all()


def test_split_trajectories(mode):
    split = split_trajectories(collect([partial(Counter, 2), partial(Counter, 5)], steps=6, **mode), prefix="collector")
    assert split["collector", "mask"].sum(1).tolist() == [2, 2, 2, 5, 1]


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_torchrls_ppo_trainer_trains_with_our_collector():
    torch.manual_seed(0)
    with make(
        "CartPole-v1", policy_factory=actor_critic, num_envs=8, steps=64, total_frames=8192, num_workers=2
    ) as collector:
        policy = collector.policy
        loss = objectives.ClipPPOLoss(policy.actor, policy.critic)
        buffer = data.TensorDictReplayBuffer(
            storage=data.LazyTensorStorage(512), sampler=data.SamplerWithoutReplacement(), batch_size=128
        )
        trainer = PPOTrainer(
            collector=collector,
            total_frames=8192,
            frame_skip=1,
            optim_steps_per_batch=4,
            loss_module=loss,
            optimizer=torch.optim.Adam(loss.parameters(), 2e-3),
            replay_buffer=buffer,
            seed=0,
            progress_bar=False,
        )
        trainer.train()
    assert evaluate("CartPole-v1", policy, episodes=20, greedy=False).returns.mean() > 60  # random play gets 22


def test_our_batch_equals_that_of_torchrls_own_collector(mode):
    policy = acts(lambda x: (x[..., 0] > 0).long())
    ours = collect("CartPole-v1", policy, batches=2, steps=20, **mode)
    for index in range(3):
        env = TransformedEnv(GymEnv("CartPole-v1", categorical_action_encoding=True), InitTracker())
        collector = Collector(env, policy, frames_per_batch=20, total_frames=40, trust_policy=True)
        # TorchRL's seeding spends a reset of its own, so the first episode is started here.
        start = env.base_env._env.reset(seed=derive_seed(0, SeedPurpose.ENV, index, 0))[0]
        collector._carrier["observation"] = torch.tensor(start)
        theirs = torch.cat(list(collector))
        assert set(theirs.keys(True, True)) == set(ours.keys(True, True))
        for key, value in theirs.exclude("collector").items(True, True):
            torch.testing.assert_close(ours[index][key], value, rtol=0, atol=0, msg=str(key))
        assert torch.equal(*(side["collector", "traj_ids"].diff() != 0 for side in (ours[index], theirs)))


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_a_loss_can_be_trained_on_a_batch_of_one_step(env, mode):
    with make(env, policy_factory=partial(actor_critic, recurrent="gru"), steps=1, **mode) as collector:
        batch = take(collector)
        assert not any(value.is_inference() for value in batch.values(True, True))
        collector.policy.actor.get_dist(batch).log_prob(batch["action"]).sum().backward()
