"""Changing a tensor's type with the fewest casts, and without any to a type that the target cannot hold."""

from encircle.analysis.intervals import interval_of
from encircle.ir.builder import Builder
from encircle.ir.dtypes import BOOL, INT32, INT64, UINT64, DType, holds, is_float, is_integer
from encircle.ir.graph import Op, Value
from encircle.targets.target import Target

NARROWED = "int64 is computed in int32: values beyond 2**31 wrap around"


def convert(b: Builder, x: Value, dtype: DType) -> Value:
    """A cast that skips an earlier one where that changes no number."""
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
    """Two casts in a row become one, or arithmetic if the type between them is one that the target lacks."""
    x, dtype = op.inputs[0], op.output.dtype
    inner = x.made_by("CAST")
    if inner and is_integer(x.dtype) and x.dtype not in target.tensors.types and x.dtype != UINT64:
        return b.cast(wrapped(b, inner.inputs[0], x.dtype), dtype)
    merged = convert(b, x, dtype)
    return None if merged.made_by("CAST") and merged.producer and merged.producer.inputs == [x] else merged


def _is_held(x: Value, dtype: DType) -> bool:
    """Return whether a cast to the integer type changes no number. It would cut a float's fraction off."""
    return not is_float(x.dtype) and interval_of(x).fits(dtype)


def wrapped(b: Builder, x: Value, dtype: DType) -> Value:
    """The numbers that `x` would hold after a cast to `dtype`, in a wider type."""
    if _is_held(x, dtype):
        return x
    if dtype == INT64:
        if is_float(x.dtype) or x.dtype == BOOL:
            b.note(NARROWED)
        return b.cast(x, INT32)
    span = 1 << 8 * dtype.itemsize
    offset = span // 2 if dtype.kind == "i" else 0
    wide = b.cast(x, INT32 if holds(INT32, dtype) else INT64)
    if not offset:
        return b.binary("FLOOR_MOD", wide, span)
    return b.sub(b.binary("FLOOR_MOD", b.add(wide, offset), span), offset)
