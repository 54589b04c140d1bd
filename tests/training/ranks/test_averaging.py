"""Two ranks on halves of some data arrive where one process does on all of it."""

from functools import partial

import pytest
import torch
from launching import on_ranks
from support import collect, make
from tensordict import TensorDict

from rollspec.common.weights import weights_of
from rollspec.policies import actor_critic, q_network
from rollspec.policies.networks.normalizer import Normalizer
from rollspec.training import DQN, PPO, LossStep
from rollspec.training.ranks.averaging import pooling_statistics
from rollspec.training.ranks.ranks import joined_ranks, learning_with


class Branching(torch.nn.Module):
    """Only rows with a flag use `rare`, and none uses `unused`."""

    def __init__(self):
        super().__init__()
        self.common, self.rare, self.unused = (torch.nn.Parameter(torch.ones(2)) for _ in range(3))

    def forward(self, data):
        loss = (data["x"] * self.common).square().mean()
        if data["flag"].any():
            loss = loss + (data["flag"] * self.rare).square().mean()
        return TensorDict(loss=loss)


def learn_from_shares(rank):
    """The optimiser is SGD, since Adam would hide a gradient of the wrong size. Both clip."""
    results = {}
    with joined_ranks() as ranks, learning_with(ranks):

        def share(data):
            return data.chunk(ranks.world_size)[rank]

        for compile in (False, True):
            with make("toy_envs:Walk", policy_factory=actor_critic, num_envs=4, num_workers=0) as collector:
                policy, batch = collector.policy, collector.next()
                ppo = PPO(policy, collector.specs, lr=0.1, epochs=4, normalize_rewards=True, compile=compile)
            ppo.optimizer = torch.optim.SGD(ppo.loss.parameters(), lr=0.1)
            metrics = ppo.update(share(batch), 0)
            results[f"ppo {compile}"] = {**weights_of(policy), "loss": torch.tensor(metrics["loss_critic"])}

        with make("toy_envs:Walk", policy_factory=q_network, num_envs=4, num_workers=0) as collector:
            dqn = DQN(collector.policy, collector.specs, lr=0.1, max_grad_norm=0.1)
            dqn.optimizer = torch.optim.SGD(dqn.loss.parameters(), lr=0.1)
            dqn.optimize(share(collector.next().reshape(-1)))
            results["dqn"] = weights_of(collector.policy)

        loss = Branching()
        step = LossStep(loss, torch.optim.SGD(loss.parameters(), lr=0.1, weight_decay=0.5), compile=False)
        step(share(TensorDict(x=torch.arange(8.0).view(4, 2), flag=torch.eye(4)[:, :1], batch_size=[4])))
        results["branching"] = weights_of(loss)

        normalizer = Normalizer(3)
        normalizer.output_zeros_until_updated()
        for rows in torch.randn(3, 6, 3, generator=torch.Generator().manual_seed(0)):
            with pooling_statistics(ranks, [normalizer]):
                normalizer.update(share(rows * torch.tensor([1e-3, 1, 0]) + torch.tensor([0, 100, 7])))
        results["normalizer"] = weights_of(normalizer)
    return {name: {key: value.detach() for key, value in weights.items()} for name, weights in results.items()}


@pytest.mark.slow
def test_two_ranks_on_halves_of_a_minibatch_give_one_ranks_update():
    first, second = on_ranks(learn_from_shares)
    alone = learn_from_shares(0)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, alone, rtol=1e-4, atol=1e-6)
    assert first["branching"]["unused"].tolist() == [1, 1] != first["branching"]["rare"].tolist()
    assert first["normalizer"]["variance"][2] == 0


@pytest.mark.parametrize(
    "options",
    [{"num_workers": 0}, {"num_workers": 2, "inference": "central"}, {"num_workers": 2}, {"overlap": True}],
    ids=str,
)
def test_a_ranks_envs_are_the_same_rows_of_the_whole(options):
    whole = collect("toy_envs:Walk", num_envs=4, num_workers=0, batches=2)
    second_half = partial(collect, "toy_envs:Walk", num_envs=4, rank=1, world_size=2, batches=2)
    assert (second_half(**options) == whole[2:]).all()


def test_a_command_takes_indices_of_the_whole_and_leaves_other_ranks_envs_alone():
    with make("toy_envs:Walk", num_envs=4, steps=15, num_workers=0, rank=1, world_size=2) as collector:
        collector.set_env_attr("drift", 1.0, indices=[0, 3])
        assert collector.get_env_attr("drift") == [0.0, 1.0]
        collector.next()
        assert collector.stats()["frames"] == collector.frames_per_batch == 60
        assert {episode.env_index for episode in collector.episodes} == set(collector.env_indices) == {2, 3}


def test_a_ranks_default_workers_are_its_share_of_the_hosts_cores(monkeypatch):
    for name in ("RANK", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.setenv(name, "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr("rollspec.common.machine.usable_cores", lambda: 8)
    with make("toy_envs:Walk", num_envs=16, rank=0, world_size=4) as collector:
        assert collector.num_workers == 2
