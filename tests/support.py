"""What several test modules need."""

import csv
import inspect
import os
import re
import subprocess
import sys
import textwrap
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from tensordict.nn import TensorDictModule
from warm_python import WarmProcess

from rollspec.collectors import MultiSyncCollector
from rollspec.common.refusals import Refused
from rollspec.policies import actor_critic
from rollspec.training import PPO, train

ROOT = Path(__file__).parent.parent
SAMPLES = ROOT / "tests" / "samples"
UNTRACED_PPO = partial(PPO, epochs=2, minibatch_size=16, compile=False)  # Tracing would double a short run.
COMPATIBILITY_PAGE = ROOT / "docs" / "reference" / "compatibility.md"


def make(env, policy=None, *, steps=12, num_envs=3, seed=0, **options):
    """Three envs over two workers is an uneven split."""
    num_envs = len(env) if isinstance(env, list) else num_envs
    return MultiSyncCollector(env, policy, num_envs=num_envs, frames_per_batch=num_envs * steps, seed=seed, **options)


def take(collector, count=1):
    """Some batches, joined in time."""
    batches = iter(collector)
    return torch.cat([next(batches) for _ in range(count)], 1) if count > 1 else next(batches)


def collect(env, policy=None, *, batches=1, **options):
    with make(env, policy, **options) as collector:
        return take(collector, batches)


def acts(function, in_keys=("observation",), out_keys=("action",)):
    return TensorDictModule(function, list(in_keys), list(out_keys))


def counting_policy(data):
    """Counts its episode's steps in a recurrent state that it does not declare."""
    count = data.get("count", torch.zeros(data.shape))
    return data.update({"action": torch.ones(data.shape, dtype=torch.long), ("next", "count"): count + 1})


def assert_same(one, other):
    assert set(one.keys(True, True)) == set(other.keys(True, True))
    for key, value in one.items(True, True):
        torch.testing.assert_close(value, other[key], rtol=0, atol=0, equal_nan=True, msg=f"{key} differs")


def assert_counts(batch):
    """Of a counter env: every row is one real step, and rows of one trajectory follow each other."""
    seen, following = batch["observation"][..., 0], batch["next", "observation"][..., 0]
    assert (following - seen == 1).all()
    ids, begins = batch["collector", "traj_ids"], batch["is_init"][..., 0]
    same = ids[:, 1:] == ids[:, :-1]
    assert (same == ~begins[:, 1:]).all()
    assert (seen[:, 1:] == following[:, :-1])[same].all()
    assert not (batch["next", "done"][:, :-1, 0] & same).any()


def _environ():
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]),
    }


def start(*arguments, warm=False, **options):
    """Start Python. A `warm` one has imported torch and rollspec already, which saves several seconds."""
    arguments = [str(argument) for argument in arguments]
    if warm:
        return WarmProcess(arguments, _environ(), **options)
    pipe = subprocess.PIPE
    return psutil.Popen(
        [sys.executable, *arguments], stdin=pipe, stdout=pipe, stderr=pipe, text=True, env=_environ(), **options
    )


def python(*arguments, code=0, **options):
    process = start(*arguments, **options)
    out, err = process.communicate()
    assert process.returncode == code, err
    return subprocess.CompletedProcess(arguments, code, out, err)


def script(source, name="script.py"):
    Path(name).write_text(textwrap.dedent(source))
    return name


def rollspec(*arguments, code=0, warm=False):
    """Run the command as its installed script does, without the working folder on the import path."""
    flags = [] if warm else ["-P"]  # A warm interpreter has this flag already.
    return python(*flags, "-m", "rollspec.cli", *arguments, code=code, warm=warm)


def wait_until(condition, seconds=40):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def run(folder="run", env="toy_envs:Walk", factory=actor_critic, algorithm=None, batches=6, workers=0, **options):
    """Train briefly, in batches of 32 frames."""
    options = {
        "checkpoint_every": 64,
        "evaluation": {"episodes": 2, "final_episodes": 3},
        "progress": False,
        "replays": {"count": 0},
    } | options
    size = {"num_envs": 4, "steps": 8, "total_frames": 32 * batches, "num_workers": workers}
    with make(env, policy_factory=factory, **size) as collector:
        return train(collector, algorithm or UNTRACED_PPO, folder, **options)


class At:
    """A callback that acts once, after the batch that ends at these frames."""

    def __init__(self, frames, action):
        self.frames, self.action = frames, action

    def after_update(self, progress, metrics):
        if progress.frames == self.frames:
            self.action()


def public_names(instance):
    return {name for name in dir(instance) if not name.startswith("_")}


def assert_stands_in_for(ours, theirs):
    """Each public member of theirs is ours too, with the same parameters, or is refused by name and is on the page."""
    listed = set(re.findall(r"`(\w+)", COMPATIBILITY_PAGE.read_text()))
    missing = public_names(theirs) - public_names(ours)
    assert not missing, missing
    for name in public_names(theirs):
        own = inspect.getattr_static(ours, name)
        original = inspect.getattr_static(theirs, name)
        if type(own) is Refused:
            assert name in listed
            with pytest.raises(NotImplementedError, match=name):
                getattr(ours, name)
        elif inspect.isfunction(original):
            assert not _parameters_missing_from(own, original), name


def _parameters_missing_from(own, original):
    taken = inspect.signature(own).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values()):
        return []
    wanted = inspect.signature(original).parameters.values()
    named = [each.name for each in wanted if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return [name for name in named if name not in taken]
