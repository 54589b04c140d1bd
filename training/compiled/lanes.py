"""Dividing a trace's operations between two threads. `interpreter.py` asks for a plan, and `two_threads.py` runs it.

A loss has branches that do not wait for each other: an actor and its critic, a network and its target, the two halves
of a layer's gradient. Each thread has a lane of operations, cut into pieces wherever it needs the other's results.
Every operation gets the numbers that it would on one thread, so no plan changes a bit of any result.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch

from ...common.internals.operators import is_view
from .operations import Operation, Trace, TraceValue

_aten = torch.ops.aten
_MATRIX_PRODUCTS = {_aten.mm.default, _aten.addmm.default, _aten.bmm.default, _aten.baddbmm.default}

# Times are rough, and in microseconds. They only have to tell a good plan from a bad one.
_OPERATION_TIME = 5
_ELEMENTS_PER_MICROSECOND = 2_000
_MULTIPLICATIONS_PER_MICROSECOND = 20_000
_ELEMENTS_TRANSFERRED_PER_MICROSECOND = 500
_PIECE_TIME = 30
_WAKE_TIME = 30
_MIN_TIME_SAVED = 100

# A matrix product leaves its arguments' lane if it can start this much sooner in the other. Each of these is tried.
_HEAD_STARTS = (50, 100, 200, 400, 800, 1600)

# For each operation, those that must be over before it starts.
Dependencies = dict[Operation, set[Operation]]


class Lane(enum.Enum):
    CALLER = enum.auto()
    HELPER = enum.auto()

    @property
    def other(self) -> Lane:
        return Lane.HELPER if self is Lane.CALLER else Lane.CALLER


Lanes = dict[Operation, Lane]


@dataclass(eq=False)
class Piece:
    """Operations that one thread runs without a pause.

    Attributes:
        lane: Whose they are.
        waits_for: How many of the other lane's pieces must be over first.
    """

    lane: Lane
    waits_for: int = 0
    operations: list[Operation] = field(default_factory=list)

    @property
    def has_product(self) -> bool:
        return any(operation.operator in _MATRIX_PRODUCTS for operation in self.operations)

    def as_trace(self, whole: Trace) -> Trace:
        """Return a trace that takes all that this piece reads, and returns all that is read outside it."""
        own = set(self.operations)
        made = [value for operation in self.operations for value in operation.tensor_results]
        read = dict.fromkeys(value for operation in self.operations for value in operation.reads)
        read_outside = {value for operation in whole.operations if operation not in own for value in operation.reads}
        read_outside.update(whole.returned)
        inputs = [value for value in read if value not in made]
        outputs = [value for value in made if value in read_outside]
        return Trace(inputs, [], self.operations, outputs, [])


def plan_pieces(trace: Trace) -> list[Piece] | None:
    """Return pieces in an order in which one thread could run them, or None if a second would save too little."""
    times = {operation: _estimate_time(operation) for operation in trace.operations}
    one_thread_time = sum(times.values())
    dependencies = _find_dependencies(trace.operations)
    operations = _with_views_early(trace.operations, dependencies)

    plans = []
    for head_start in _HEAD_STARTS:
        lanes = _choose_lanes(operations, dependencies, times, head_start)
        swapped = {operation: lane.other for operation, lane in lanes.items()}
        plans += [_cut_into_pieces(operations, dependencies, choice) for choice in (lanes, swapped)]
    worthwhile = [pieces for pieces in plans if _time_of_plan(pieces, times) <= one_thread_time - _MIN_TIME_SAVED]
    # Transfers only choose among the plans. Whether a machine is quick enough at them is left to the clock.
    return min(worthwhile, key=lambda plan: _time_of_plan(plan, times) + _time_of_transfers(plan, trace), default=None)


def _time_of_transfers(pieces: Sequence[Piece], trace: Trace) -> float:
    """Estimate how long the helper's weights and gradients take to reach the caller's core, for the optimiser."""
    weights = [value for value in trace.externals if value.tensor.requires_grad]
    sizes = {value.storage: value.tensor.numel() for value in weights + trace.outputs}
    operations = [operation for piece in pieces if piece.lane is Lane.HELPER for operation in piece.operations]
    used = {value.storage for operation in operations for value in operation.reads + operation.tensor_results}
    return sum(sizes.get(storage, 0) for storage in used) / _ELEMENTS_TRANSFERRED_PER_MICROSECOND


def _estimate_time(operation: Operation) -> float:
    if is_view(operation.operator):
        return 1
    sizes = [value.tensor.numel() for value in operation.reads + operation.tensor_results]
    time = _OPERATION_TIME + max(sizes, default=0) / _ELEMENTS_PER_MICROSECOND
    if operation.operator in _MATRIX_PRODUCTS:
        right_factor = operation.reads[-1].tensor
        (product,) = operation.tensor_results
        time += product.tensor.numel() * right_factor.shape[-2] / _MULTIPLICATIONS_PER_MICROSECOND
    return time


def _find_dependencies(operations: Sequence[Operation]) -> Dependencies:
    """An operation waits for its arguments. A write keeps its place among all uses of its memory, as draws do."""
    makers: dict[TraceValue, Operation] = {}
    users: dict[Hashable, list[Operation]] = defaultdict(list)
    writers: dict[Hashable, list[Operation]] = defaultdict(list)
    draws: list[Operation] = []
    dependencies = {}
    for operation in operations:
        reads = operation.reads
        earlier = {makers[value] for value in reads if value in makers}
        for value in reads:
            earlier.update(writers[value.storage])
        for value in operation.writes:
            earlier.update(users[value.storage])
        if operation.is_random:
            earlier.update(draws[-1:])
            draws.append(operation)
        dependencies[operation] = earlier

        makers |= dict.fromkeys(operation.tensor_results, operation)
        for value in reads:
            users[value.storage].append(operation)
        for value in operation.writes:
            writers[value.storage].append(operation)
    return dependencies


def _with_views_early(operations: Sequence[Operation], dependencies: Dependencies) -> list[Operation]:
    """Put each view straight after what it depends on, so that the other lane need not wait for what lay between."""
    places: dict[Operation, int] = {}
    for index, operation in enumerate(operations):
        places[operation] = index
        if is_view(operation.operator):
            places[operation] = max((places[earlier] for earlier in dependencies[operation]), default=-1)
    return sorted(operations, key=places.__getitem__)


def _choose_lanes(
    operations: Sequence[Operation], dependencies: Dependencies, times: dict[Operation, float], head_start: float
) -> Lanes:
    """Give each matrix product the lane in which it can start first. Any other operation follows its last argument.

    An operation that comes before all matrix products has nothing to follow, and is left out.
    """
    lanes: Lanes = {}
    ends: dict[Operation, float] = {}
    free_at = dict.fromkeys(Lane, 0.0)
    for operation in operations:
        is_product = operation.operator in _MATRIX_PRODUCTS
        placed = [earlier for earlier in dependencies[operation] if earlier in lanes]
        if placed:
            last = max(placed, key=lambda earlier: (ends[earlier], lanes[earlier] is Lane.CALLER))
            ready_at = ends[last]
            lane = lanes[last]
            if is_product and max(ready_at, free_at[lane.other]) + head_start < free_at[lane]:
                lane = lane.other
        elif is_product:
            ready_at = 0.0
            lane = min(Lane, key=free_at.__getitem__)
        else:
            continue
        lanes[operation] = lane
        free_at[lane] = max(ready_at, free_at[lane]) + times[operation]
        ends[operation] = free_at[lane]
    _add_what_one_lane_needs(lanes, operations, dependencies)
    return lanes


def _add_what_one_lane_needs(lanes: Lanes, operations: Sequence[Operation], dependencies: Dependencies) -> None:
    """Of the operations that were left out, put each in the lane that needs it, unless both do."""
    needed_by: dict[Operation, set[Lane]] = defaultdict(set)
    for operation in reversed(operations):
        if operation not in lanes and len(needed_by[operation]) == 1:
            (lanes[operation],) = needed_by[operation]
        for earlier in dependencies[operation]:
            needed_by[earlier].update([lanes[operation]] if operation in lanes else Lane)


def _cut_into_pieces(operations: Sequence[Operation], dependencies: Dependencies, lanes: Lanes) -> list[Piece]:
    """The operations that have no lane are the opening, with which the caller begins."""
    opening = [operation for operation in operations if operation not in lanes]
    operations = opening + [operation for operation in operations if operation in lanes]
    lanes = lanes | dict.fromkeys(opening, Lane.CALLER)
    awaited = _find_waits(operations, dependencies, lanes, len(opening))
    ends_a_piece = set(awaited.values())

    pieces: list[Piece] = []
    open_pieces: dict[Lane, Piece] = {}
    piece_counts = dict.fromkeys(Lane, 0)
    piece_numbers: dict[Operation, int] = {}
    for operation in operations:
        lane = lanes[operation]
        # A piece that has had no matrix product yet may as well do its waiting first.
        if lane not in open_pieces or (operation in awaited and open_pieces[lane].has_product):
            open_pieces[lane] = Piece(lane)
            pieces.append(open_pieces[lane])
            piece_counts[lane] += 1
        if operation in awaited:
            open_pieces[lane].waits_for = piece_numbers[awaited[operation]]
        open_pieces[lane].operations.append(operation)
        piece_numbers[operation] = piece_counts[lane]
        if operation in ends_a_piece:
            del open_pieces[lane]
    return sorted(pieces, key=lambda piece: operations.index(piece.operations[-1]))


def _find_waits(
    operations: Sequence[Operation], dependencies: Dependencies, lanes: Lanes, opening_length: int
) -> dict[Operation, Operation]:
    """Map each operation that must wait for the other lane to the last that it waits for there."""
    indices = {operation: index for index, operation in enumerate(operations)}
    seen_up_to = dict.fromkeys(Lane, -1)
    awaited = {}
    for operation in operations:
        lane = lanes[operation]
        needed = [indices[earlier] for earlier in dependencies[operation] if lanes[earlier] is lane.other]
        if needed and max(needed) > seen_up_to[lane]:
            seen_up_to[lane] = max(*needed, opening_length - 1)  # One wait for all of the opening saves many cuts.
            awaited[operation] = operations[seen_up_to[lane]]
    return awaited


def _time_of_plan(pieces: Sequence[Piece], times: dict[Operation, float]) -> float:
    ends = {lane: [0.0] for lane in Lane}  # Entry n is when n of the lane's pieces are over.
    for piece in pieces:
        start = ends[piece.lane][-1]
        if piece.waits_for or piece.lane is Lane.HELPER:
            start = max(start, ends[piece.lane.other][piece.waits_for] + _WAKE_TIME)
        ends[piece.lane].append(start + _PIECE_TIME + sum(times[operation] for operation in piece.operations))
    return max(ends[Lane.CALLER][-1], ends[Lane.HELPER][-1] + _WAKE_TIME)
