"""Builds the graph anew from twins, through IF and WHILE, and gives the outputs their counts."""

from collections.abc import Sequence

from encircle.errors import UnsupportedError
from encircle.ir import control_flow, dims
from encircle.ir.builder import Builder
from encircle.ir.dims import Dim, Shape
from encircle.ir.graph import Graph, Op, Origin, Value
from encircle.passes.common_subexpressions import merge_duplicates
from encircle.passes.padded_outputs.operator_rules import RULES
from encircle.passes.padded_outputs.padded_tensors import Twins

_Bounds = dict[tuple[int, int], Dim]
"""For a result and an axis, the greatest size."""
_COUNTING = ("WHERE", "NAME_VALUES")


class _RefusalError(UnsupportedError):
    """It names its node already."""


def pad_outputs(graph: Graph) -> None:
    old, graph.ops = graph.ops, []
    outputs, twins = graph.outputs, Twins(Builder(graph))
    _follow(twins, old, graph.inputs, graph.inputs)
    known = {atom for value in graph.inputs for size in value.shape for atom in dims.symbols(size)}
    padded, places, counts = [], [], []
    for name, value in zip(graph.output_names, outputs, strict=True):
        origin = twins.b.origin = value.producer.origin if value.producer else Origin("", "", name)
        padded.append(twins.filled(value, 0))
        if not known.issuperset(atom for size in padded[-1].shape for atom in dims.symbols(size)):
            raise UnsupportedError(f"--pad-outputs: {origin}: the length of output '{name}' has no known bound")
        places += [(name, axis) for axis in twins.padded_axes(value)]
        counts += [twins.lengths.tensor(value.shape[axis]) for axis in twins.padded_axes(value)]
    graph.sink.set_inputs([*padded, *counts])
    for op in reversed(old):
        op.erase()
    graph.prune()
    merge_duplicates(graph)
    _name_counts(graph, places)


def _name_counts(graph: Graph, places: Sequence[tuple[str, int]]) -> None:
    """The graph's last outputs are the lengths of these axes. Outputs of one length share a count."""
    results, counts = graph.outputs[: len(graph.output_names)], graph.outputs[len(graph.output_names) :]
    taken = {value.name for op in graph.ops for value in (*op.inputs, *op.outputs)} | set(graph.output_names)
    names: dict[Value, str] = {}
    for (output, axis), count in zip(places, counts, strict=True):
        if count not in names:
            names[count] = f"{output}_count"
            while names[count] in taken:
                names[count] += "_"
            taken.add(names[count])
        graph.edge.counts.setdefault(output, {})[axis] = names[count]
    graph.sink.set_inputs([*results, *names])
    graph.output_names += names.values()
    for name in names.values():
        counted = ", ".join(f"'{output}'" for output, axes in graph.edge.counts.items() if name in axes.values())
        graph.notes[f"output '{name}' is the number of rows in use of {counted}"] = None


def _follow(twins: Twins, ops: Sequence[Op], inputs: Sequence[Value], given: Sequence[Value]) -> None:
    """Emit the twins of `ops`. `given` are those of their graph's `inputs`."""
    twins.made.update(zip(inputs, given, strict=True))
    for op in ops:
        twins.b.origin = op.origin
        try:
            results = _padded(twins, op) if _is_concerned(twins, op) else _copied(twins, op)
            for old, new in zip(op.outputs, results, strict=True):
                twins.made[old] = new
                if not twins.padded_axes(old):
                    new = twins[old]
                    if new.name is None:
                        new.name, new.order = old.name, old.order
        except _RefusalError:
            raise
        except UnsupportedError as error:
            raise _RefusalError(f"--pad-outputs: {op.origin}: {error}") from error


def _is_concerned(twins: Twins, op: Op) -> bool:
    """Whether `op` makes or meets a counted length."""
    return (
        op.kind in _COUNTING
        or (op.kind == "IF" and bool(_open_axes(op)))
        or any(twins.padded_axes(x) or twins.holds_lengths(x) for x in (*op.inputs, *op.outputs))
        or twins.lengths.is_counted(tuple(op.attrs.values()))
        or any(_is_concerned(twins, inner) for graph in op.graphs for inner in (*graph.ops, graph.sink))
    )


def _copied(twins: Twins, op: Op) -> list[Value]:
    """The copy keeps the symbols of the results, and takes over the subgraphs."""
    results = twins.b.redo(op, *(twins[x] for x in op.inputs))
    for old, new in zip(op.outputs, results, strict=True):
        new.shape = old.shape
    op.graphs = ()
    return results


def _padded(twins: Twins, op: Op) -> Sequence[Value]:
    b = twins.b
    match op.kind:
        case "NAME_SHAPE":
            return []  # the operator that made these lengths has defined them
        case "NAME_VALUES":
            [x] = op.inputs
            elements, span = b.reshape(twins[x], [x.size]), twins.lengths.span_of_elements(x)
            for place, symbol in enumerate(op.attrs["names"]):
                twins.lengths.define(symbol, b.slice(elements, 0, place, place + 1), span)
            return []
        case "IF":
            return _branch(twins, op)
        case "WHILE":
            return _loop(twins, op)
    if op.kind != "WHERE" and not twins.lengths.is_counted((*(x.shape for x in op.inputs), *op.attrs.values())):
        return _copied(twins, op)  # it only reads a length
    results = RULES[op.kind](b, twins, op) if op.kind in RULES else None
    if results is None:
        raise UnsupportedError("the unused rows would change its result; end the model before it with --outputs")
    return [results] if isinstance(results, Value) else results


def _open_axes(op: Op) -> list[tuple[int, int]]:
    """The results and axes whose size the branch, or the number of steps, decides."""
    forms = enumerate(op.attrs["results"])
    return [(place, axis) for place, (_, sizes) in forms for axis, size in enumerate(sizes) if size is None]


def _with_lengths(twins: Twins, values: Sequence[Value], rooms: Sequence[Shape], bounds: _Bounds) -> list[Value]:
    """The twins of `values` in their `rooms`, with `bounds` for the open axes, and then the lengths of those axes."""
    shapes = [
        tuple(bounds.get((place, axis), size) for axis, size in enumerate(room)) for place, room in enumerate(rooms)
    ]
    results = [twins.resized(twins[x], shape) for x, shape in zip(values, shapes, strict=True)]
    return results + [twins.lengths.tensor(values[place].shape[axis]) for place, axis in bounds]


def _without_lengths(twins: Twins, values: Sequence[Value], bounds: _Bounds, given: Sequence[Value]) -> Sequence[Value]:
    """The other end of `_with_lengths`."""
    for ((place, axis), most), length in zip(bounds.items(), given[len(values) :], strict=True):
        twins.lengths.define(values[place].shape[axis], length, (0, most))
    return given[: len(values)]


def _branch(twins: Twins, op: Op) -> Sequence[Value]:
    condition, *given = (twins[x] for x in op.inputs)
    arms = [(Twins(twins.b.nested(), twins), graph) for graph in op.graphs]
    for arm, graph in arms:
        _follow(arm, graph.ops, graph.inputs, given)
    bounds = {
        (place, axis): dims.maximum(*(arm.lengths.longest(graph.outputs[place].shape[axis]) for arm, graph in arms))
        for place, axis in _open_axes(op)
    }
    rooms = [twins.bound(value.shape) for value in op.outputs]
    results = [_with_lengths(arm, graph.outputs, rooms, bounds) for arm, graph in arms]
    joined = control_flow.join(twins.b, condition, [arm.b for arm, _ in arms], results)
    return _without_lengths(twins, op.outputs, bounds, joined)


def _loop(twins: Twins, op: Op) -> Sequence[Value]:
    test, body = op.graphs
    declared = {each.inputs[0]: each.attrs.get("longest") for each in body.ops if each.kind == "NAME_SHAPE"}
    bounds = {}
    for place, axis in _open_axes(op):
        if (most := declared.get(body.inputs[place])) is None:
            raise UnsupportedError("a tensor changes its size from step to step, and has no known bound")
        bounds[place, axis] = twins.lengths.longest(most)

    def enter(graph: Graph, b: Builder, state: Sequence[Value]) -> Twins:
        inner = Twins(b, twins)
        _follow(inner, graph.ops, graph.inputs, _without_lengths(inner, graph.inputs, bounds, state))
        return inner

    def step(b: Builder, *state: Value) -> list[Value]:
        return _with_lengths(enter(body, b, state), body.outputs, rooms, bounds)

    rooms = [twins.bound(value.shape) for value in op.outputs]
    first = _with_lengths(twins, op.inputs, rooms, bounds)
    last = control_flow.loop(twins.b, first, lambda b, *state: enter(test, b, state)[test.outputs[0]], step)
    return _without_lengths(twins, op.outputs, bounds, last)
