"""Building IF and WHILE from functions that fill their subgraphs, and may read values of any enclosing graph."""

import functools
from collections.abc import Callable, Sequence

from encircle.errors import UnsupportedError
from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.dims import Dim
from encircle.ir.dtypes import BOOL
from encircle.ir.graph import Op, Value
from encircle.ir.operators.table import Result

Block = Callable[..., Sequence[Value]]
"""Takes a builder, then the loop's state if there is one."""


def branch(b: Builder, condition: Value, then: Block, otherwise: Block) -> list[Value]:
    arms = b.nested(), b.nested()
    return join(b, condition, arms, [block(arm) for arm, block in zip(arms, (then, otherwise), strict=True)])


def join(b: Builder, condition: Value, arms: Sequence[Builder], results: Sequence[Sequence[Value]]) -> list[Value]:
    """The IF of two nested builders that are filled already."""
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
    if not b.failures:
        return b.constant(False, BOOL)
    return functools.reduce(functools.partial(b.binary, "LOGICAL_OR"), b.failures)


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
    """The last state of `while proceed(state): state = step(state)`."""
    return Loop(b, state, step, longest).close(proceed)


class Loop:
    """A WHILE whose body is filled, and which can take more state until it is closed.

    Sizes that a step changes are left open, and never pass `longest` if that is given. What `step` returns beyond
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

    def carry(self, initial: Value, advance: Callable[[Value], Value], *, grows: bool = False) -> int:
        """Add to the state, and say at which place. What `grows` may change any of its sizes."""
        self._initial.append(initial)
        self._forms.append((initial.dtype, (None,) * initial.rank if grows else initial.shape))
        self.before.append(_state_input(self.body, self._forms[-1]))
        self._after.append(advance(self.before[-1]))
        return len(self._after) - 1

    def close(self, proceed: Callable[..., Value]) -> list[Value]:
        """The last state. `proceed` takes a builder and the state."""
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


def _state_input(b: Builder, form: Result, longest: Dim | None = None) -> Value:
    dtype, sizes = form
    value = b.graph.add_input(dtype, tuple(dims.symbol() if size is None else size for size in sizes))
    if None in sizes:
        b.emit_all("NAME_SHAPE", value, names=value.shape, longest=longest)
    return value


def _cover(form: Result, value: Value) -> Result:
    """`form`, with the sizes left open in which `value` may differ from it."""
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
