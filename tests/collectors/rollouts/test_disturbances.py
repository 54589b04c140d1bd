"""Whatever happens to a collector, every row that it hands over is a true step of its env."""

import contextlib
import linecache
import os
import signal
import sys
import threading
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import assert_counts, assert_same, make, take

import rollspec.collectors
from rollspec.collectors import Rollout

pytestmark = pytest.mark.filterwarnings("ignore:replacing a worker", "error:.*could not be restored")
NUM_BATCHES = 4
MODES = {
    "local": {"num_workers": 0},
    "central": {"num_workers": 2, "inference": "central"},
    "halves": {"num_workers": 2, "inference": "halves"},
    "workers": {"num_workers": 2, "inference": "workers"},
}


class Known(gym.Env):
    """Observes its episode's tag, its step and the last action. Its reward and its length follow from those.

    With `die_at`, the first process to get to that step of its env's life is killed there.
    """

    observation_space = toy_envs.box(3)
    action_space = gym.spaces.Discrete(3)

    def __init__(self, die_at=None):
        self.die_at = die_at
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.tag = int(self.np_random.integers(2**22))
        self.t = 0
        return np.array([self.tag, 0, 0], np.float32), {}

    def step(self, action):
        self.steps += 1
        if self.steps == self.die_at and not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        self.t += 1
        observation = np.array([self.tag, self.t, action], np.float32)
        return observation, float(self.t + action), self.t == length_of(self.tag), False, {}

    def pid(self):
        return os.getpid()


def length_of(tag):
    return 2 + tag % 11


def counting_policy(data):
    """Its recurrent state counts the episode's steps, and decides its action."""
    count = data.get("count", torch.zeros(data.shape))
    return data.update({"action": count.long() % 3, ("next", "count"): count + 1})


def assert_true_rows(batch, episodes):
    """Return how often an episode was given up part-way."""
    tag, t, _ = batch["observation"].long().unbind(-1)
    action = batch["action"]
    assert torch.equal(batch["count"].long(), t)
    assert torch.equal(action, t % 3)
    assert torch.equal(batch["next", "observation"].long(), torch.stack([tag, t + 1, action], -1))
    assert torch.equal(batch["next", "reward"][..., 0].long(), t + 1 + action)
    terminated = batch["next", "terminated"][..., 0]
    assert torch.equal(terminated, t + 1 == length_of(tag))
    assert not batch["next", "truncated"].any()

    # A row either begins an episode, or follows the row before it. None comes twice.
    is_init = batch["is_init"][..., 0]
    assert torch.equal(is_init, t == 0)
    follows = (batch["observation"][:, 1:] == batch["next", "observation"][:, :-1]).all(-1)
    assert torch.equal(follows, ~is_init[:, 1:])
    assert len((tag * 16 + t).unique()) == tag.numel()

    ids = batch["collector", "traj_ids"]
    assert len(ids.unique()) == len(tag.unique()) == len((ids * 2**22 + tag).unique())
    expected_episodes = sorted(zip(ids[terminated].tolist(), (t + 1)[terminated].tolist(), strict=True))
    assert sorted((episode.traj_id, episode.length) for episode in episodes) == expected_episodes
    return int((is_init[:, 1:] & ~terminated[:, :-1]).sum())


class CtrlC:
    """Raises `KeyboardInterrupt` at the nth line of the collector's own code that this thread runs."""

    FOLDER = str(Path(rollspec.collectors.__file__).parent)

    def __init__(self, lines):
        self.lines_left = lines

    def __enter__(self):
        if self.lines_left > 0:
            sys.settrace(self.on_call)

    def __exit__(self, *_):
        sys.settrace(None)

    def on_call(self, frame, event, argument):
        return self.on_line if frame.f_code.co_filename.startswith(self.FOLDER) else None

    def on_line(self, frame, event, argument):
        # Python itself cannot make the end of a `with` block safe, and that end counts as its first line again.
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        if event == "line" and not line.lstrip().startswith("with ") and frame.f_code.co_name != "__exit__":
            self.lines_left -= 1
            if self.lines_left == 0:
                raise KeyboardInterrupt
        return self.on_line


def take_batches(collector, disturbance, is_still_to_come=lambda: False):
    batches = []
    episodes = []
    iterator = iter(collector)
    while len(batches) < NUM_BATCHES or is_still_to_come():
        with contextlib.suppress(KeyboardInterrupt):
            with disturbance(len(batches)):
                batch = next(iterator)
            batches.append(batch)
            episodes += collector.episodes
    assert collector.stats()["frames"] == len(batches) * collector.frames_per_batch
    return torch.cat(batches, 1), episodes


modes = st.sampled_from(list(MODES))
batch_lengths = st.integers(1, 12)
batch_numbers = st.integers(0, NUM_BATCHES - 1)


@pytest.mark.slow
@settings(max_examples=60)
@given(modes, st.booleans(), batch_lengths, batch_numbers, st.floats(0, 1))
def test_ctrl_c_at_any_line_leaves_no_hole_and_no_false_row(mode, overlap, steps, batch_number, moment):
    options = {"steps": steps, "overlap": overlap, **MODES[mode]}
    # A first run counts the batch's lines, so that the moment can fall anywhere among them.
    counter = CtrlC(10**9)
    with make(Known, counting_policy, **options) as collector:
        take_batches(collector, lambda number: counter if number == batch_number else contextlib.nullcontext())
    num_lines = 10**9 - counter.lines_left
    assert num_lines > 0

    # A spinning wait runs more lines in one run than in another, so the moment may fall in a later batch.
    ctrl_c = CtrlC(1 + int(moment * (num_lines - 1)))
    with make(Known, counting_policy, **options) as collector:
        batch, episodes = take_batches(
            collector,
            lambda number: ctrl_c if number >= batch_number else contextlib.nullcontext(),
            is_still_to_come=lambda: ctrl_c.lines_left > 0,
        )
    assert assert_true_rows(batch, episodes) <= collector.num_envs


@pytest.mark.slow
@settings(max_examples=40)
@given(modes, st.booleans(), batch_lengths, batch_numbers, st.floats(0, 1), st.booleans())
@example("central", True, 10, 1, 0.6, False)
def test_a_kill_at_any_moment_leaves_no_trace(mode, overlap, steps, batch_number, moment, from_outside):
    overlap = overlap or mode == "local"  # Otherwise there would be no process to kill but this one.
    Path("died").unlink(missing_ok=True)
    die_at = None if from_outside else 1 + batch_number * steps + int(moment * (steps - 1))
    options = {"steps": steps, "overlap": overlap, "max_restarts": 1, **MODES[mode]}
    with make([Known, partial(Known, die_at), Known], counting_policy, **options) as collector:
        killer = threading.Timer(moment * steps * 1e-3, os.kill, [collector.call_env("pid")[1], signal.SIGKILL])

        def disturbance(number):
            if from_outside and number == batch_number:
                killer.start()
            return contextlib.nullcontext()

        batch, episodes = take_batches(collector, disturbance)
        if from_outside:
            killer.join()
        collector.call_env("pid")
        assert collector.stats()["restarts"] == 1

    assert assert_true_rows(batch, episodes) == 0
    with make(Known, counting_policy, steps=steps, num_workers=0) as calm:
        assert_same(batch, take(calm, NUM_BATCHES))


@pytest.mark.parametrize("overlap", [False, True])
def test_a_batch_that_ctrl_c_takes_after_its_steps_leaves_no_hole(mode, overlap):
    def interrupt(batch):
        collector.post_collect_hook = None
        raise KeyboardInterrupt

    with make(partial(toy_envs.Counter, 99), steps=4, overlap=overlap, **mode) as collector:
        first = take(collector, 2)
        collector.post_collect_hook = interrupt
        with pytest.raises(KeyboardInterrupt):
            take(collector)
        assert_counts(torch.cat([first, take(collector)], 1))
        assert collector.stats()["batches"] == 3


def test_a_second_thread_waits_for_its_turn(mode):
    def read_attributes():
        while not done.is_set():
            readings.append(collector.get_env_attr("pay"))

    def take_batches_too():
        batches.extend(collector)

    readings = []
    batches = []
    done = threading.Event()
    with make(partial(toy_envs.Counter, 999), steps=5, total_frames=15 * 40, **mode) as collector:
        threads = [threading.Thread(target=read_attributes), threading.Thread(target=take_batches_too)]
        for thread in threads:
            thread.start()
        take_batches_too()
        done.set()
        for thread in threads:
            thread.join()
    batches.sort(key=lambda batch: batch["observation"][0, 0, 0])
    assert (torch.cat(batches, 1)["observation"][..., 0] == torch.arange(5 * 40)).all()
    assert readings and all(reading == [1.0] * 3 for reading in readings)


def test_a_subclass_may_use_ordinary_private_names(mode):
    class Stacking(Rollout):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            self._frames = self._envs = self._seed = self._state = self._policy = self._producer = "mine"

    with make(toy_envs.Counter, rollout=Stacking, **mode) as collector:
        assert_counts(take(collector, 2))


def test_episodes_have_one_order_whether_or_not_collect_is_overridden(mode):
    class Overriding(Rollout):
        def collect(self, steps):
            return super().collect(steps)

    orders = []
    for rollout in (Rollout, Overriding):
        with make(toy_envs.Walk, rollout=rollout, steps=40, **mode) as collector:
            take(collector)
            orders.append([episode.traj_id for episode in collector.episodes])
    assert orders[0] == orders[1] != sorted(orders[0], key=lambda traj_id: traj_id % 3)
