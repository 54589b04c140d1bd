"""The learner: evaluations, a second core, overlap, and a large network. python benchmarks/learner.py"""

import contextlib
import os
import sys
import time
from functools import partial
from unittest import mock

from arena import ratio, spread
from commands import ROLLSPEC, timed

from rollspec.common.machine import usable_cores


def seconds(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def evaluation(rounds=3):
    """Whole commands with and without them, since work in the background also slows the training beside it."""
    train = [ROLLSPEC, "train", "progress=false"]
    whole, without = timed([train, [*train, "eval.episodes=0", "eval.final_episodes=0", "replays.count=0"]], rounds)
    print(f"Evaluation and replays: {1 - ratio(without, whole):.0%} of {spread(whole, 1)} s")


def second_core():
    """A batch's updates, with the networks and minibatches of `dqn_cartpole`, `sac_pendulum` and `ppo_halfcheetah`."""
    import torch

    from rollspec.collectors import MultiSyncCollector
    from rollspec.policies import actor_critic, q_network, soft_actor_critic
    from rollspec.training import DQN, PPO, SAC

    torch.set_num_threads(1)
    cases = [
        ("CartPole-v1", q_network, 256, partial(DQN, learning_starts=0)),
        ("Pendulum-v1", partial(soft_actor_critic, hidden_sizes=[128, 128]), 100, SAC),
        ("HalfCheetah-v5", partial(actor_critic, normalize_observations=True), 2048, partial(PPO, minibatch_size=128)),
    ]
    for env, factory, frames, algorithm in cases:
        options = {"policy_factory": factory, "num_envs": 4, "num_workers": 0, "frames_per_batch": frames, "seed": 0}
        with MultiSyncCollector(env, **options) as collector:
            batch = collector.next()
            on_one, on_two = (algorithm(factory(collector.specs), collector.specs) for _ in range(2))
        with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):  # It is read when the loss is traced.
            on_one.update(batch, 0)
        on_two.update(batch, 0)
        rounds = [(seconds(on_one.update, batch, 0), seconds(on_two.update, batch, 0)) for _ in range(7)]
        one, two = zip(*rounds, strict=True)
        print(
            f"{type(on_two).__name__} on two cores: {spread(two, 2)} s, {ratio(one, two):.2f} times as fast as on one"
        )


def overlap():
    """One worker, so that each side has a core. PPO gets the epochs that make it as slow as the collection."""
    import torch

    from rollspec.collectors import MultiSyncCollector
    from rollspec.policies import actor_critic
    from rollspec.training import PPO

    torch.set_num_threads(1)
    options = {"policy_factory": actor_critic, "num_envs": 8, "num_workers": 1, "frames_per_batch": 2048, "seed": 0}
    with contextlib.ExitStack() as stack:
        plain, ahead = (
            stack.enter_context(MultiSyncCollector("HalfCheetah-v5", overlap=flag, **options)) for flag in (False, True)
        )
        probe, batch = PPO(plain.policy, plain.specs, minibatch_size=128), plain.next()
        epoch = min(seconds(probe.update, batch, 0) for _ in range(3)) / 10
        epochs = round(min(seconds(plain.next) for _ in range(3)) / epoch)
        learners = {each: PPO(each.policy, each.specs, minibatch_size=128, epochs=epochs) for each in (plain, ahead)}

        def turn(collector):
            learners[collector].update(collector.next(), 0)
            whole = seconds(lambda: [learners[collector].update(collector.next(), 0) for _ in range(3)])
            collector.get_env_attr("frame_skip")  # waits for the batch that was begun ahead
            return whole

        sums, overlapped = zip(*((turn(plain), turn(ahead)) for _ in range(7)), strict=True)
    print(f"With overlap: {ratio(overlapped, sums):.2f} of the sum of collection and learning")


def nature_cnn():
    import ale_py
    import gymnasium as gym
    import stable_baselines3 as sb3
    import torch
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack
    from workloads import make_pong

    from rollspec.collectors import MultiSyncCollector
    from rollspec.policies import actor_critic
    from rollspec.training import PPO

    gym.register_envs(ale_py)
    torch.set_num_threads(usable_cores())
    env = VecFrameStack(make_atari_env("PongNoFrameskip-v4", 4), 4)
    peer = sb3.PPO("CnnPolicy", env, n_steps=128, batch_size=256, n_epochs=4, ent_coef=0.01, device="cpu").learn(512)
    peer.policy.to(memory_format=torch.channels_last)  # As ours is.
    with MultiSyncCollector(make_pong, policy_factory=actor_critic, num_envs=4, frames_per_batch=512) as collector:
        batch, ppo = (
            collector.next(),
            PPO(collector.policy, collector.specs, minibatch_size=256, epochs=4, entropy_coeff=0.01),
        )
    ppo.update(batch, 0)
    ours, theirs = zip(*((seconds(ppo.update, batch, 0), seconds(peer.train)) for _ in range(3)), strict=True)
    print(f"Nature CNN, 4 epochs of 512 frames: {spread(ours, 1)} s, {ratio(theirs, ours):.2f} times Stable-Baselines3")


if __name__ == "__main__":
    for part in (evaluation, second_core, overlap, nature_cnn):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
