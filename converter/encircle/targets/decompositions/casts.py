"""Changes a tensor's type with the fewest casts, and with none to a type that the target cannot hold."""

from encircle.analysis.intervals import interval_of
from encircle.errors import Caution, Cure
from encircle.ir import FLOAT32, INT32, INT64, Builder, DType, Op, Origin, Value, is_float, is_integer
from encircle.ir.dtypes import UINT64, holds
from encircle.targets.spec.target import Target

NARROWED = Caution("int64 is computed in int32: values beyond 2**31 wrap around", "narrowed", is_asked=True)
MAY_NOT_FIT = ", and the values may not fit int32"
INT32_HINT = Cure("--int32 allows computing them in it", int32=True)
"""These two end the refusal of an operator on int64."""


def may_narrow(b: Builder, node: Origin) -> bool:
    """Return whether the node's int64 may be computed in int32 without a proof. The summary tells of --int32."""
    if b.graph.narrowing.is_allowed:
        b.note(NARROWED)
    return b.graph.narrowing.covers(node)


def convert(b: Builder, x: Value, dtype: DType) -> Value:
    """Cast `x` to `dtype`, and skip an earlier cast where that changes no number."""
    inner = x.made_by("CAST")
    if inner and is_integer(x.dtype) and UINT64 not in (x.dtype, inner.inputs[0].dtype):
        source = inner.inputs[0]
        keeps_low_bits = is_integer(source.dtype) and is_integer(dtype) and dtype.itemsize <= x.dtype.itemsize
        if dtype != x.dtype and (keeps_low_bits or _is_held(source, x.dtype)):
            return convert(b, source, dtype)
    if x.constant and x.constant.symbolic and x.dtype == INT64 and dtype != INT64 and interval_of(x).fits(INT32):
        x = b.cast(x, INT32)
    return b.cast(x, dtype)


def merge_casts(b: Builder, op: Op, target: Target) -> Value | None:
    """Merge two casts in a row into one, or into arithmetic if the target lacks the type between them."""
    x, dtype = op.inputs[0], op.output.dtype
    inner = x.made_by("CAST")
    if inner and is_integer(x.dtype) and x.dtype not in target.tensors.types and x.dtype != UINT64:
        source = inner.inputs[0]
        may_lose = x.dtype == INT64 and is_float(source.dtype) and not interval_of(source).fits(INT32)
        if may_lose and not may_narrow(b, inner.origin):
            return b.cast(_truncated(b, source), dtype) if is_float(dtype) else None
        return b.cast(wrapped(b, source, x.dtype), dtype)
    merged = convert(b, x, dtype)
    return None if merged.made_by("CAST") and merged.producer and merged.producer.inputs == [x] else merged


def _is_held(x: Value, dtype: DType) -> bool:
    """Return whether a cast to the integer type changes no number. It would cut a float's fraction off."""
    return not is_float(x.dtype) and interval_of(x).fits(dtype)


def _truncated(b: Builder, x: Value) -> Value:
    """Return the whole part of floats, as floats."""
    x = b.cast(x, FLOAT32)
    return b.sub(b.emit("FLOOR", b.maximum(x, 0)), b.emit("FLOOR", b.maximum(b.emit("NEG", x), 0)))


def wrapped(b: Builder, x: Value, dtype: DType) -> Value:
    """Return the numbers that `x` would hold after a cast to `dtype`, in a wider type."""
    if _is_held(x, dtype):
        return x
    if dtype == INT64:
        return b.cast(x, INT32)
    span = 1 << 8 * dtype.itemsize
    offset = span // 2 if dtype.kind == "i" else 0
    wide = b.cast(x, INT32 if holds(INT32, dtype) else INT64)
    if not offset:
        return b.binary("FLOOR_MOD", wide, span)
    return b.sub(b.binary("FLOOR_MOD", b.add(wide, offset), span), offset)


def bitcast(b: Builder, x: Value, dtype: DType) -> Value:
    if x.dtype == dtype:
        return x
    inner = x.made_by("BITCAST")
    return bitcast(b, inner.inputs[0], dtype) if inner else b.emit("BITCAST", x, dtype=dtype)
