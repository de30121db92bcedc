"""Rewrites the forms that an optional delegate computes wrongly, in the way that costs the CPU least.

Most operators only get more axes: as many as the delegate needs, or more than it takes. That changes no value and no
kernel. Nothing is refused: an operator that has no cure stays as it is.
"""

from collections.abc import Iterator
from functools import partial

from encircle.analysis.intervals import Interval, Intervals
from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.dtypes import INT32, INT64
from encircle.ir.graph import Graph, Op, Value
from encircle.ir.roles import data_types, rank_of
from encircle.passes.rewriting import Replacement, Rule, reemitted, rewrite
from encircle.targets.decompositions import decompositions_of
from encircle.targets.fit.quantized_steps import keep_quantization
from encircle.targets.fit.ranks import with_leading_zeros, with_more_axes
from encircle.targets.spec.gpu_forms import is_declined_for_operands
from encircle.targets.spec.target import FORMS, Lack, Target

_CHEAPLY_DECOMPOSED = ("FULLY_CONNECTED", "NOT_EQUAL", "REVERSE_V2")
"""The decompositions of these cost the CPU little, and stay on the delegate."""
_DEEPEST = 3
"""A cure may need cures for its own steps, down to this depth."""


def has_data_dependent_sizes(graph: Graph) -> bool:
    """A GPU delegate does not load such a graph and says so, and so its cures would cost and gain nothing."""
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
    """`delegate` has the graph's own target as its fallback."""
    faulty = {op for op in graph.all_ops() if _may_get_wrong(op, delegate)}
    if updates := {op for op in faulty if op.kind == "DYNAMIC_UPDATE_SLICE"}:
        in_loops = _lift_loop_rows(graph, updates, delegate.tensors.rank)
        faulty = {op for op in graph.all_ops() if op not in in_loops and _may_get_wrong(op, delegate)}
    if faulty:
        rewrite(graph, lambda b, op: _cured(b, op, delegate, _DEEPEST) if op in faulty else None)
        rewrite(graph, _merged_reshapes)


def _merged_reshapes(b: Builder, op: Op) -> Replacement:
    """Neighbours that got the same axes need no RESHAPE between them."""
    if op.kind != "RESHAPE" or not (inner := op.inputs[0].made_by("RESHAPE")):
        return None
    if op.output.quantization != inner.inputs[0].quantization:
        return None
    merged = b.reshape(inner.inputs[0], op.output.shape)
    merged.quantization = op.output.quantization
    return merged


def _may_get_wrong(op: Op, delegate: Target) -> bool:
    """The delegate takes more of the narrow integers than its kernels list, so those count as taken."""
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
    for rule, inner_depth in _rules(op, delegate, depth) if depth else ():
        if (results := _attempt(b, op, rule, delegate, inner_depth)) is not None:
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
    """A decomposition leaves out the fused activation, so each step of the operator's own kind gets it, if it can."""
    start = len(b.graph.ops)
    result = decomposition(b, op)
    activation = op.attrs.get("activation")
    if not activation or not isinstance(result, Value):
        return result
    if addition := result.made_by("ADD"):
        return b.redo(addition, *addition.inputs, activation=activation)
    layers = [step for step in b.graph.ops[start:] if step.kind == op.kind]
    for layer in layers:
        layer.attrs["activation"] = activation
    return result if layers else None


def _attempt(b: Builder, op: Op, rule: Rule, delegate: Target, depth: int) -> list[Value] | None:
    emitted = b.graph.ops
    start = len(emitted)
    replacement = rule(b, op)
    results = [replacement] if isinstance(replacement, Value) else replacement
    holder = Op("RETURN", results or [], {}, op.origin)  # It follows the results as they are replaced in turn.
    steps = emitted[start:]
    del emitted[start:]
    for step in reversed(steps):
        if step.is_unused:
            step.erase()
    is_usable = results is not None
    for step in steps:
        if is_usable and not step.erased:
            is_usable = keep_quantization(b, step, op) and _settle(b, step, delegate, depth)
    if is_usable:
        results = holder.inputs
        holder.set_inputs([])
        return results
    for step in (holder, *steps, *emitted[start:]):
        step.erase()
    del emitted[start:]
    return None


def _settle(b: Builder, step: Op, delegate: Target, depth: int) -> bool:
    """Emit a step of a cure, or the step's own cure. Return whether that was possible."""
    if step.erased:
        return True
    if not delegate.host.takes(step):
        return False
    if not _may_get_wrong(step, delegate):
        b.graph.ops.append(step)
        return True
    results = _cured(b, step, delegate, depth)
    if results is None:
        return False
    for old, new in zip(step.outputs, results, strict=True):
        old.replace_with(new)
    step.erase()
    return True


def _lift_loop_rows(graph: Graph, updates: set[Op], rank: int) -> set[Op]:
    """Lift those of the DYNAMIC_UPDATE_SLICE `updates` that write a loop's state, and return all that do."""
    in_loops: set[Op] = set()
    for each in graph.walk():
        ops, each.ops = each.ops, []
        for loop in ops:
            places = _written_states(loop, updates) if loop.kind == "WHILE" else {}
            in_loops.update(places.values())
            b = Builder(each, loop.origin)
            lifted = [place for place in places if _lift_state(b, loop, place, rank)]
            each.ops.append(loop)
            for place in lifted:
                _lift_update(places[place], loop.graphs[1], rank)
                old = loop.outputs[place]
                loop.outputs[place] = Value(old.dtype, (1,) * (rank - old.rank) + old.shape, each, loop)
                old.replace_with(b.reshape(loop.outputs[place], old.shape))
            if lifted:
                loop.attrs["results"] = [(result.dtype, result.shape) for result in loop.outputs]
        each.prune()
    return in_loops


def _written_states(loop: Op, updates: set[Op]) -> dict[int, Op]:
    """Find the states that nothing reads but the update that makes their next value."""
    test, body = loop.graphs
    return {
        place: after.producer
        for place, (before, after) in enumerate(zip(body.inputs, body.outputs, strict=True))
        if after.producer
        and after.producer in updates
        and after.producer.inputs[0] is before
        and len(before.users) == len(after.users) == body.outputs.count(after) == 1
        and not (test.inputs[place].users or before.quantization)
    }


def _lift_state(b: Builder, loop: Op, place: int, rank: int) -> bool:
    """Return whether that was possible without computing sizes."""
    start = b.with_rank(loop.inputs[place], rank)
    if start.producer and FORMS["open_settings"].is_of(start.producer):
        return False
    loop.set_inputs([start if at == place else x for at, x in enumerate(loop.inputs)])
    for state in (inner.inputs[place] for inner in loop.graphs):
        state.shape = (1,) * (rank - state.rank) + state.shape
        state.name = state.order = None
    return True


def _lift_update(update: Op, body: Graph, rank: int) -> None:
    for op in reemitted(body):
        if op is update:
            b = Builder(body, op.origin)
            rows, row, begin = op.inputs
            op.set_inputs([rows, b.with_rank(row, rank), with_leading_zeros(b, begin, rank)])
            op.output.shape, op.output.name, op.output.order = rows.shape, None, None
