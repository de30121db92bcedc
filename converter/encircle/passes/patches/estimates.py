"""Estimates what a run of operators costs in each grid of patches, without building any of them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from encircle.analysis.liveness import bytes_of
from encircle.analysis.memory_plan import scratch_bytes
from encircle.analysis.work import multiply_adds
from encircle.ir import Array, Op, Value
from encircle.ir.operators.windows import Border
from encircle.passes.patches.spans import HEIGHT, IMAGE_AXES, WIDTH, Run, Span, readings, share_of, size_of


class Prices(NamedTuple):
    """Gives the bytes that the runtime keeps for each operator and its results, whether it is running or not."""

    of_operator: Callable[[Op], int]
    of_copy: int
    """This is for a SLICE, a PAD or a CONCATENATION that a patch adds."""


class Estimates(NamedTuple):
    """Holds a table for each cost, by the number of rows and then of columns."""

    peak: Array
    """These bytes are live at once. They are infinite for a single patch, and for a grid with an empty one."""
    overhead: Array
    """The runtime keeps so many more bytes."""
    work: Array
    """So many more multiply-adds are done, where each element that an operator writes counts as one."""


class _Grids:
    """Lays the patches of all grids side by side: along an axis, first the one patch, then the two, and so on."""

    def __init__(self, counts: Sequence[int]) -> None:
        self.counts = np.array(counts)
        self.count = np.repeat(self.counts, counts)
        self.index = np.concatenate([np.arange(count) for count in counts])
        self.firsts = np.flatnonzero(self.index == 0)
        self.patches = np.outer(self.counts, self.counts)

    def reduced(self, how: np.ufunc, table: Array) -> Array:
        """Reduce a table of all patches to one of all grids."""
        return np.asarray(how.reduceat(how.reduceat(table, self.firsts, 0), self.firsts, 1))


def estimate(run: Run, counts: Sequence[int], prices: Prices, *, entering: int, passing: int) -> Estimates:
    """Estimate each grid. `entering` bytes are live before the run, and `passing` of them are still live after it."""
    grids = _Grids(counts)
    down, across = (readings(run, axis, grids.index, grids.count) for axis in IMAGE_AXES)
    last_users = {x: op for op in run.windows for x in op.inputs} | dict.fromkeys(run.exits)
    nothing = np.zeros((len(grids.index),) * 2)
    held: dict[Value, Array] = {}
    peak, copies, work, is_empty = nothing, nothing, nothing, nothing > 0
    for op, window in run.windows.items():
        rows, columns = down[op], across[op]
        before = sum(held.values(), nothing)
        for x, span in rows.operands.items():
            part = _bytes(x, span, columns.operands[x])
            is_empty = is_empty | np.logical_or.outer(span.length <= 0, columns.operands[x].length <= 0)
            is_sliced = part < held.get(x, bytes_of(x))
            before, copies = before + part * is_sliced, copies + is_sliced
        results = {y: _bytes(y, rows.result, columns.result) for y in op.outputs}
        is_padded = np.logical_or.outer(sum(rows.padding) > 0, sum(columns.padding) > 0)
        step = sum(results.values(), nothing)
        if window.border is Border.ZEROS:  # The padded copy takes the place of the operand.
            step, copies = np.maximum(step, part * is_padded), copies + is_padded
        peak = np.maximum(peak, before + step + scratch_bytes(op))
        work = work + np.outer(rows.result.length, columns.result.length) * _work(op) / _positions(op.output)
        held = {x: size for x, size in (held | results).items() if last_users.get(x, op) is not op}

    finished = nothing
    for y in run.exits:
        rows_of, columns_of = (share_of(y, axis, grids.index, grids.count) for axis in IMAGE_AXES)
        is_empty = is_empty | np.logical_or.outer(rows_of.length <= 0, columns_of.length <= 0)
        done = rows_of.begin[:, None] * size_of(y, WIDTH) + np.outer(rows_of.length, columns_of.begin)
        finished = finished + done * bytes_of(y) / _positions(y)
    exits = [bytes_of(y) for y in run.exits]
    peak = np.maximum(grids.reduced(np.maximum, entering + finished + peak), passing + sum(exits) + max(exits))
    joins = len(exits) * (np.outer(grids.counts, grids.counts > 1) + (grids.counts > 1)[:, None])
    overhead = (grids.patches - 1) * sum(map(prices.of_operator, run.windows))
    return Estimates(
        np.where(grids.reduced(np.logical_or, is_empty) | (grids.patches == 1), np.inf, peak),
        overhead + (grids.reduced(np.add, copies) + joins) * prices.of_copy,
        np.maximum(grids.reduced(np.add, work) - sum(map(_work, run.windows)), 0),
    )


def _bytes(value: Value, rows: Span, columns: Span) -> Array:
    return np.outer(rows.length * (bytes_of(value) / _positions(value)), columns.length)


def _positions(value: Value) -> int:
    return size_of(value, HEIGHT) * size_of(value, WIDTH)


def _work(op: Op) -> int:
    return multiply_adds(op) + sum(_positions(y) * size_of(y, 0) * size_of(y, 3) for y in op.outputs)
