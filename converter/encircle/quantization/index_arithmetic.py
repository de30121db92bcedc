"""Float arithmetic that rounding to a calibrated scale would not blur, but break."""

from collections.abc import Iterable, Mapping

from encircle.ir.dtypes import FLOAT32, is_integer
from encircle.ir.graph import Op, Origin
from encircle.ir.operators import Axes, kinds_with
from encircle.quantization.native.layers import CHANNEL_AXES
from encircle.quantization.nodes import Place

_LAYERS = (*CHANNEL_AXES, "BATCH_MATMUL")
_KINDS_IN_A_FORMULA = 4


def delicate_places(ops: Mapping[Place, Op]) -> set[Place]:
    nodes = _computing_integers(ops.values()) | _formulas(ops.values())
    return {place for place, op in ops.items() if (op.origin in nodes and op.kind not in _LAYERS) or _may_abort(op)}


def _may_abort(op: Op) -> bool:
    """The integer DIV does, on a divisor that rounds to 0."""
    return op.kind == "DIV" and op.inputs[1].scalar is None


def _computing_integers(ops: Iterable[Op]) -> set[Origin]:
    """The nodes between the last layer and a cast to integers: they work out indices, coordinates and sizes."""
    pending = [op for op in ops if op.kind == "CAST" and is_integer(op.output.dtype) and op.inputs[0].dtype == FLOAT32]
    seen = set(pending)
    while pending:
        for x in pending.pop().inputs:
            if x.dtype == FLOAT32 and x.producer and x.producer not in seen and x.producer.kind not in _LAYERS:
                seen.add(x.producer)
                pending.append(x.producer)
    return {op.origin for op in seen}


def _formulas(ops: Iterable[Op]) -> set[Origin]:
    """The nodes, such as Erf, whose function is spelled out in terms that are far larger or smaller than its value."""
    kinds: dict[Origin, set[str]] = {}
    for op in ops:
        if op.kind not in ("RESHAPE", "TRANSPOSE"):
            kinds.setdefault(op.origin, set()).add(op.kind)
    elementwise = kinds_with(Axes.ELEMENTWISE)
    return {node for node, own in kinds.items() if len(own) >= _KINDS_IN_A_FORMULA and own <= elementwise}
