"""Whether this checkout gives an earlier commit's results, bit for bit: python benchmarks/same_results.py COMMIT

The tests mostly compare modes with each other, so a change that is common to all modes would pass them. This hashes
batches, saved states and trained weights under both trees. Each collector also goes on from the earlier commit's saved
state. Hashes depend on the processor, which is why they are no test.
"""

import argparse
import dataclasses
import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MODES = {
    "local": {"num_workers": 0},
    "central": {"num_workers": 2, "inference": "central"},
    "halves": {"num_workers": 2, "inference": "halves"},
    "workers": {"num_workers": 2, "inference": "workers"},
    "local, overlap": {"num_workers": 0, "overlap": True},
    "central, overlap": {"num_workers": 2, "inference": "central", "overlap": True},
    "workers, overlap": {"num_workers": 2, "inference": "workers", "overlap": True},
}
SHORT_RUN = ["eval.episodes=2", "eval.final_episodes=2", "eval.max_steps=50", "replays.count=0", "progress=false"]
TRAININGS = {
    "ppo": ["experiment=ppo_cartpole", "total_frames=1024"],
    "ppo, recurrent": ["experiment=ppo_cartpole_memory", "total_frames=2048"],
    "ppo, continuous": ["experiment=ppo_halfcheetah", "total_frames=4096"],
    "ppo, pictures": ["experiment=ppo_pong", "total_frames=128", "collector.frames_per_batch=64"],
    "ppo, several agents": ["experiment=ppo_simple_spread", "total_frames=480", "collector.frames_per_batch=240"],
    "ppo, self-play": ["experiment=ppo_connect_four", "total_frames=1024", "collector.frames_per_batch=512"],
    "ppo, not traced": ["experiment=ppo_cartpole", "total_frames=512", "algo.compile=false"],
    "dqn": ["experiment=dqn_cartpole", "total_frames=2048"],
    "sac": ["experiment=sac_pendulum", "total_frames=400"],
}


def digest(value):
    """A hash of nested data that depends on its values, shapes and dtypes, and not on the order of its keys."""
    import numpy as np
    import torch
    from tensordict import TensorDictBase

    if isinstance(value, TensorDictBase):
        value = value.to_dict()
    if dataclasses.is_dataclass(value):
        value = dataclasses.asdict(value)
    if isinstance(value, torch.Tensor):
        value = value.numpy(force=True)

    if isinstance(value, dict):
        text = repr(sorted((repr(key), digest(item)) for key, item in value.items()))
    elif isinstance(value, list | tuple):
        text = repr([digest(item) for item in value])
    elif isinstance(value, np.ndarray):
        text = repr((value.dtype, value.shape, value.tolist()))
    else:
        text = repr(value)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def normalized_pendulum():
    from torchrl.envs import GymEnv, StepCounter, TransformedEnv, VecNormV2

    env = TransformedEnv(GymEnv("Pendulum-v1"), StepCounter(7))
    return env.append_transform(VecNormV2(in_keys=["observation"]))


def torchrl_actor(specs):
    import torch
    from tensordict.nn import TensorDictModule
    from torchrl.modules import ProbabilisticActor

    network = TensorDictModule(torch.nn.Linear(4, 2), ["observation"], ["logits"])
    categorical = torch.distributions.Categorical
    return ProbabilisticActor(network, ["logits"], distribution_class=categorical, return_log_prob=True)


def hooked_policy(specs):
    """A hook makes the collector call a built-in policy on a TensorDict."""
    from rollspec.policies import actor_critic

    policy = actor_critic(specs, recurrent="lstm")
    policy.register_forward_pre_hook(lambda *_: None)
    return policy


def collector_setups():
    import toy_envs

    from rollspec.policies import actor_critic, q_network, soft_actor_critic
    from rollspec.specs import EnvRecipe

    recurrent = partial(actor_critic, recurrent="gru")
    return {
        "random": {"env": "toy_envs:Walk", "info_keys": ["score"]},
        "recurrent": {"env": "toy_envs:Walk", "policy_factory": recurrent, "init_random_frames": 40},
        "masked": {"env": toy_envs.Masked, "policy_factory": q_network},
        "continuous": {"env": "Pendulum-v1", "policy_factory": soft_actor_critic},
        "pictures": {"env": partial(toy_envs.Pictures, 40), "policy_factory": actor_critic},
        "text": {"env": toy_envs.Worded, "policy_factory": actor_critic},
        "global noise": {"env": toy_envs.GlobalNoise, "policy_factory": actor_critic},
        "native": {"env": EnvRecipe("CartPole-v1", batched=True), "policy_factory": recurrent},
        "several agents": {"env": "toy_agents:Shifts", "policy_factory": actor_critic, "init_random_frames": 40},
        "ProbabilisticActor": {"env": "CartPole-v1", "policy_factory": torchrl_actor},
        "TensorDict": {"env": "CartPole-v1", "policy_factory": hooked_policy},
        "VecNormV2": {"env": normalized_pendulum, "policy_factory": actor_critic},
        "killed": {"env": "toy_envs:Pids", "policy_factory": recurrent, "max_restarts": 1},
    }


def collect(name, options, states):
    """Batches, episodes and the saved state; then batches after a resume, and after another seed."""
    import torch

    from rollspec.collectors import MultiSyncCollector

    def take(count):
        return [(next(iter(collector)), collector.episodes) for _ in range(count)]

    with MultiSyncCollector(num_envs=4, frames_per_batch=40, seed=1, **options) as collector:
        found = {"batches": take(2)}
        if name.startswith("killed") and options["num_workers"] and not options.get("overlap"):
            os.kill(collector.call_env("pid")[0], signal.SIGKILL)
        found["later batches"] = take(1)

        found["state"] = collector.state_dict()
        path = states / f"{name}.pt"
        if not path.exists():
            torch.save(found["state"], path)
        collector.load_state_dict(torch.load(path, weights_only=True))
        found["resumed"] = take(2)

        collector.set_seed(2)
        found["reseeded"] = take(1)
    return found


def use_the_parts():
    import gymnasium as gym

    from rollspec.collectors import PolicyRunner, Rollout, VectorEnv, collect_episodes, evaluate
    from rollspec.policies import actor_critic

    with VectorEnv("toy_envs:Walk", 3, num_workers=2) as envs:
        policy = actor_critic(envs.specs, recurrent="gru")
        runner = PolicyRunner(policy, envs.specs, seed=0, exploration_type="random")
        steps = [envs.reset(seed=0)]
        for _ in range(20):
            steps.append(envs.step(runner.act(steps[-1][0])))
        return {
            "VectorEnv": (steps, envs.state_dict()),
            "Rollout": Rollout(envs, policy, seed=0).collect(20),
            "Rollout, native": Rollout(gym.make_vec("CartPole-v1", 4), seed=0).collect(60),
            "evaluate": evaluate("toy_envs:Walk", policy, episodes=20, num_envs=3, greedy=False),
            "collect_episodes": collect_episodes("toy_envs:Walk", policy, episodes=5),
        }


def change_the_import():
    from torchrl.envs import GymEnv

    from rollspec import compat

    def cartpole():
        return GymEnv("CartPole-v1", categorical_action_encoding=True)

    policy = torchrl_actor(None)
    found = {}
    for name, kind, envs in [
        ("Collector", compat.Collector, partial(compat.ParallelEnv, 2, cartpole)),
        ("MultiSyncCollector", compat.MultiSyncCollector, [cartpole, cartpole]),
    ]:
        collector = kind(envs, policy, frames_per_batch=40, total_frames=120)
        collector.set_seed(0)
        collector.reset()
        found[name] = [batch.exclude("collector").clone() for batch in collector]
        collector.shutdown()
    return found


def train(overrides):
    import torch

    from rollspec.cli import main

    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        main(["train", *overrides, *SHORT_RUN, "checkpoint.every=1e9", f"hydra.run.dir={run}"])
        checkpoint = torch.load(max(run.glob("checkpoints/0*.pt")), weights_only=True)
        summary = json.loads((run / "summary.json").read_text())
    return {
        "weights": checkpoint["policy"],
        "algorithm": checkpoint["algorithm"],
        "checkpoint's keys": sorted(checkpoint),
        "summary": {key: value for key, value in summary.items() if key != "seconds"},
    }


def print_hashes(only, states):
    """Of the rollspec that this process imports."""
    import torch

    from rollspec.collectors import keeping_workers

    cases = {"parts": use_the_parts, "changed import": change_the_import}
    for setup, options in collector_setups().items():
        for mode, placement in MODES.items():
            name = f"{setup}, {mode}"
            cases[f"collect {name}"] = partial(collect, name, options | placement, states)
    for name, overrides in TRAININGS.items():
        cases[f"train {name}"] = partial(train, overrides)

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    hashes = {}
    with keeping_workers():
        for name, case in cases.items():
            if only in name:
                torch.manual_seed(0)
                hashes |= {f"{name}: {part}": digest(value) for part, value in case().items()}
    print("\n" + json.dumps(hashes))


def hashes_under(source, only, folder):
    """`source` is a folder that holds `rollspec`. None stands for the rollspec that is installed."""
    path = [source, os.environ.get("PYTHONPATH"), ROOT / "tests"]
    environ = os.environ | {"PYTHONPATH": os.pathsep.join(str(entry) for entry in path if entry)}
    command = [sys.executable, __file__, "here", "--only", only, "--folder", folder]
    output = subprocess.run(command, env=environ, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def compare(commit, only, folder):
    earlier = folder / "hashes.json"
    if not earlier.exists():
        subprocess.run(["git", "clone", "--quiet", ROOT, folder / "rollspec"], check=True)
        subprocess.run(["git", "checkout", "--quiet", commit], cwd=folder / "rollspec", check=True)
        # Without this file, which early commits lack, any later rollspec on the path would be imported in its place.
        (folder / "rollspec" / "__init__.py").touch()
        earlier.write_text(json.dumps(hashes_under(folder, "", folder)))
    expected = json.loads(earlier.read_text())

    found = hashes_under(None, only, folder)
    different = [name for name in found if found[name] != expected[name]]
    for name in different:
        print("differs:", name)
    print(f"{len(found) - len(different)} of {len(found)} hashes equal those of {commit}.")
    sys.exit(1 if different or not found else 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help='to compare with; "here" only prints the hashes')
    parser.add_argument("--only", default="", help="cases whose names hold this")
    parser.add_argument("--folder", type=Path, help="keeps the commit's results, for the next comparison")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.folder or Path(scratch)
        folder.mkdir(exist_ok=True)
        if args.commit == "here":
            print_hashes(args.only, folder)
        else:
            compare(args.commit, args.only, folder)
