"""A trace gives the same bits on two threads as on one, whatever their timing."""

import random
import threading
import types

import pytest
import torch

from rollspec.collectors import MultiSyncCollector
from rollspec.policies import actor_critic, q_network, soft_actor_critic
from rollspec.training import DQN, PPO, SAC
from rollspec.training.compiled import lanes, two_threads
from rollspec.training.compiled.denormals import flushing_denormals
from rollspec.training.compiled.lanes import Lane
from rollspec.training.compiled.tracer import Recording, TracedFunction

SIZE = 160


@pytest.fixture(autouse=True)
def lanes_run(monkeypatch):
    """Gives every machine a second core, and lists the threads that have run a lane."""
    names = []
    run_lane = two_threads._run_lane

    def noting(*arguments):
        names.append(threading.current_thread().name)
        run_lane(*arguments)

    monkeypatch.setattr(two_threads, "_run_lane", noting)
    monkeypatch.setattr(two_threads, "usable_cores", lambda: 2)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    num_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield names
    torch.set_num_threads(num_threads)


def matrices():
    return [torch.randn(SIZE, SIZE) / SIZE**0.5 for _ in range(2)]


def trace(function, inputs):
    return TracedFunction(Recording(function, inputs))


def random_program(seed, state):
    """Mixes products with views, draws, and writes to its own results and to `state`."""

    def program(*inputs):
        choose = random.Random(seed).choice
        values = [tensor @ tensor for tensor in inputs]
        steps = [
            torch.mm,
            torch.mm,
            torch.mm,
            lambda x, y: (x + y).tanh(),
            lambda x, y: x.t(),
            lambda x, y: x * torch.rand(SIZE),
            lambda x, y: x.mul_(0.5),
            lambda x, y: state.add_(x[0]) * y,
            lambda x, y: x + state,
        ]
        for _ in range(25):
            values.append(choose(steps)(choose(values), choose(values)))
        return values[-8:]

    return program


@pytest.mark.parametrize("first", Lane)
@pytest.mark.parametrize("seed", range(8))
def test_either_lane_may_run_as_far_ahead_as_it_can(seed, first, monkeypatch):
    def run_in_one_order(self, inputs):
        tensors = self._externals | dict(zip(self._inputs, inputs, strict=True))
        pieces = {Lane.CALLER: self._callers_pieces, Lane.HELPER: self._helpers_pieces}
        counts = dict.fromkeys(Lane, 0)
        for _ in range(sum(map(len, pieces.values()))):
            can_go_on = counts[first] < len(pieces[first])
            lane = first if can_go_on and pieces[first][counts[first]].waits_for <= counts[first.other] else first.other
            piece = pieces[lane][counts[lane]]
            assert piece.waits_for <= counts[lane.other]
            outputs = piece.run([tensors[value] for value in piece.trace.inputs])
            tensors.update(zip(piece.trace.outputs, outputs, strict=False))
            counts[lane] += 1
        runs.append(counts)
        return [tensors[value] for value in self._returned]

    def results_of(function):
        torch.manual_seed(0)
        state.zero_()
        return [*function(matrices()), state.clone(), torch.rand(())]

    runs = []
    monkeypatch.setattr(two_threads.TwoThreadRunner, "__call__", run_in_one_order)
    monkeypatch.setattr(lanes, "_MIN_TIME_SAVED", -10_000)
    state = torch.zeros(SIZE)
    program = random_program(seed, state)
    found = results_of(trace(program, matrices()))
    torch.testing.assert_close(found, results_of(lambda inputs: program(*inputs)), rtol=0, atol=0)
    assert min(runs[0].values()) > 0


@pytest.mark.parametrize(
    ("env", "policy", "algorithm", "options"),
    [
        ("CartPole-v1", q_network, DQN, {"learning_starts": 0, "updates_per_frame": 0.02}),
        ("Pendulum-v1", soft_actor_critic, SAC, {"learning_starts": 0, "updates_per_frame": 0.02}),
        ("Pendulum-v1", actor_critic, PPO, {"minibatch_size": 128, "epochs": 3}),
    ],
)
def test_an_algorithm_learns_the_same_weights_on_one_core_and_on_two(
    env, policy, algorithm, options, lanes_run, monkeypatch
):
    def learn():
        torch.manual_seed(0)
        with MultiSyncCollector(
            env, policy_factory=policy, num_envs=8, num_workers=0, frames_per_batch=256, seed=0
        ) as collector:
            learner = algorithm(collector.policy, collector.specs, **options)
            metrics = learner.update(collector.next(), 0)
        return metrics, learner.state_dict()["loss"]

    on_two = learn()
    assert "rollspec-learner" in lanes_run
    lanes_run.clear()
    monkeypatch.setattr(two_threads, "usable_cores", lambda: 1)
    torch.testing.assert_close(on_two, learn(), rtol=0, atol=0)
    assert not lanes_run


def two_branches(x, y, x_rows, y_rows):
    return [(x @ x @ x)[x_rows], (y @ y @ y)[y_rows]]


ROWS = torch.tensor([0, 1])


@pytest.mark.parametrize("bad_rows", [(ROWS + SIZE, ROWS), (ROWS, ROWS + SIZE)])
def test_an_error_in_either_lane_reaches_the_caller_and_the_next_run_works(bad_rows, lanes_run):
    inputs = matrices()
    traced = trace(two_branches, [*inputs, ROWS, ROWS])
    with pytest.raises(RuntimeError, match="out of bounds"):
        traced([*inputs, *bad_rows])
    found = traced([*inputs, ROWS, ROWS])
    torch.testing.assert_close(list(found), two_branches(*inputs, ROWS, ROWS), rtol=0, atol=0)
    assert lanes_run.count("rollspec-learner") == 2


def test_the_helper_flushes_denormals_only_while_the_caller_does(lanes_run):
    tiny = [torch.eye(SIZE) * 1e-13, torch.eye(SIZE) * 1e-13, ROWS, ROWS]
    traced = trace(two_branches, tiny)
    assert [bool(output.any()) for output in traced(tiny)] == [True, True]
    with flushing_denormals():
        flushed = traced(tiny)
    assert [bool(output.any()) for output in flushed] == [False, False]
    assert lanes_run.count("rollspec-learner") == 2


@pytest.mark.parametrize("reason", ["OMP_NUM_THREADS", "torch's threads", "small"])
def test_no_second_thread_is_used_where_it_is_not_wanted(reason, lanes_run, monkeypatch):
    inputs = [torch.eye(4), torch.eye(4)] if reason == "small" else matrices()
    if reason == "OMP_NUM_THREADS":
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
    traced = trace(two_branches, [*inputs, ROWS, ROWS])
    if reason == "torch's threads":
        torch.set_num_threads(2)
    traced([*inputs, ROWS, ROWS])
    assert not lanes_run


def test_the_quicker_way_runs_until_the_other_becomes_quicker(monkeypatch):
    clock = [0.0]
    seconds = {"one": 2, "two": 1}

    def run(way):
        clock[0] += seconds[way]
        return way

    monkeypatch.setattr(two_threads, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    runner = two_threads.QuickerRunner(lambda _: run("one"), lambda _: run("two"))
    assert [runner([]) for _ in range(1000)].count("two") > 950
    seconds["two"] = 3
    assert [runner([]) for _ in range(1000)].count("one") > 950


def test_what_follows_a_run_counts_against_its_way_but_one_long_pause_does_not(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(two_threads, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    runner = two_threads.QuickerRunner(lambda _: "one", lambda _: "two")
    for step in range(100):
        way = runner([])
        clock[0] += {"one": 2, "two": 3}[way]  # This stands for the optimiser.
        clock[0] += 1000 if step == 12 else 0  # A batch is collected during the trial of one thread.
    assert way == "one"
