"""Building IF and WHILE from functions that fill their subgraphs."""

from collections.abc import Callable, Sequence

from encircle.errors import UnsupportedError
from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.graph import Value
from encircle.ir.operators.table import Result

Block = Callable[..., Sequence[Value]]
"""Takes a builder, then the loop's state if there is one. It may read values of any enclosing graph."""


def branch(b: Builder, condition: Value, then: Block, otherwise: Block) -> list[Value]:
    arms = b.nested(), b.nested()
    for arm, block in zip(arms, (then, otherwise), strict=True):
        arm.graph.sink.set_inputs([arm.local(value) for value in block(arm)])
    outer = _share_captures(arms)
    results = [_either(*pair) for pair in zip(arms[0].graph.outputs, arms[1].graph.outputs, strict=True)]
    return b.emit_all("IF", b.reshape(condition, ()), *outer, graphs=(arms[0].graph, arms[1].graph), results=results)


def loop(b: Builder, state: Sequence[Value], proceed: Callable[..., Value], step: Block) -> list[Value]:
    """The last state of `while proceed(state): state = step(state)`. Sizes that a step changes are left open."""
    forms: list[Result] = [(value.dtype, value.shape) for value in state]
    while True:
        body = b.nested()
        before = _open_inputs(body, forms)
        after = [body.local(value) for value in step(body, *before)]
        settled = [_either(old, new, form) for old, new, form in zip(before, after, forms, strict=True)]
        if settled == forms:
            break
        forms = settled
        for op in body.graph.ops:
            op.erase()
    test = b.nested()
    test.graph.sink.set_inputs([test.local(test.reshape(proceed(test, *_open_inputs(test, forms)), ()))])
    outer = _share_captures((test, body))
    body.graph.sink.set_inputs([*after, *body.graph.inputs[len(state) :]])
    results = [*forms, *((value.dtype, value.shape) for value in outer)]
    return b.emit_all("WHILE", *state, *outer, graphs=(test.graph, body.graph), results=results)[: len(state)]


def _open_inputs(b: Builder, forms: Sequence[Result]) -> list[Value]:
    for dtype, sizes in forms:
        value = b.graph.add_input(dtype, tuple(dims.symbol() if size is None else size for size in sizes))
        if None in sizes:
            b.emit_all("NAME_SHAPE", value, names=value.shape)
    return list(b.graph.inputs)


def _either(one: Value, other: Value, form: Result | None = None) -> Result:
    """The type and shape that cover both values, and leave open what `form` does."""
    if (one.dtype, one.rank) != (other.dtype, other.rank):
        raise UnsupportedError(f"a result is {one} on one path and {other} on another, and TFLite needs one rank")
    sizes = form[1] if form else one.shape
    return one.dtype, tuple(size if size == second else None for size, second in zip(sizes, other.shape, strict=True))


def _share_captures(builders: Sequence[Builder]) -> list[Value]:
    """Give the subgraphs the same inputs: their own, then all that any of them reads from outside."""
    outer = list({value: None for builder in builders for value in builder.captured})
    for builder in builders:
        own = builder.graph.inputs[: len(builder.graph.inputs) - len(builder.captured)]
        builder.graph.inputs = own + [builder.local(value) for value in outer]
    return outer
