"""Each contestant is a generator that collects a batch, and yields its number of frames.

Those of `speed.py` keep observations, actions, log-probabilities, rewards and end flags, except the limit.
"""

import contextlib
import functools
import itertools
import multiprocessing
import time

import gymnasium as gym
import numpy as np
from workloads import STEPS, vector_env


def rollspec(workload, workers, policy="built-in", native=False, steps=STEPS, **options):
    from networks import probabilistic_actor

    from rollspec.collectors import MultiSyncCollector
    from rollspec.policies import actor_critic
    from rollspec.specs import EnvRecipe

    env = EnvRecipe("CartPole-v1", batched=True) if native else workload.make
    given = {"policy_factory": actor_critic} if policy == "built-in" else {"policy": probabilistic_actor(workload)}
    size = {
        "num_envs": workload.num_envs,
        "num_workers": workers,
        "frames_per_batch": workload.num_envs * steps,
    }
    with MultiSyncCollector(env, seed=0, **given, **size, **options) as collector:
        for batch in collector:
            yield batch.numel()


def _torchrl_env(workload, num_envs, native):
    from torchrl.envs import GymWrapper

    env = gym.make_vec("CartPole-v1", num_envs) if native else vector_env(workload, num_envs)
    return GymWrapper(env, categorical_action_encoding=True)


def torchrl(workload, workers, native=False, **options):
    import torch
    from networks import probabilistic_actor
    from torchrl.collectors import MultiSyncCollector

    torch.set_num_threads(1)
    makers = [functools.partial(_torchrl_env, workload, workload.num_envs // workers, native)] * workers
    policy = probabilistic_actor(workload).to(options.get("policy_device", "cpu"))
    collector = MultiSyncCollector(
        makers,
        policy,
        frames_per_batch=workload.num_envs * STEPS,
        cat_results=0,
        trust_policy=True,
        **options,
    )
    try:
        for batch in collector:
            yield batch.numel()
    finally:
        collector.shutdown()


def stable_baselines3(workload, workers, subprocesses=False, threads=1):
    """`collect_rollouts`, which also runs a critic."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    torch.set_num_threads(threads)
    env = (SubprocVecEnv if subprocesses else DummyVecEnv)([workload.make] * workload.num_envs)
    model = PPO("MlpPolicy" if workload.inputs else "CnnPolicy", env, n_steps=STEPS, device="cpu")
    model.policy.to(memory_format=torch.channels_last)
    _, callback = model._setup_learn(10**12)
    try:
        while model.collect_rollouts(model.env, callback, model.rollout_buffer, STEPS):
            yield workload.num_envs * STEPS
    finally:
        env.close()


def _loop(env, workload, threads):
    import torch
    from networks import Network

    torch.set_num_threads(threads)
    network = Network(workload)
    observation, _ = env.reset()
    try:
        while True:
            rows = []
            with torch.inference_mode():
                for _ in range(STEPS):
                    action, log_prob = network.sample(torch.from_numpy(observation))
                    sent = action.numpy().clip(-1, 1) if workload.continuous else action.numpy()
                    following, reward, terminated, truncated, _ = env.step(sent)
                    rows.append((observation, action.numpy(), log_prob.numpy(), reward, terminated, truncated))
                    observation = following
            yield [np.stack(column, 1) for column in zip(*rows, strict=True)][-1].size
    finally:
        env.close()


def gymnasium(workload, workers, subprocesses=False, threads=1):
    kind = gym.vector.AsyncVectorEnv if subprocesses else gym.vector.SyncVectorEnv
    yield from _loop(vector_env(workload, workload.num_envs, kind), workload, threads)


def envpool(workload, workers, env_threads=1, threads=1):
    import envpool

    env = envpool.make_gymnasium(workload.envpool_id, num_envs=workload.num_envs, num_threads=env_threads)
    yield from _loop(env, workload, threads)


def _bare(workload, num_envs, pipe, with_network):
    import torch

    from rollspec.policies import actor_critic
    from rollspec.specs import EnvSpecs

    torch.set_num_threads(1)
    envs = [workload.make() for _ in range(num_envs)]
    observations = np.stack([env.reset(seed=seed)[0] for seed, env in enumerate(envs)])
    observations = observations.astype(np.float32) if workload.inputs else observations
    # The quickest form of the network that we know is our own.
    network = actor_critic(EnvSpecs(envs[0].observation_space, envs[0].action_space)).network
    inputs = {("observation",): torch.from_numpy(observations)}
    drawn = itertools.cycle([np.array([env.action_space.sample() for env in envs]) for _ in range(STEPS)])
    while pipe.recv():
        with torch.inference_mode():
            act = network.inference_fn(greedy=False)
            for _ in range(STEPS):
                actions = np.asarray(act(inputs)["action",]) if with_network else next(drawn)
                actions = actions.clip(-1, 1) if workload.continuous else actions
                for index, env in enumerate(envs):
                    observation, _, terminated, truncated, _ = env.step(actions[index])
                    observations[index] = env.reset()[0] if terminated or truncated else observation
        pipe.send(num_envs * STEPS)


def _bare_agents(workload, num_envs, pipe, _):
    """With the global state, which is a key of the batch."""
    envs = [workload.make() for _ in range(num_envs)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    drawn = itertools.cycle([{agent: env.action_space(agent).sample() for agent in env.agents} for _ in range(STEPS)])
    while pipe.recv():
        for _, env in itertools.product(range(STEPS), envs):
            env.step(next(drawn)), env.state()
            if not env.agents:
                env.reset(), env.state()
        pipe.send(num_envs * STEPS)


def _wrapped_agents(workload):
    from torchrl.envs import PettingZooWrapper

    return PettingZooWrapper(workload.make(), return_state=True, use_mask=True)


def _serial_agents(workload, num_envs):
    from torchrl.envs import SerialEnv

    return SerialEnv(num_envs, functools.partial(_wrapped_agents, workload))


def torchrl_agents(workload, workers, parallel):
    """Its `MultiSyncCollector` over a `SerialEnv` in each worker, or its `Collector` over a `ParallelEnv`."""
    import torch
    from tensordict.nn import TensorDictModule
    from torchrl import collectors, envs, modules

    torch.set_num_threads(1)
    network = modules.MultiAgentMLP(
        workload.inputs, workload.outputs, 3, centralized=False, share_params=True, num_cells=[64, 64]
    )
    policy = modules.ProbabilisticActor(
        TensorDictModule(network, [("agent", "observation")], [("agent", "logits")]),
        in_keys=[("agent", "logits")],
        out_keys=[("agent", "action")],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    make, size = functools.partial(_serial_agents, workload, workload.num_envs // workers), workload.num_envs * STEPS
    if parallel:
        collector = collectors.Collector(envs.ParallelEnv(workers, make), policy, frames_per_batch=size)
    else:
        collector = collectors.MultiSyncCollector([make] * workers, policy, frames_per_batch=size, cat_results=0)
    try:
        for batch in collector:
            yield batch.numel()
    finally:
        collector.shutdown()


def limit(workload, workers, with_network=True):
    """The bare envs and the bare network on every core at once, keeping and checking nothing."""
    context, pipes = multiprocessing.get_context("spawn"), []
    for _ in range(workers):
        ours, theirs = context.Pipe()
        context.Process(
            target=_bare if workload.envpool_id else _bare_agents,
            args=(workload, workload.num_envs // workers, theirs, with_network),
        ).start()
        pipes.append(ours)
    try:
        while True:
            for pipe in pipes:
                pipe.send(True)
            yield sum(pipe.recv() for pipe in pipes)
    finally:
        for pipe in pipes:
            pipe.send(False)


def _actor(workload):
    from torch import nn

    layers = [nn.Linear(workload.inputs, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(256, workload.outputs), nn.Tanh())


def rollspec_by_step(workload, workers, **options):
    """One step a batch, with default settings and weights that change each time, as for SAC or TD3."""
    import torch
    from tensordict.nn import TensorDictModule

    from rollspec.collectors import MultiSyncCollector

    torch.set_num_threads(1)
    policy = TensorDictModule(network := _actor(workload), ["observation"], ["action"])
    bias, size = network[0].bias.data, workload.num_envs
    options |= {"num_envs": size, "num_workers": workers, "frames_per_batch": size}
    with MultiSyncCollector(workload.make, policy, **options) as collector:
        for _ in collector:
            bias.neg_()
            yield size


def gymnasium_by_step(workload, workers, kind="SyncVectorEnv"):
    """The same, keeping nothing."""
    import torch

    torch.set_num_threads(1)
    network, env = _actor(workload), vector_env(workload, workload.num_envs, getattr(gym.vector, kind))
    bias, (observation, _) = network[0].bias.data, env.reset()
    with contextlib.closing(env):
        while True:
            with torch.no_grad():
                action = network(torch.from_numpy(observation).float())
            observation, *_ = env.step(action.numpy())
            bias.neg_()
            yield workload.num_envs


def vector_steps(workload, workers, kind, **options):
    """A vector env alone, with its default autoreset and whole infos."""
    from rollspec import collectors

    if kind == "rollspec":
        env = collectors.VectorEnv(workload.make, workload.num_envs, num_workers=workers, **options)
    else:
        env = getattr(gym.vector, kind)([workload.make] * workload.num_envs)
    yield from _steps(env, workload)


def pufferlib_steps(workload, workers):
    """With no workers, its serial back end. It hands out its own buffers, and does not batch the infos."""
    from pufferlib import emulation, vector

    def make(buf=None, seed=0):
        return emulation.GymnasiumPufferEnv(env_creator=workload.make, buf=buf, seed=seed)

    backend = {"backend": "Multiprocessing", "num_workers": workers} if workers else {"backend": "Serial"}
    yield from _steps(vector.make(make, num_envs=workload.num_envs, **backend), workload)


def _steps(env, workload):
    env.reset(seed=0)
    try:
        for actions in itertools.cycle([env.action_space.sample() for _ in range(STEPS)]):
            env.step(actions)
            yield workload.num_envs
    finally:
        env.close()


def rate(batches, seconds):
    """Frames a second over whole batches, for at least this long."""
    frames, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        frames += next(batches)
    return frames / elapsed
