"""Valid graphs that runtimes get wrong, and the few operators that steer them clear. tests/ shows each case."""

from encircle.ir import control, dims
from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32, INT32
from encircle.ir.graph import Graph, Op, Value
from encircle.passes.copies import copy_of
from encircle.passes.shared_memory import protect_shared_memory
from encircle.passes.stale_addresses import avoid_stale_addresses

_SIZED_BY_ELEMENTS = ("WHERE", "UNIQUE", "RANGE")


def copy_moved_state(graph: Graph) -> None:
    """LiteRT writes a loop's next state over its last, one tensor after another. So none may be another's last."""
    for op in [op for op in graph.all_ops() if op.kind == "WHILE"]:
        body = op.graphs[1]
        b = Builder(body, op.origin)
        body.sink.set_inputs(
            [
                b.emit("RESHAPE", after, shape=after.shape) if after is not before and after in body.inputs else after
                for before, after in zip(body.inputs, body.outputs, strict=True)
            ]
        )


def steer_litert(graph: Graph) -> None:
    """Nothing may prune the graph afterwards."""
    resizes = not all(value.is_static for op in graph.all_ops() for value in (*op.inputs, *op.outputs))
    sizes_while_running = any(op.computed or op.graphs or op.kind in _SIZED_BY_ELEMENTS for op in graph.all_ops())
    graphs = list(graph.walk())
    for each in graphs:
        for op in each.ops:
            if op.kind == "IF":
                _steer_if(op)
            # A first axis that grows from 0 to 1 is taken for a shape that stays.
            elif op.kind == "WHILE" and _changes_shapes(op.graphs[1]):
                _prepare_late(op, op.graphs[1:])
        if resizes:
            avoid_stale_addresses(each, frees_while_running=sizes_while_running, is_only_graph=len(graphs) == 1)
        _transpose_each_factor(each)
        _hide_products_of_zero(each)
        protect_shared_memory(each)
    _copy_outputs_that_may_be_empty(graph)


def _steer_if(op: Op) -> None:
    if any(_fits_only_some_sizes(arm) or _cannot_write_in_place(arm) for arm in op.graphs):
        _prepare_late(op, op.graphs)
    elif len(op.inputs) == 1:
        control.add_input(op, op.inputs[0])  # ONE imports no IF without one


def _fits_only_some_sizes(arm: Graph) -> bool:
    """LiteRT prepares both branches for the present sizes, and fails if the one not taken does not fit them."""
    return not all(value.is_static for value in arm.inputs)


def _cannot_write_in_place(arm: Graph) -> bool:
    """LiteRT points a branch's outputs at the IF's. That loses a repeated one, and one that it computes only once."""
    varying = set(arm.inputs)
    for op in arm.ops:
        if op.kind != "SHAPE" and not varying.isdisjoint(op.inputs):
            varying.update(op.outputs)
    computed = [value for value in arm.outputs if value.producer]
    return len(set(computed)) < len(computed) or not varying.issuperset(computed)


def _changes_shapes(body: Graph) -> bool:
    return any(before.shape != after.shape for before, after in zip(body.inputs, body.outputs, strict=True))


def _prepare_late(op: Op, graphs: tuple[Graph, ...]) -> None:
    """Start each graph with a RESHAPE to a shape that it is given.

    LiteRT then prepares the rest only when it runs, and copies the results out with their shapes.
    """
    control.add_input(op, Builder(graphs[0]).sizes([1]))
    for graph in graphs:
        one = graph.inputs[-1]
        reshape = Op("RESHAPE", [one, one], {"shape": (1,)}, op.origin)
        reshape.outputs, reshape.computed = [Value(INT32, (1,), graph, reshape)], ("shape",)
        graph.ops.insert(0, reshape)


def _transpose_each_factor(graph: Graph) -> None:
    """XNNPACK changes the TRANSPOSE that makes a product's right factor, even if it makes the left one too."""
    ops, graph.ops = graph.ops, []
    for op in ops:
        if op.kind == "BATCH_MATMUL" and op.inputs[0] is op.inputs[1] and (move := op.inputs[0].made_by("TRANSPOSE")):
            [twin] = Builder(graph, move.origin).redo(move, *move.inputs)
            twin.quantization = move.output.quantization
            op.set_inputs([move.output, twin])
        graph.ops.append(op)


def _hide_products_of_zero(graph: Graph) -> None:
    """XNNPACK works out what follows from a factor of zero. It takes a MAXIMUM or MINIMUM with that for a clamp of
    the other operand, and so loses the broadcast.
    """
    if not any(map(_stretching, graph.ops)):
        return
    foreseen: set[Value] = set()
    ops, graph.ops = graph.ops, []
    for op in ops:
        for value in filter(foreseen.__contains__, _stretching(op)):
            op.replace_input(value, copy_of(Builder(graph, op.origin), value))
        has_zero = op.kind in ("MUL", "DIV") and any(x.is_constant and not x.array.any() for x in op.inputs)
        if has_zero or not foreseen.isdisjoint(op.inputs):
            foreseen.update(op.outputs)
        graph.ops.append(op)


def _stretching(op: Op) -> list[Value]:
    """The computed operands of a MAXIMUM or MINIMUM that make its result larger than the other one."""
    if op.kind not in ("MAXIMUM", "MINIMUM") or op.output.dtype != FLOAT32:
        return []
    return [x for x, other in (op.inputs, op.inputs[::-1]) if x.producer and other.shape != op.output.shape]


def _copy_outputs_that_may_be_empty(graph: Graph) -> None:
    """LiteRT's Python API cannot read an empty tensor that was sized while running. It can read a copy."""
    given = {size for value in graph.inputs for size in value.shape}

    def readable(value: Value) -> Value:
        op = value.producer
        if not op or dims.at_least(value.size, 1):
            return value
        plain = all(isinstance(size, int) or size in given for size in value.shape)  # known before the graph runs
        if op.graphs or (not plain and (op.computed or op.kind in _SIZED_BY_ELEMENTS)):
            return Builder(graph, op.origin).emit("CAST", value, dtype=value.dtype)
        return value

    copies = {value: readable(value) for value in dict.fromkeys(graph.outputs)}
    graph.sink.set_inputs([copies[value] for value in graph.outputs])
