"""Running the pieces of a trace on two threads, for as long as that is quicker than one.

TorchScript's interpreter releases the GIL, so an ordinary thread can use a second core. Torch's own threads would gain
less on operations this small, may round differently, and are many times slower once another process wants their core.
"""

from __future__ import annotations

import functools
import itertools
import os
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import NamedTuple

import torch
from torch import Tensor

from ...common.internals.operators import set_script_optimization
from ...common.machine import usable_cores
from .denormals import is_flushing_denormals
from .lanes import Lane
from .operations import Trace, TraceRunner, TraceValue

# Both ways are timed for a few runs at the start of each period, and the quicker then runs the rest of it.
_TRIAL_RUNS = 8
_PERIOD = 500


def may_use_second_thread() -> bool:
    """Not if torch has several threads of its own, nor if the process is meant to keep to one core."""
    return torch.get_num_threads() == 1 and os.environ.get("OMP_NUM_THREADS") != "1" and usable_cores() > 1


class CompiledPiece(NamedTuple):
    """A `Piece`, with a function from the tensors of its trace's inputs to those of its outputs."""

    lane: Lane
    waits_for: int
    trace: Trace
    run: TraceRunner


class QuickerRunner:
    """Runs a trace on one thread or on two, whichever was quicker of late. The second core may be busy at any time.

    It times from the start of one run to the start of the next. So the optimiser's step counts too, which is slower
    when the gradients are in another core's cache.
    """

    def __init__(self, on_one_thread: TraceRunner, on_two_threads: TraceRunner) -> None:
        self._on_one_thread = on_one_thread
        self._on_two_threads = on_two_threads
        self._quicker = on_one_thread
        self._run_count = 0
        self._start_times: deque[float] = deque(maxlen=2 * _TRIAL_RUNS + 1)

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if torch.get_num_threads() > 1:  # The helper has one, and so might round differently from the caller.
            return self._on_one_thread(inputs)
        place = self._run_count % _PERIOD
        self._run_count += 1
        self._start_times.append(time.perf_counter())
        if place < _TRIAL_RUNS:
            return self._on_two_threads(inputs)
        if place < 2 * _TRIAL_RUNS:
            return self._on_one_thread(inputs)
        if place == 2 * _TRIAL_RUNS:
            self._quicker = self._winner_of_trials()
        return self._quicker(inputs)

    def _winner_of_trials(self) -> TraceRunner:
        """A median ignores a run that filled the caches, or that was followed by a collection."""
        seconds = [end - start for start, end in itertools.pairwise(self._start_times)]
        on_two = statistics.median(seconds[:_TRIAL_RUNS])
        on_one = statistics.median(seconds[_TRIAL_RUNS:])
        return self._on_two_threads if on_two < on_one else self._on_one_thread


class TwoThreadRunner:
    """Runs one lane of a trace's pieces in the caller, and the other in the helper thread."""

    def __init__(self, trace: Trace, pieces: Sequence[CompiledPiece]) -> None:
        self._inputs = trace.inputs
        self._returned = trace.returned
        self._externals = {value: value.tensor.detach() for value in trace.externals}
        self._callers_pieces = [piece for piece in pieces if piece.lane is Lane.CALLER]
        self._helpers_pieces = [piece for piece in pieces if piece.lane is Lane.HELPER]

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        tensors = self._externals | dict(zip(self._inputs, inputs, strict=True))
        caller = _Progress()
        helper = _Progress()
        flushes = is_flushing_denormals()

        def run_helpers_lane() -> None:
            torch.set_flush_denormal(flushes)  # Each thread has this setting for itself.
            _run_lane(self._helpers_pieces, tensors, helper, caller)

        try:
            _helper_thread(os.getpid()).put(run_helpers_lane)
            _run_lane(self._callers_pieces, tensors, caller, helper)
        except BaseException as interruption:
            caller.fail(interruption)  # After Ctrl-C, the helper finishes its present piece, and then gives up.
            raise
        helper.wait_for(len(self._helpers_pieces))
        error = caller.error or helper.error
        if error is not None:
            raise error
        return [tensors[value] for value in self._returned]


class _Progress:
    """How far one lane has got in one run. Its own thread reports, and the other thread waits."""

    def __init__(self) -> None:
        self.error: BaseException | None = None
        self._num_pieces = 0
        self._wake_ups: SimpleQueue[None] = SimpleQueue()  # It is several times quicker than a `Condition`.

    def advance(self) -> None:
        self._num_pieces += 1
        self._wake_ups.put(None)

    def fail(self, error: BaseException) -> None:
        self.error = error
        self._wake_ups.put(None)

    def wait_for(self, num_pieces: int) -> None:
        """Return once that many pieces are over, or the lane has failed."""
        while self._num_pieces < num_pieces and self.error is None:
            self._wake_ups.get()


def _run_lane(
    pieces: Sequence[CompiledPiece], tensors: dict[TraceValue, Tensor], own: _Progress, other: _Progress
) -> None:
    """An error in either lane ends both, and is left in their `_Progress`."""
    try:
        for piece in pieces:
            other.wait_for(piece.waits_for)
            if other.error is not None:
                raise other.error
            outputs = piece.run([tensors[value] for value in piece.trace.inputs])
            tensors.update(zip(piece.trace.outputs, outputs, strict=False))
            own.advance()
    except BaseException as error:
        own.fail(error)


@functools.cache
def _helper_thread(process_id: int) -> SimpleQueue[Callable[[], None]]:
    """Start a thread that calls what is put in the queue. A fork has no threads, so each process starts its own."""
    jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def serve() -> None:
        torch.init_num_threads()
        set_script_optimization(False)
        with torch.inference_mode():
            while True:
                jobs.get()()

    threading.Thread(target=serve, name="rollspec-learner", daemon=True).start()
    return jobs
