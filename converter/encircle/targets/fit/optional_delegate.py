"""Rewrites the forms that an optional delegate computes wrongly, in the way that costs the CPU least.

Most operators only get more axes: as many as the delegate needs, or more than it takes. That changes no value and no
kernel. Nothing is refused: an operator that has no cure stays as it is.
"""

from collections.abc import Iterator
from functools import partial

from encircle.analysis.intervals import Interval, Intervals
from encircle.ir import INT32, INT64, Builder, Graph, Op, Value, dims
from encircle.ir.roles import data_types, rank_of
from encircle.passes.rewriting import Replacement, Rule, rewrite
from encircle.targets.decompositions import decompositions_of
from encircle.targets.fit.quantized_rewrites import keep_quantization
from encircle.targets.fit.ranks import with_leading_zeros, with_more_axes
from encircle.targets.fit.search import replace_step, try_rule
from encircle.targets.spec.gpu_forms import is_declined_for_operands
from encircle.targets.spec.target import FORMS, Lack, Target

_CHEAPLY_DECOMPOSED = ("FULLY_CONNECTED", "NOT_EQUAL", "REVERSE_V2")
"""The decompositions of these cost the CPU little, and stay on the delegate."""
_DEEPEST = 3
"""A cure may need cures for its own steps, down to this depth."""


def has_data_dependent_sizes(graph: Graph) -> bool:
    """Return whether a size depends on the data. A GPU delegate then reports an error, so its cures gain nothing."""
    known = {symbol for x in graph.inputs for size in x.shape for symbol in dims.symbols(size)}
    dynamic = (x for op in graph.ops for x in op.outputs if not x.is_static)
    return any(not known.issuperset(dims.symbols(size)) for x in dynamic for size in x.shape)


def overflows_int32(graph: Graph) -> bool:
    """Return whether even small inputs push int64 arithmetic beyond int32, as they do in a hash.

    The CPU behind a delegate then keeps int64 inside the graph, although --int32 would allow it to wrap around.
    A dynamic dimension, which may be the largest int32, is no such input.
    """
    intervals = Intervals(unknown=Interval.symmetric(2**15))
    products = (op for op in graph.all_ops() if op.kind == "MUL" and op.output.dtype == INT64)
    return any(
        all(intervals.of(x).magnitude < dims.INT32_MAX - 1 for x in op.inputs)
        and not intervals.of(op.output).fits(INT32)
        for op in products
    )


def avoid_delegate_faults(graph: Graph, delegate: Target) -> None:
    """Cure each operator that the delegate would compute wrongly. The graph's own target is the delegate's fallback."""
    faulty = {op for op in graph.all_ops() if _may_get_wrong(op, delegate)}
    if updates := {op for op in faulty if op.kind == "DYNAMIC_UPDATE_SLICE"}:
        in_loops = _lift_loop_rows(graph, updates, delegate.tensors.rank)
        faulty = {op for op in graph.all_ops() if op not in in_loops and _may_get_wrong(op, delegate)}
    if faulty:
        rewrite(graph, lambda b, op: _cured(b, op, delegate, _DEEPEST) if op in faulty else None)
        rewrite(graph, _merged_reshapes)


def _merged_reshapes(b: Builder, op: Op) -> Replacement:
    """Merge two reshapes in a row, as between neighbours that got the same axes."""
    if op.kind != "RESHAPE" or not (inner := op.inputs[0].made_by("RESHAPE")):
        return None
    if op.output.quantization != inner.inputs[0].quantization:
        return None
    return b.reshape(inner.inputs[0], op.output.shape)


def _may_get_wrong(op: Op, delegate: Target) -> bool:
    """Return whether the delegate would take `op` and get it wrong. It takes more narrow integers than it lists."""
    kernel = delegate.operators.get(op.kind)
    if kernel is None or not op.outputs or not any(FORMS[name].is_of(op) for name in kernel.wrong):
        return False
    if rank_of(op) > delegate.rank_limit(op.kind) or is_declined_for_operands(op):
        return False
    objection = delegate.objection(op)
    if objection is not None and objection.lack is Lack.TYPE:
        return all(dtype.itemsize < INT32.itemsize for dtype in data_types(op))
    return objection is not None and objection.lack is Lack.FAULT


def _cured(b: Builder, op: Op, delegate: Target, depth: int) -> list[Value] | None:
    def settle(inner_depth: int, steps: list[Op]) -> bool:
        live = (step for step in steps if not step.erased)
        return all(keep_quantization(b, step, op) and _settle(b, step, delegate, inner_depth) for step in live)

    if not depth:
        return None
    for rule, inner_depth in _rules(op, delegate, depth):
        if (results := try_rule(b, op, rule, partial(settle, inner_depth))) is not None:
            return results
    return None


def _rules(op: Op, delegate: Target, depth: int) -> Iterator[tuple[Rule, int]]:
    """Yield the cures for `op`, the cheapest first, each with the depth that is left for its own steps."""
    limit = delegate.tensors.rank
    yield from ((partial(with_more_axes, rank=rank), 0) for rank in range(max(rank_of(op), 1), limit + 1))
    declining = partial(with_more_axes, rank=limit + 1), 0
    if op.kind not in _CHEAPLY_DECOMPOSED:
        yield declining
    yield from ((partial(_with_activation, rule), depth - 1) for rule in decompositions_of(op))
    yield declining


def _with_activation(decomposition: Rule, b: Builder, op: Op) -> Replacement:
    """Apply a decomposition, and put the fused activation on its last ADD, or on each step of the operator's kind."""
    start = len(b.graph.ops)
    result = decomposition(b, op)
    activation = op.activation
    if not activation or not isinstance(result, Value):
        return result
    if addition := result.made_by("ADD"):
        return b.redo(addition, *addition.inputs, activation=activation)
    layers = [step for step in b.graph.ops[start:] if step.kind == op.kind]
    for layer in layers:
        layer.attrs["activation"] = activation
    return result if layers else None


def _settle(b: Builder, step: Op, delegate: Target, depth: int) -> bool:
    """Emit a step of a cure, or the step's own cure. Return whether that was possible."""
    if step.erased:
        return True
    if not delegate.host.takes(step):
        return False
    if _may_get_wrong(step, delegate):
        return replace_step(step, _cured(b, step, delegate, depth))
    b.graph.ops.append(step)
    return True


def _lift_loop_rows(graph: Graph, updates: set[Op], rank: int) -> set[Op]:
    """Give the loop states that the `updates` write `rank` axes outside the loop, so that no iteration reshapes them.

    Return those of the DYNAMIC_UPDATE_SLICE operators that write a loop's state.
    """
    in_loops: set[Op] = set()
    for each in graph.walk():
        for loop in each.sweep():
            positions = _written_states(loop, updates) if loop.kind == "WHILE" else {}
            in_loops.update(positions.values())
            b = Builder(each, loop.origin)
            with each.inserting(before=loop):
                lifted = [position for position in positions if _lift_state(b, loop, position, rank)]
            for position in lifted:
                _lift_update(positions[position], loop.graphs[1], rank)
                old = loop.outputs[position]
                loop.outputs[position] = Value(old.dtype, (1,) * (rank - old.rank) + old.shape, each, loop)
                old.replace_with(b.reshape(loop.outputs[position], old.shape))
            if lifted:
                loop.attrs["results"] = [(result.dtype, result.shape) for result in loop.outputs]
        each.prune()
    return in_loops


def _written_states(loop: Op, updates: set[Op]) -> dict[int, Op]:
    """Find the states that nothing reads but the update that makes their next value."""
    test, body = loop.graphs
    written = {}
    for position, (before, after) in enumerate(zip(body.inputs, body.outputs, strict=True)):
        update = after.producer
        if update is None or update not in updates or update.inputs[0] is not before or before.quantization:
            continue
        if len(before.users) == len(after.users) == body.outputs.count(after) == 1 and not test.inputs[position].users:
            written[position] = update
    return written


def _lift_state(b: Builder, loop: Op, position: int, rank: int) -> bool:
    """Give one state of a loop `rank` axes, and return whether that was possible without computing sizes."""
    start = b.with_rank(loop.inputs[position], rank)
    if start.producer and FORMS["open_settings"].is_of(start.producer):
        return False
    loop.set_inputs([start if at == position else x for at, x in enumerate(loop.inputs)])
    for state in (inner.inputs[position] for inner in loop.graphs):
        state.shape = (1,) * (rank - state.rank) + state.shape
        state.name = state.order = None
    return True


def _lift_update(update: Op, body: Graph, rank: int) -> None:
    b = Builder(body, update.origin)
    rows, row, begin = update.inputs
    with body.inserting(before=update):
        update.set_inputs([rows, b.with_rank(row, rank), with_leading_zeros(b, begin, rank)])
    update.output.shape, update.output.name, update.output.order = rows.shape, None, None
