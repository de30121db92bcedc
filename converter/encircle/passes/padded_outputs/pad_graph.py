"""Builds the graph anew from padded tensors, through IF and WHILE, and gives the outputs their counts."""

from collections.abc import Mapping, Sequence

from encircle.errors import Cure, UnsupportedError
from encircle.ir import Builder, Dim, Graph, Op, Origin, Shape, Value, control_flow, dims
from encircle.ir.dims import symbols_in
from encircle.passes.common_subexpressions import merge_duplicates
from encircle.passes.padded_outputs.lengths import MAX_LENGTH_HINT, Lengths, known_symbols
from encircle.passes.padded_outputs.operator_rules import RULES
from encircle.passes.padded_outputs.padded_tensors import PaddedTensors

_Bounds = dict[tuple[int, int], Dim]
"""This maps the position of a result and one of its axes to the greatest size."""


def pad_outputs(graph: Graph, max_length: int | None) -> None:
    known = known_symbols(graph)
    if all(symbols_in(y.shape) <= known for op in graph.all_ops() for y in op.outputs):
        graph.note("--pad-outputs had nothing to do, as no length depends on the data")
        return
    old, graph.ops = graph.ops, []
    b, outputs = Builder(graph), graph.outputs
    tensors = PaddedTensors(Lengths(b, max_length), known)
    _follow(tensors, old, graph.inputs, graph.inputs)
    results = []
    lengths: dict[tuple[str, int], Dim] = {}
    for name, value in zip(graph.output_names, outputs, strict=True):
        b.origin = value.producer.origin if value.producer else Origin("", "", name)
        results.append(tensors.filled(value, 0))
        if not symbols_in(results[-1].shape) <= known:
            cause = f"the length of output '{name}' has no known bound for --pad-outputs"
            raise UnsupportedError(cause, node=b.origin, hint=MAX_LENGTH_HINT)
        lengths |= {(name, axis): value.shape[axis] for axis in tensors.padded_axes(value)}
    telling = tensors.lengths.leave_overflows_to(lengths.values())
    graph.sink.set_inputs([*control_flow.guarded(b, results), *map(tensors.lengths.tensor, lengths.values())])
    for op in reversed(old):
        op.erase()
    graph.prune()
    merge_duplicates(graph)
    _name_counts(graph, list(lengths))
    if max_length is not None:
        _note_max_length(
            b, {place: tensors.lengths.longest(size) for place, size in lengths.items() if size in telling}
        )


def _note_max_length(b: Builder, rooms: Mapping[tuple[str, int], Dim]) -> None:
    """Say how an app learns that --max-length was too small. `rooms` has the outputs whose counts show it."""
    for (output, axis), room in rooms.items():
        count = b.graph.interface.counts[output][axis]
        b.note(f"if '{count}' is above {room}, --max-length was too small, and the results are cut or wrong")
    if b.failures:
        b.note("a run fails if --max-length is too small for it, since no count can show that")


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
        _makes_a_length(tensors, op)
        or (op.kind == "IF" and bool(_varying_axes(op)))
        or any(tensors.padded_axes(x) or tensors.holds_lengths(x) for x in (*op.inputs, *op.outputs))
        or tensors.lengths.is_counted(tuple(op.attrs.values()))
        or any(_is_concerned(tensors, inner) for graph in op.graphs for inner in (*graph.ops, graph.sink))
    )


def _makes_a_length(tensors: PaddedTensors, op: Op) -> bool:
    """Without --max-length, a RANGE of unknown length stays dynamic, which does no harm unless an output has it."""
    if op.kind == "RANGE" and op.attrs["length"] is None and tensors.lengths.max_length is not None:
        return not symbols_in(op.output.shape) <= tensors.known
    return op.kind == "WHERE" or (op.kind == "NAME_VALUES" and not symbols_in(op.attrs["names"]) <= tensors.known)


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
    meets_a_length = tensors.lengths.is_counted((*(x.shape for x in op.inputs), *op.attrs.values()))
    if not (meets_a_length or _makes_a_length(tensors, op)):
        return _copied(tensors, op)  # It only reads a length.
    results = RULES[op.kind](b, tensors, op) if op.kind in RULES else None
    if results is None:
        raise UnsupportedError(
            "the unused rows of --pad-outputs would change its result",
            hint=Cure("end the model before it with --outputs", outputs=None),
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
    arms = [(tensors.within(tensors.b.nested()), graph) for graph in op.graphs]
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
    declared = {each.inputs[0]: each.attrs for each in body.ops if each.kind == "NAME_SHAPE"}
    bounds, unproven = {}, []
    for position, axis in _varying_axes(op):
        attrs = declared.get(body.inputs[position], {})
        if (most := attrs.get("longest")) is not None:
            bounds[position, axis] = tensors.lengths.longest(most)
        elif tensors.lengths.max_length is None:
            cause = "a tensor changes its size from step to step, and has no known bound for --pad-outputs"
            raise UnsupportedError(cause, hint=MAX_LENGTH_HINT)
        elif (row := attrs.get("row_size")) is not None:  # The number of its rows gets the same bound after the loop.
            bounds[position, axis] = tensors.lengths.max_length * tensors.lengths.longest(row)
        else:
            bounds[position, axis] = tensors.lengths.max_length
            unproven.append((position, axis))

    def watched(inner: PaddedTensors, state: Sequence[Value]) -> list[Value]:
        for position, axis in unproven:
            inner.lengths.fail_above(state[position].shape[axis], bounds[position, axis])
        return _with_lengths(inner, state, rooms, bounds)

    def enter(graph: Graph, b: Builder, state: Sequence[Value]) -> PaddedTensors:
        inner = tensors.within(b)
        _follow(inner, graph.ops, graph.inputs, _without_lengths(inner, graph.inputs, bounds, state[: len(first)]))
        return inner

    def step(b: Builder, *state: Value) -> list[Value]:
        return watched(enter(body, b, state), body.outputs)

    rooms = [tensors.bound(value.shape) for value in op.outputs]
    first = watched(tensors, op.inputs)
    last = control_flow.loop(tensors.b, first, lambda b, *state: enter(test, b, state)[test.outputs[0]], step)
    return _without_lengths(tensors, op.outputs, bounds, last)
