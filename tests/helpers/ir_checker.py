"""Checks a graph against the rules of the IR. The tests run this after every pass, and a conversion never does."""

from collections.abc import Iterator, Sequence

from encircle.errors import ConversionError, InternalError
from encircle.ir import Dim, Graph, Op, Shape, Value, dims
from encircle.ir.operators import OPERATORS


class Checker:
    """Remembers the shape of each named tensor in the graph as it was lowered, and checks later stages by that."""

    def __init__(self, lowered: Graph) -> None:
        self._shapes: dict[str, list[Shape]] = {}
        """A name in an unrolled loop, or in two branches, stands for several tensors."""
        for value in _values(lowered):
            if value.name:
                self._shapes.setdefault(value.name, []).append(value.shape)

    def check(self, graph: Graph, after: str) -> None:
        for fault in self.faults(graph):
            raise InternalError(f"after {after}: {fault}")

    def faults(self, graph: Graph) -> Iterator[str]:
        for each in graph.walk():
            yield from _link_faults(each)
            for op in each.ops:
                yield from (f"{op.kind} of {op.origin}: {fault}" for fault in _type_faults(op))
        for value in _values(graph):
            if not _has_its_scales(value):
                yield f"the scales of {value} do not fit its shape"
            if value.name in self._shapes and not any(_holds(value, shape) for shape in self._shapes[value.name]):
                yield f"{value} in order {value.order} is named '{value.name}', which has another shape"


def _values(graph: Graph) -> dict[Value, None]:
    ops = [op for each in graph.walk() for op in (*each.ops, each.sink)]
    inputs = [value for each in graph.walk() for value in each.inputs]
    return dict.fromkeys([*inputs, *(value for op in ops for value in (*op.inputs, *op.outputs))])


def _link_faults(graph: Graph) -> Iterator[str]:
    """Check that each value is defined before it is read, and knows its producer and exactly its users."""
    defined, live = set(graph.inputs), {*graph.ops, graph.sink}
    for op in (*graph.ops, graph.sink):
        where = f"{op.kind} of {op.origin}"
        if op.erased:
            yield f"{where} is erased"
        for value in op.inputs:
            if not value.constant and value not in defined:
                yield f"{where} reads {value}, which is not defined before it in its graph"
            if op not in value.users:
                yield f"{where} is not among the users of {value}"
        if any(value.producer is not op or value.graph is not graph or value in defined for value in op.outputs):
            yield f"{where} is not the one producer of its results"
        defined.update(op.outputs)
    for value in defined:
        for user in value.users:
            if user not in live or value not in user.inputs:
                yield f"{value} lists {user.kind} of {user.origin} as a user, which does not read it"


def _type_faults(op: Op) -> Iterator[str]:
    """Check that the results are what the operator table infers, and that subgraphs fit their operator."""
    try:
        inferred = OPERATORS[op.kind].infer(*op.inputs[: len(op.inputs) - len(op.computed)], **op.attrs)
    except ConversionError as error:
        yield str(error)
        return
    results = inferred if isinstance(inferred, list) else [inferred]
    if len(results) != len(op.outputs):
        yield f"it has {len(op.outputs)} results, not {len(results)}"
    for value, (dtype, shape) in zip(op.outputs, results, strict=False):
        if value.dtype != dtype or not _may_be_equal(value.shape, shape):
            yield f"its result is {value}, not {dtype}{list(shape)}"
    for inner in op.graphs:
        is_condition = op.kind == "WHILE" and inner is op.graphs[0]
        if not _are_alike(inner.inputs, op.inputs[1:] if op.kind == "IF" else op.inputs):
            yield f"a subgraph takes {inner.inputs}, and is given {op.inputs}"
        if not is_condition and not _are_alike(inner.outputs, op.outputs):
            yield f"a subgraph gives {inner.outputs} for {op.outputs}"


def _are_alike(these: Sequence[Value], those: Sequence[Value]) -> bool:
    return len(these) == len(those) and all(
        (x.dtype, x.quantization) == (y.dtype, y.quantization) and _may_be_equal(x.shape, y.shape)
        for x, y in zip(these, those, strict=True)
    )


def _may_be_equal(shape: Shape, other: Sequence[Dim | None]) -> bool:
    pairs = zip(shape, other, strict=False)
    return len(shape) == len(other) and not any(b is not None and a != b and dims.differ(a, b) for a, b in pairs)


def _holds(value: Value, onnx_shape: Shape) -> bool:
    order = value.order or range(len(onnx_shape))
    return len(order) == len(onnx_shape) and _may_be_equal(value.shape, [onnx_shape[axis] for axis in order])


def _has_its_scales(value: Value) -> bool:
    quantization = value.quantization
    if quantization is None or quantization.blocks:
        return True
    count = 1 if quantization.axis is None else value.shape[quantization.axis]
    return len(quantization.scales) == len(quantization.zero_points) == count
