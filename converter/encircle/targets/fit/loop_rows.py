"""Gives the tensor into which a loop writes its rows more axes outside the loop, so that no step reshapes it."""

from encircle.ir.builder import Builder
from encircle.ir.graph import Graph, Op, Value
from encircle.passes.rewriting import reemitted
from encircle.targets.fit.ranks import with_leading_zeros
from encircle.targets.spec.all_forms import FORMS


def lift_loop_rows(graph: Graph, updates: set[Op], rank: int) -> set[Op]:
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
