import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from support import make, run, take
from tensordict import TensorDict
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.objectives import SoftUpdate

import rollspec
from rollspec.common.weights import weights_of
from rollspec.policies import deterministic_actor_critic, soft_actor_critic
from rollspec.specs import EnvSpecs
from rollspec.training import SAC, TD3

small_policy = partial(deterministic_actor_critic, hidden_sizes=[4])
SPECS = EnvSpecs(toy_envs.box(1), gym.spaces.Box(np.float32([0, -1]), np.float32([20, 1])))


def test_the_policy_explores_in_proportion_to_the_box_and_its_actor_never_does():
    policy = deterministic_actor_critic(SPECS, hidden_sizes=[], exploration_noise=0.2)
    last = policy.network.mlp.layers[-1]
    last.weight.data.zero_(), last.bias.data.copy_(torch.tensor([0, 99]))
    data = TensorDict(observation=torch.zeros(2000, 1), batch_size=[2000])
    with set_exploration_type(ExplorationType.RANDOM):
        actions = policy(data.copy())["action"]
        assert policy.actor(data.copy())["action"].unique(dim=0).tolist() == [[10, 1]]
    assert actions[:, 0].std().item() == pytest.approx(2, rel=0.05) and actions[:, 1].max() == 1
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        assert policy(data)["action"].unique(dim=0).tolist() == [[10, 1]]


def test_the_targets_noise_is_in_proportion_to_the_box():
    loss = TD3(small_policy(SPECS), SPECS, target_noise=0.25, buffer_size=1).loss
    assert loss.policy_noise.tolist() == [2.5, 0.25] and loss.noise_clip.tolist() == [5, 0.5]


def test_its_traced_updates_are_those_of_a_plain_loop_with_two_optimisers():
    with make("Pendulum-v1", policy_factory=small_policy, num_workers=0) as collector:
        batch = take(collector)
        torch.manual_seed(0)
        policies = [small_policy(collector.specs)]
        policies.append(copy.deepcopy(policies[0]))
        td3, other = (TD3(policy, collector.specs, tau=0.25, policy_delay=3, lr=0.01) for policy in policies)
    td3.replay_buffer.add(batch)
    minibatches = list(td3.replay_buffer.sample(9, 16, gamma=0.99))

    torch.manual_seed(1)
    for minibatch in minibatches:
        td3.num_updates += 1
        td3.gradient_step(minibatch, td3.settings)
    assert td3.step.traced

    torch.manual_seed(1)
    loss = other.loss
    actor, critics = (
        torch.optim.Adam([each for each in part.values(True, True) if each.requires_grad], lr=0.01)
        for part in (loss.actor_network_params, loss.qvalue_network_params)
    )
    targets = SoftUpdate(loss, tau=0.25)
    for count, minibatch in enumerate(minibatches, start=1):
        losses = loss(TensorDict(minibatch, [16]))
        loss.zero_grad()
        (losses["loss_actor"] + losses["loss_qvalue"]).backward()
        critics.step()
        if count % 3 == 0:
            actor.step(), targets.step()
    torch.testing.assert_close(weights_of(td3.loss), weights_of(loss))


@pytest.mark.slow
def test_its_policy_is_loaded_and_exported_without_its_noise():
    run(
        env="Pendulum-v1",
        factory=small_policy,
        algorithm=TD3,
        batches=1,
        evaluation={"episodes": 0, "final_episodes": 0},
    )
    loaded = rollspec.load("run")
    loaded.export("policy.pt2")
    observation = torch.randn(1, 3)
    expected = loaded.policy.actor(TensorDict(observation=observation, batch_size=[1]))["action"].item()
    assert loaded.act(observation[0].numpy()).item() == pytest.approx(expected, abs=1e-6)
    exported = torch.export.load("policy.pt2").module()(observation)
    assert torch.utils._pytree.tree_leaves(exported)[0].item() == pytest.approx(expected, abs=1e-6)


def test_a_run_that_starts_from_another_takes_its_critics():
    options = {"env": "Pendulum-v1", "factory": small_policy, "batches": 1}
    options["evaluation"] = {"episodes": 0, "final_episodes": 0}
    run("first", algorithm=partial(TD3, learning_starts=0, updates_per_frame=0.1, compile=False), **options)
    run("second", algorithm=TD3, init_from="first", **options)
    first, second = (torch.load(f"{name}/checkpoints/{32:012}.pt")["algorithm"]["loss"] for name in ("first", "second"))
    critics = [name for name in first if "qvalue" in name]
    assert critics and all((first[name] == second[name]).all() for name in critics)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: TD3(soft_actor_critic(SPECS), SPECS), "TD3 needs a deterministic actor"),
        (lambda: SAC(small_policy(SPECS), SPECS), "SAC needs a stochastic actor"),
        (lambda: small_policy(EnvSpecs(toy_envs.box(1), gym.spaces.Discrete(2))), "TD3 needs a bounded vector"),
        (lambda: small_policy(SPECS, exploration_noise=-1), "exploration_noise must be"),
    ],
)
def test_a_mismatch_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
