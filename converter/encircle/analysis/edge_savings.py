"""Works out how much less memory a graph would need with other layouts or types at its inputs and outputs."""

from collections.abc import Iterator

from encircle.analysis.liveness import Liveness
from encircle.analysis.memory_plan import needed_bytes
from encircle.ir import Graph, Op, Value, is_float
from encircle.ir.copying import GraphCopy

_AT_THE_EDGE = ("QUANTIZE", "DEQUANTIZE", "TRANSPOSE", "RESHAPE", "PAD")


def saved_bytes(graph: Graph, *, channels_last: bool = False, integer_io: bool = False) -> int | None:
    """Return by how much these options would lower the peak of memory, or None if they would change nothing."""
    trial = GraphCopy(graph).graph
    spared: list[Op] = []
    for value in trial.inputs:
        ops = list(_following(value))
        spared += _transpose(value, ops, (0, *range(2, value.rank), 1)) if channels_last else []
        spared += _conversion(ops, "QUANTIZE") if integer_io else []
    for value in trial.outputs:
        ops = list(_preceding(value))
        spared += _transpose(value, ops, (0, value.rank - 1, *range(1, value.rank - 1))) if channels_last else []
        spared += _conversion(ops, "DEQUANTIZE") if integer_io else []
    if not spared:
        return None
    for op in spared:
        op.kind = "RESHAPE"  # That takes no memory of its own.
    return max(max(needed_bytes(Liveness(graph))) - max(needed_bytes(Liveness(trial))), 0)


def _following(value: Value) -> Iterator[Op]:
    while len(value.users) == 1 and (op := next(iter(value.users))).kind in _AT_THE_EDGE:
        yield op
        value = op.output


def _preceding(value: Value) -> Iterator[Op]:
    while op := value.made_only_by(*_AT_THE_EDGE):
        yield op
        value = op.inputs[0]


def _transpose(edge: Value, ops: list[Op], perm: tuple[int, ...]) -> list[Op]:
    """Return the operator that moves the channels of an image, if there is one."""
    return [op for op in ops if edge.rank in (4, 5) and op.kind == "TRANSPOSE" and op.attrs["perm"] == perm][:1]


def _conversion(ops: list[Op], kind: str) -> list[Op]:
    """Return the operator between floats and integers, if there is one, and give the floats outside it its type."""
    for position, op in enumerate(ops):
        integers = [x for x in (op.inputs[0], op.output) if not is_float(x.dtype)]
        if op.kind == kind and len(integers) == 1:
            for outer in ops[: position + 1]:
                outer.inputs[0].dtype = outer.output.dtype = integers[0].dtype
            return [op]
    return []
