"""Float arithmetic that rounding to a calibrated scale would not blur, but break."""

from collections.abc import Iterable, Sequence

from encircle.ir.dtypes import FLOAT32, is_integer
from encircle.ir.graph import Op, Origin
from encircle.ir.operators import Axes, kinds_with
from encircle.quantization.native.layers import CHANNEL_AXES

LAYERS = (*CHANNEL_AXES, "BATCH_MATMUL")
ELEMENTWISE = kinds_with(Axes.ELEMENTWISE)
_KINDS_IN_A_FORMULA = 4


def delicate_nodes(ops: Sequence[Op]) -> set[Origin]:
    by_node: dict[Origin, list[Op]] = {}
    for op in ops:
        by_node.setdefault(op.origin, []).append(op)
    return _computing_integers(ops) | {node for node, own in by_node.items() if is_formula(own)}


def _computing_integers(ops: Iterable[Op]) -> set[Origin]:
    """The nodes between the last layer and a cast to integers: they work out indices, coordinates and sizes."""
    pending = [op for op in ops if op.kind == "CAST" and is_integer(op.output.dtype) and op.inputs[0].dtype == FLOAT32]
    seen = set(pending)
    while pending:
        for x in pending.pop().inputs:
            if x.dtype == FLOAT32 and x.producer and x.producer not in seen and x.producer.kind not in LAYERS:
                seen.add(x.producer)
                pending.append(x.producer)
    return {op.origin for op in seen}


def is_formula(ops: Iterable[Op]) -> bool:
    """Whether they spell out a function, such as Erf, in terms that are far larger or smaller than its value."""
    kinds = {op.kind for op in ops if not op.erased} - {"RESHAPE", "TRANSPOSE"}
    return len(kinds) >= _KINDS_IN_A_FORMULA and kinds <= ELEMENTWISE
