"""Builds the graph anew from padded tensors, through IF and WHILE, and gives the outputs their counts."""

from collections.abc import Sequence

from encircle.errors import UnsupportedError
from encircle.ir import Builder, Dim, Graph, Op, Origin, Shape, Value, control_flow, dims
from encircle.passes.common_subexpressions import merge_duplicates
from encircle.passes.padded_outputs.operator_rules import RULES
from encircle.passes.padded_outputs.padded_tensors import PaddedTensors

_Bounds = dict[tuple[int, int], Dim]
"""This maps the position of a result and one of its axes to the greatest size."""
_COUNTING = ("WHERE", "NAME_VALUES")


def pad_outputs(graph: Graph) -> None:
    old, graph.ops = graph.ops, []
    outputs, tensors = graph.outputs, PaddedTensors(Builder(graph))
    _follow(tensors, old, graph.inputs, graph.inputs)
    known = {atom for value in graph.inputs for size in value.shape for atom in dims.symbols(size)}
    results, positions, counts = [], [], []
    for name, value in zip(graph.output_names, outputs, strict=True):
        origin = tensors.b.origin = value.producer.origin if value.producer else Origin("", "", name)
        results.append(tensors.filled(value, 0))
        if not known.issuperset(atom for size in results[-1].shape for atom in dims.symbols(size)):
            raise UnsupportedError(f"the length of output '{name}' has no known bound for --pad-outputs", node=origin)
        positions += [(name, axis) for axis in tensors.padded_axes(value)]
        counts += [tensors.lengths.tensor(value.shape[axis]) for axis in tensors.padded_axes(value)]
    graph.sink.set_inputs([*results, *counts])
    for op in reversed(old):
        op.erase()
    graph.prune()
    merge_duplicates(graph)
    _name_counts(graph, positions)


def _name_counts(graph: Graph, positions: Sequence[tuple[str, int]]) -> None:
    """Name the graph's last outputs, which are the lengths of these axes. Outputs of one length share a count."""
    results, counts = graph.outputs[: len(graph.output_names)], graph.outputs[len(graph.output_names) :]
    taken = {value.name for op in graph.ops for value in (*op.inputs, *op.outputs)} | set(graph.output_names)
    names: dict[Value, str] = {}
    for (output, axis), count in zip(positions, counts, strict=True):
        if count not in names:
            names[count] = f"{output}_count"
            while names[count] in taken:
                names[count] += "_"
            taken.add(names[count])
        graph.interface.counts.setdefault(output, {})[axis] = names[count]
    graph.sink.set_inputs([*results, *names])
    graph.output_names += names.values()
    for name in names.values():
        counted = ", ".join(f"'{output}'" for output, axes in graph.interface.counts.items() if name in axes.values())
        graph.note(f"output '{name}' is the number of rows in use of {counted}")


def _follow(tensors: PaddedTensors, ops: Sequence[Op], inputs: Sequence[Value], given: Sequence[Value]) -> None:
    """Emit `ops` on padded tensors. `given` are the padded tensors of their graph's `inputs`."""
    tensors.made.update(zip(inputs, given, strict=True))
    for op in ops:
        tensors.b.origin = op.origin
        try:
            results = _padded(tensors, op) if _is_concerned(tensors, op) else _copied(tensors, op)
            for old, new in zip(op.outputs, results, strict=True):
                tensors.made[old] = new
                if not tensors.padded_axes(old):
                    new = tensors[old]
                    if new.name is None:
                        new.name, new.order = old.name, old.order
        except UnsupportedError as error:
            error.nodes = error.nodes or [op.origin]
            raise


def _is_concerned(tensors: PaddedTensors, op: Op) -> bool:
    """Return whether `op` makes or meets a counted length."""
    return (
        op.kind in _COUNTING
        or (op.kind == "IF" and bool(_varying_axes(op)))
        or any(tensors.padded_axes(x) or tensors.holds_lengths(x) for x in (*op.inputs, *op.outputs))
        or tensors.lengths.is_counted(tuple(op.attrs.values()))
        or any(_is_concerned(tensors, inner) for graph in op.graphs for inner in (*graph.ops, graph.sink))
    )


def _copied(tensors: PaddedTensors, op: Op) -> list[Value]:
    """Copy `op` as it is. The copy keeps the symbols of the results, and takes over the subgraphs."""
    results = tensors.b.redo(op, *(tensors[x] for x in op.inputs))
    for old, new in zip(op.outputs, results, strict=True):
        new.shape = old.shape
    op.graphs = ()
    return results


def _padded(tensors: PaddedTensors, op: Op) -> Sequence[Value]:
    b = tensors.b
    match op.kind:
        case "NAME_SHAPE":
            return []  # The operator that made these lengths has defined them.
        case "NAME_VALUES":
            [x] = op.inputs
            elements, span = b.reshape(tensors[x], [x.size]), tensors.lengths.span_of_elements(x)
            for position, symbol in enumerate(op.attrs["names"]):
                tensors.lengths.define(symbol, b.slice(elements, 0, position, position + 1), span)
            return []
        case "IF":
            return _branch(tensors, op)
        case "WHILE":
            return _loop(tensors, op)
    if op.kind != "WHERE" and not tensors.lengths.is_counted((*(x.shape for x in op.inputs), *op.attrs.values())):
        return _copied(tensors, op)  # It only reads a length.
    results = RULES[op.kind](b, tensors, op) if op.kind in RULES else None
    if results is None:
        raise UnsupportedError(
            "the unused rows of --pad-outputs would change its result", hint="end the model before it with --outputs"
        )
    return [results] if isinstance(results, Value) else results


def _varying_axes(op: Op) -> list[tuple[int, int]]:
    """Return the results and axes whose size the branch, or the number of steps, decides."""
    forms = enumerate(op.attrs["results"])
    return [(position, axis) for position, (_, sizes) in forms for axis, size in enumerate(sizes) if size is None]


def _with_lengths(
    tensors: PaddedTensors, values: Sequence[Value], rooms: Sequence[Shape], bounds: _Bounds
) -> list[Value]:
    """Return `values` padded to `rooms`, with `bounds` for the varying axes, and then the lengths of those axes."""
    shapes = [
        tuple(bounds.get((position, axis), size) for axis, size in enumerate(room))
        for position, room in enumerate(rooms)
    ]
    results = [tensors.resized(tensors[x], shape) for x, shape in zip(values, shapes, strict=True)]
    return results + [tensors.lengths.tensor(values[position].shape[axis]) for position, axis in bounds]


def _without_lengths(
    tensors: PaddedTensors, values: Sequence[Value], bounds: _Bounds, given: Sequence[Value]
) -> Sequence[Value]:
    """Undo `_with_lengths`: define the lengths at the end of `given`, and return the tensors before them."""
    for ((position, axis), most), length in zip(bounds.items(), given[len(values) :], strict=True):
        tensors.lengths.define(values[position].shape[axis], length, (0, most))
    return given[: len(values)]


def _branch(tensors: PaddedTensors, op: Op) -> Sequence[Value]:
    condition, *given = (tensors[x] for x in op.inputs)
    arms = [(PaddedTensors(tensors.b.nested(), tensors), graph) for graph in op.graphs]
    for arm, graph in arms:
        _follow(arm, graph.ops, graph.inputs, given)
    bounds = {
        (position, axis): dims.maximum(
            *(arm.lengths.longest(graph.outputs[position].shape[axis]) for arm, graph in arms)
        )
        for position, axis in _varying_axes(op)
    }
    rooms = [tensors.bound(value.shape) for value in op.outputs]
    results = [_with_lengths(arm, graph.outputs, rooms, bounds) for arm, graph in arms]
    joined = control_flow.join(tensors.b, condition, [arm.b for arm, _ in arms], results)
    return _without_lengths(tensors, op.outputs, bounds, joined)


def _loop(tensors: PaddedTensors, op: Op) -> Sequence[Value]:
    test, body = op.graphs
    declared = {each.inputs[0]: each.attrs.get("longest") for each in body.ops if each.kind == "NAME_SHAPE"}
    bounds = {}
    for position, axis in _varying_axes(op):
        if (most := declared.get(body.inputs[position])) is None:
            raise UnsupportedError(
                "a tensor changes its size from step to step, and has no known bound for --pad-outputs"
            )
        bounds[position, axis] = tensors.lengths.longest(most)

    def enter(graph: Graph, b: Builder, state: Sequence[Value]) -> PaddedTensors:
        inner = PaddedTensors(b, tensors)
        _follow(inner, graph.ops, graph.inputs, _without_lengths(inner, graph.inputs, bounds, state))
        return inner

    def step(b: Builder, *state: Value) -> list[Value]:
        return _with_lengths(enter(body, b, state), body.outputs, rooms, bounds)

    rooms = [tensors.bound(value.shape) for value in op.outputs]
    first = _with_lengths(tensors, op.inputs, rooms, bounds)
    last = control_flow.loop(tensors.b, first, lambda b, *state: enter(test, b, state)[test.outputs[0]], step)
    return _without_lengths(tensors, op.outputs, bounds, last)
