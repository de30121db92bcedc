"""Emits operators that change nothing, for the workarounds that need a tensor in memory of its own."""

from collections.abc import Sequence
from typing import Any

from encircle.ir import BOOL, FLOAT32, Builder, Op, Quantization, Value
from encircle.targets.spec.target import Target


def copy_of(b: Builder, x: Value, target: Target, kinds: Sequence[str] = ()) -> Value:
    """Copy `x` with the first of `kinds` that the target takes, or by default with one that XNNPACK runs for this type.

    Return `x` itself if the target takes none: such a consumer is not the runtime whose fault is being avoided.
    """
    is_delegated = x.dtype == FLOAT32 or x.quantization
    usual = ("PAD", "TRANSPOSE", "CAST", "SLICE") if is_delegated else ("CAST", "PAD", "TRANSPOSE")
    for taker in filter(None, (target.preferred, target, target.host)):
        for kind in kinds or usual:
            if (attributes := _neutral_attributes(kind, x)) is None:
                continue
            copy = b.emit(kind, x, **attributes)
            if taker.takes(b.graph.ops[-1]) and not target.gets_wrong(b.graph.ops[-1]):
                return copy
            b.graph.ops.pop().set_inputs([])
    return times_one(b, x) if x.dtype == BOOL and "LOGICAL_NOT" in target.host.operators else x


def unfolded_copy(b: Builder, x: Value) -> Value:
    """Copy `x` with a CONCATENATION of it alone, which no pass of ONE removes. A constant is not folded either."""
    op = Op("CONCATENATION", [x], {"axis": 0}, b.origin)
    op.outputs = [Value(x.dtype, x.shape, b.graph, op)]
    b.graph.ops.append(op)
    return op.output


def times_one(b: Builder, x: Value) -> Value:
    """Return a copy of `x` that a GPU delegate keeps, and computes in the shader that makes `x`."""
    if x.dtype == BOOL:
        return b.emit("LOGICAL_NOT", b.emit("LOGICAL_NOT", x))
    if not x.quantization:
        return b.mul(x, 1)
    one = b.constant(1, x.dtype)
    one.quantization = Quantization((1.0,), (0,))
    copy = b.mul(x, one)
    copy.quantization = x.quantization
    return copy


def _neutral_attributes(kind: str, x: Value) -> dict[str, Any] | None:
    match kind:
        case "CAST" | "BITCAST" if not x.quantization:
            return {"dtype": x.dtype}
        case "RESHAPE" if x.is_static:  # Dynamic dimensions may have been computed already.
            return {"shape": x.shape}
        case "PAD" if x.rank:
            return {"paddings": ((0, 0),) * x.rank}
        case "SLICE" if x.rank and x.is_static and x.quantization:
            return {"begin": (0,) * x.rank, "size": x.shape}
        case "TRANSPOSE" if x.rank:
            return {"perm": tuple(range(x.rank))}
    return None
