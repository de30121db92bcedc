"""Counted loops that stack a row from each step: what Loop, Scan and the recurrent layers have in common."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.control import Loop, discard
from encircle.ir.dims import INT32_MAX, Dim, Shape
from encircle.ir.dtypes import BOOL, INT32
from encircle.ir.graph import Value


class Turn(NamedTuple):
    """What one step gives. `proceed` is None where the step never ends the loop."""

    state: Sequence[Value]
    rows: Sequence[Value] = ()
    proceed: Value | None = None


Step = Callable[[Builder, Value, Sequence[Value]], Turn]
"""Takes the step's index, as a constant of one int32 dimension, and the state."""
Finish = Callable[[Sequence[Value]], Value]
"""Makes a result from the loop's last state."""


def iterate(
    b: Builder, count: Dim, state: Sequence[Value], step: Step, *, proceed: Value | None = None, reverse: bool = False
) -> tuple[list[Value], list[Value]]:
    """The last state and the stacked rows of up to `count` steps.

    A `reverse` loop must not end early, and the shape of its rows must be known before it.
    """
    start, stoppable = dims.Moment(), proceed is not None

    def advance(body: Builder, counter: Value, *before: Value) -> list[Value]:
        nonlocal stoppable
        (index,) = _name(body, counter, max(dims.bounds(count)[1] - 1, 0))
        turn = step(body, body.constant(index, INT32), before)
        stoppable = stoppable or turn.proceed is not None
        return [body.add(counter, -1 if reverse else 1), *turn.state, turn.proceed or _true(b), *turn.rows]

    loop = Loop(b, [b.constant(count - 1 if reverse else 0, INT32), *state], advance)
    again, *rows = loop.extras
    if count == 0:
        discard(loop.body)
        shapes = [[size if start.knows(size) else 0 for size in row.shape] for row in rows]
        return list(state), [b.full((0, *shape), 0, row.dtype) for row, shape in zip(rows, shapes, strict=True)]
    flag = loop.carry(b.reshape(proceed or _true(b), ()), lambda _: loop.body.reshape(again, ())) if stoppable else None

    def unfinished(test: Builder, counter: Value, *rest: Value) -> Value:
        in_range = test.less(-1, counter) if reverse else test.less(counter, count)
        if flag is None:
            return in_range
        return rest[flag - 1] if count == INT32_MAX else test.binary("LOGICAL_AND", in_range, rest[flag - 1])

    def stack(row: Value) -> Finish:
        if not stoppable and all(map(start.knows, row.shape)):
            return _write(loop, row, count)
        assert not reverse
        return _append(loop, row, start)

    finishes = [stack(row) for row in rows]
    last = loop.close(unfinished)
    return last[1 : 1 + len(state)], [finish(last) for finish in finishes]


def _true(b: Builder) -> Value:
    return b.constant(True, BOOL)


def _name(b: Builder, sizes: Value, high: int = INT32_MAX) -> Shape:
    """Symbols for the elements of an int32 tensor that lie between 0 and `high`."""
    assert isinstance(sizes.size, int)
    names = tuple(dims.symbol(high=high) for _ in range(sizes.size))
    b.emit_all("NAME_VALUES", sizes, names=names)
    return names


def _write(loop: Loop, row: Value, count: Dim) -> Finish:
    """Rows go into a tensor of the final size, so that no shape in the body changes."""
    b, body = loop.outer, loop.body
    begin = body.mul(loop.before[0], body.sizes([1] + [0] * row.rank))
    room = b.full((dims.maximum(count, 1), *row.shape), 0, row.dtype)  # a row must fit even if no step runs
    place = loop.carry(room, lambda rows: body.emit("DYNAMIC_UPDATE_SLICE", rows, body.unsqueeze(row, 0), begin))
    return lambda last: b.slice(last[place], 0, 0, count)


def _append(loop: Loop, row: Value, start: dims.Moment) -> Finish:
    """For rows whose number or shape is not known before the loop: joins them flat, and reshapes them after it."""
    b, body = loop.outer, loop.body
    flat = body.reshape(row, [row.size])
    place = loop.carry(b.constant([], row.dtype), lambda rows: body.concat([rows, flat], 0), grows=True)
    found = [size for size in row.shape if not start.knows(size)]
    sizes_place = loop.carry(b.sizes([0] * len(found)), lambda _: body.sizes(found)) if found else None

    def finish(last: Sequence[Value]) -> Value:
        sizes = iter(() if sizes_place is None else _name(b, last[sizes_place]))
        shape = [size if start.knows(size) else next(sizes) for size in row.shape]
        return b.reshape(last[place], [*_name(b, last[0]), *shape])

    return finish
