"""Builds IF, WHILE and counted loops from functions that fill their subgraphs, and may read enclosing graphs."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from encircle.errors import UnsupportedError
from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.dims import INT32_MAX, Dim, Shape
from encircle.ir.dtypes import BOOL, INT32
from encircle.ir.graph import Op, Value
from encircle.ir.operators.table import Result

Block = Callable[..., Sequence[Value]]
"""Fills a subgraph. It takes a builder, and then the loop's state if there is one."""


class Turn(NamedTuple):
    """Holds what one step of a counted loop gives. `proceed` is None if the step never ends the loop."""

    state: Sequence[Value]
    rows: Sequence[Value] = ()
    proceed: Value | None = None


Step = Callable[[Builder, Value, Sequence[Value]], Turn]
"""Fills a counted loop's body. It takes the step's index, as a constant of one int32 dimension, and the state."""
Finish = Callable[[Sequence[Value]], Value]
"""Makes a result from the loop's last state."""


def branch(b: Builder, condition: Value, then: Block, otherwise: Block) -> list[Value]:
    """Emit an IF, and return its results."""
    arms = b.nested(), b.nested()
    return join(b, condition, arms, [block(arm) for arm, block in zip(arms, (then, otherwise), strict=True)])


def join(b: Builder, condition: Value, arms: Sequence[Builder], results: Sequence[Sequence[Value]]) -> list[Value]:
    """Emit the IF of two nested builders that are filled already, and return its results."""
    may_fail = any(arm.failures for arm in arms)
    if may_fail:
        results = [[*values, any_failure(arm)] for arm, values in zip(arms, results, strict=True)]
    forms = [_cover((one.dtype, one.shape), other) for one, other in zip(*results, strict=True)]
    for arm, values in zip(arms, results, strict=True):
        arm.graph.sink.set_inputs([arm.local(value) for value in values])
    outer = _share_captures(arms, [[], []])
    graphs = tuple(arm.graph for arm in arms)
    joined = b.emit_all("IF", b.reshape(condition, ()), *outer, graphs=graphs, results=forms)
    if may_fail:
        b.failures[joined.pop()] = b.origin
    return joined


def any_failure(b: Builder) -> Value:
    """Return a boolean scalar that is true if any of the builder's failures occurs."""
    if not b.failures:
        return b.constant(False, BOOL)
    return functools.reduce(functools.partial(b.binary, "LOGICAL_OR"), b.failures)


def guarded(b: Builder, outputs: Sequence[Value]) -> list[Value]:
    """Return the model's outputs, with one made to depend on a check that none of the builder's failures occurs."""
    results = list(outputs)
    if not b.failures:
        return results
    index = next((index for index, value in enumerate(outputs) if value.size != 0), None)
    if index is None:
        raise UnsupportedError("a run may have to fail, and every output is empty, so the file could not report it")
    b.origin = next(iter(b.failures.values()))
    zero = b.emit("FAIL_IF", any_failure(b))
    results[index] = b.gather(b.unsqueeze(outputs[index], 0), zero, 0)
    return results


def inline(b: Builder, nested: Builder) -> None:
    """Move what a nested builder holds into `b`. Its values stay valid."""
    for outer, local in nested.captured.items():
        local.replace_with(b.local(outer))
    for op in nested.graph.ops:
        for value in op.outputs:
            value.graph = b.graph
    b.graph.ops += nested.graph.ops
    b.failures |= nested.failures


def discard(nested: Builder) -> None:
    for op in nested.graph.ops:
        op.erase()


def loop(
    b: Builder, state: Sequence[Value], proceed: Callable[..., Value], step: Block, *, longest: Dim | None = None
) -> list[Value]:
    """Emit `while proceed(state): state = step(state)`, and return the last state."""
    return Loop(b, state, step, longest).close(proceed)


class Loop:
    """Builds a WHILE whose body is filled, and which can take more state until it is closed.

    Dimensions that a step changes become dynamic, and never pass `longest` if that is given. What `step` returns beyond
    the next state is in `extras`.
    """

    def __init__(self, b: Builder, state: Sequence[Value], step: Block, longest: Dim | None = None) -> None:
        self.outer = b
        self._initial = list(state)
        self._forms: list[Result] = [(value.dtype, value.shape) for value in state]
        while True:
            self.body = b.nested()
            self.before = [_state_input(self.body, form, longest) for form in self._forms]
            results = list(step(self.body, *self.before))
            self._after, self.extras = results[: len(state)], results[len(state) :]
            covered = [_cover(form, value) for form, value in zip(self._forms, self._after, strict=True)]
            if covered == self._forms:
                return
            self._forms = covered
            discard(self.body)

    def carry(
        self, initial: Value, advance: Callable[[Value], Value], *, grows: bool = False, row_size: Dim | None = None
    ) -> int:
        """Add a tensor to the state, and return its position.

        One that `grows` may change any of its dimensions. `row_size` says how many elements it gains in each step.
        """
        self._initial.append(initial)
        self._forms.append((initial.dtype, (None,) * initial.rank if grows else initial.shape))
        self.before.append(_state_input(self.body, self._forms[-1], row_size=row_size))
        self._after.append(advance(self.before[-1]))
        return len(self._after) - 1

    def close(self, proceed: Callable[..., Value]) -> list[Value]:
        """Emit the WHILE, and return the last state. `proceed` takes a builder and the state."""
        body, test = self.body, self.outer.nested()
        may_fail = bool(body.failures)
        if may_fail:
            self.carry(body.constant(False, BOOL), lambda failed: body.binary("LOGICAL_OR", failed, any_failure(body)))
        tested = [_state_input(test, form) for form in self._forms]
        test.graph.sink.set_inputs([test.local(test.reshape(proceed(test, *tested), ()))])
        after = [body.local(value) for value in self._after]
        outer = _share_captures((test, body), (tested, self.before))
        body.graph.sink.set_inputs([*after, *body.graph.inputs[len(after) :]])
        results = [*self._forms, *((value.dtype, value.shape) for value in outer)]
        graphs = test.graph, body.graph
        last = self.outer.emit_all("WHILE", *self._initial, *outer, graphs=graphs, results=results)[: len(after)]
        if may_fail:
            self.outer.failures[last.pop()] = self.outer.origin
        return last


def add_input(op: Op, value: Value) -> None:
    """Hand `value` to the subgraphs of a finished IF or WHILE, as their last input."""
    op.set_inputs([*op.inputs, value])
    for graph in op.graphs:
        graph.add_input(value.dtype, value.shape)
    if op.kind == "WHILE":
        body = op.graphs[1]
        body.sink.set_inputs([*body.outputs, body.inputs[-1]])
        op.outputs.append(Value(value.dtype, value.shape, op.output.graph, op))
        op.attrs = op.attrs | {"results": [*op.attrs["results"], (value.dtype, value.shape)]}


def _state_input(b: Builder, form: Result, longest: Dim | None = None, row_size: Dim | None = None) -> Value:
    dtype, sizes = form
    value = b.graph.add_input(dtype, tuple(dims.symbol() if size is None else size for size in sizes))
    if None in sizes:
        b.emit_all("NAME_SHAPE", value, names=value.shape, longest=longest, row_size=row_size)
    return value


def _cover(form: Result, value: Value) -> Result:
    """Return `form`, with None for the dimensions in which `value` may differ from it."""
    dtype, sizes = form
    if (dtype, len(sizes)) != (value.dtype, value.rank):
        raise UnsupportedError(
            f"a result is {dtype} of rank {len(sizes)} on one path and {value.dtype} of rank {value.rank} on another,"
            " and TFLite needs one type and rank"
        )
    return dtype, tuple(size if size == other else None for size, other in zip(sizes, value.shape, strict=True))


def _share_captures(builders: Sequence[Builder], own_inputs: Sequence[Sequence[Value]]) -> list[Value]:
    """Give the subgraphs the same inputs: their own, then all that any of them reads from outside."""
    outer = list({value: None for builder in builders for value in builder.captured})
    for builder, own in zip(builders, own_inputs, strict=True):
        shared = [builder.local(value) for value in outer]
        builder.graph.inputs = [*own, *shared]
    return outer


def iterate(
    b: Builder, count: Dim, state: Sequence[Value], step: Step, *, proceed: Value | None = None, reverse: bool = False
) -> tuple[list[Value], list[Value]]:
    """Emit a loop of up to `count` steps, and return its last state and the stacked rows of all steps.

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
    """Return symbols for the elements of an int32 tensor, which must lie between 0 and `high`."""
    assert isinstance(sizes.size, int)
    names = tuple(dims.symbol(high=high) for _ in range(sizes.size))
    b.emit_all("NAME_VALUES", sizes, names=names)
    return names


def _write(loop: Loop, row: Value, count: Dim) -> Finish:
    """Write each row into a tensor of the final size, so that no shape in the body changes."""
    b, body = loop.outer, loop.body
    begin = body.mul(loop.before[0], body.sizes([1] + [0] * row.rank))
    room = b.full((dims.maximum(count, 1), *row.shape), 0, row.dtype)  # A row must fit even if no step runs.
    position = loop.carry(room, lambda rows: body.emit("DYNAMIC_UPDATE_SLICE", rows, body.unsqueeze(row, 0), begin))
    return lambda last: b.slice(last[position], 0, 0, count)


def _append(loop: Loop, row: Value, start: dims.Moment) -> Finish:
    """Join flattened rows, and reshape them after the loop. Their number or shape is not known before it."""
    b, body = loop.outer, loop.body
    flat = body.reshape(row, [row.size])
    found = [size for size in row.shape if not start.knows(size)]
    nothing, row_size = b.constant([], row.dtype), None if found else row.size
    position = loop.carry(nothing, lambda rows: body.concat([rows, flat], 0), grows=True, row_size=row_size)
    sizes_position = loop.carry(b.sizes([0] * len(found)), lambda _: body.sizes(found)) if found else None

    def finish(last: Sequence[Value]) -> Value:
        sizes = iter(() if sizes_position is None else _name(b, last[sizes_position]))
        shape = [size if start.knows(size) else next(sizes) for size in row.shape]
        return b.reshape(last[position], [*_name(b, last[0]), *shape])

    return finish
