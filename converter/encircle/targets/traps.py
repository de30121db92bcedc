"""Faults of a consumer that no single operator shows, which a target file names under `avoid`."""

from collections import Counter

from encircle.ir.builder import Builder
from encircle.ir.graph import Graph, Op, Value
from encircle.targets.edges import open_inputs_hint
from encircle.targets.target import Target


def copy_reread_outputs(graph: Graph, *, sizes_are_computed: bool = False) -> None:
    """onert loses a tensor that an output, IF or WHILE shares with another reader, so those get a copy of their own."""
    for each in list(graph.walk()):
        ops, each.ops = each.ops, []
        for op in ops:
            if op.graphs:
                _read_copies(each, op, sizes_are_computed)
            each.ops.append(op)
        _read_copies(each, each.sink, sizes_are_computed)


def _read_copies(graph: Graph, reader: Op, sizes_are_computed: bool) -> None:
    # An output that leaves twice is copied later, and so would be read by its own copy.
    twice = {value for value, count in Counter(reader.inputs).items() if count > 1 and reader is graph.sink}

    def own(value: Value) -> Value:
        if not value.producer or not (value in twice or any(user is not reader for user in value.users)):
            return value
        b = Builder(graph, value.producer.origin)
        if sizes_are_computed and not value.is_static:  # it is too late for a RESHAPE to open sizes
            return b.emit("CAST", value, dtype=value.dtype)
        copy = b.emit("RESHAPE", value, shape=value.shape)
        copy.quantization = value.quantization
        return copy

    reader.set_inputs([own(value) for value in reader.inputs])


def _copy_without_pad(graph: Graph, target: Target) -> None:
    """A PAD of nothing is a copy, added for LiteRT's sake after the graph had been fitted to the target."""
    for each in graph.walk():
        for op in each.ops:
            if op.kind != "PAD" or op.attrs.get("paddings") != ((0, 0),) * op.output.rank:
                continue
            if "TRANSPOSE" in target.operators:
                op.kind, op.attrs = "TRANSPOSE", {"perm": tuple(range(op.output.rank))}
            else:  # a consumer with neither is not LiteRT
                op.output.replace_with(op.inputs[0])
                op.erase()
        each.ops = [op for op in each.ops if not op.erased]


def avoid_traps(graph: Graph, target: Target) -> None:
    """Runs after open sizes have become operators, which the target must have as well."""
    if "PAD" not in target.operators:
        _copy_without_pad(graph, target)
    if "reread_outputs" in target.avoid:
        copy_reread_outputs(graph, sizes_are_computed=True)  # computing them has added readers
    if "scalar_reshapes" in target.avoid:
        _squeeze_scalars(graph)
    if "empty_tensors" in target.avoid:
        _refuse_empty_tensors(graph, target)
    if "computed_output_sizes" in target.avoid:
        _refuse_computed_output_sizes(graph, target)
    for op in graph.all_ops():
        if op.kind not in target.operators and op.kind not in target.host.operators:
            raise target.refusal(op.origin, op.kind + open_inputs_hint(graph))


def _squeeze_scalars(graph: Graph) -> None:
    """onert crashes on the empty shape of a RESHAPE to a scalar."""
    for op in graph.all_ops():
        if op.kind == "RESHAPE" and op.output.rank == 0:
            op.kind, op.attrs = "SQUEEZE", {}


def _refuse_empty_tensors(graph: Graph, target: Target) -> None:
    edge = [*zip(graph.output_names, graph.outputs, strict=True), *((value.name, value) for value in graph.inputs)]
    places = [(f"tensor '{name}'", value) for name, value in edge]
    for place, value in [*places, *((op.origin, value) for op in graph.all_ops() for value in op.inputs)]:
        if 0 in value.shape:
            raise target.refusal(place, "tensors without elements")


def _refuse_computed_output_sizes(graph: Graph, target: Target) -> None:
    """onert must know the size of each output and of a loop's state before it runs, from shapes and constants alone."""
    sized_late: set[Value] = set()
    for each in graph.walk():
        for op in each.ops:
            for inner in op.graphs:
                entering = zip(reversed(op.inputs), reversed(inner.inputs), strict=False)  # IF has its condition first
                sized_late.update(inside for outside, inside in entering if outside in sized_late)
            if op.computed or op.graphs or op.kind == "RANGE" or not sized_late.isdisjoint(op.inputs):
                sized_late.update(op.outputs)
    named = zip(graph.output_names, graph.outputs, strict=True)
    needed = [(f"output '{name}' of {y.producer and y.producer.origin}", "outputs", y) for name, y in named]
    for op in graph.all_ops():
        if op.kind == "WHILE":
            needed += [(str(op.origin), "loop state", value) for value in op.graphs[1].outputs]
    for place, role, value in needed:
        if value in sized_late and not value.is_static:
            raise target.refusal(place, f"{role} whose size is computed while running{open_inputs_hint(graph)}")
