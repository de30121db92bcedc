"""Lists an operator's inputs as TFLite does, with its attributes as int32 tensors among them."""

from typing import Any

import numpy as np

from encircle.ir import dims
from encircle.ir.constants import Constant
from encircle.ir.dims import INT32_MAX, Dim, Expr, Shape
from encircle.ir.dtypes import INT32
from encircle.ir.graph import Op, Value
from encircle.ir.operators import OPERATORS


def spelled_attributes(op: Op) -> dict[str, Any]:
    """Return the attributes as a file states them.

    TFLite has numbers for "the rest", "from the end" and "at most", which spare computing some dynamic dimensions at
    run time.
    """
    attrs = dict(op.attrs)
    if op.kind == "RESHAPE":
        attrs["shape"] = _with_rest(attrs["shape"])
    elif op.kind == "STRIDED_SLICE":
        shape = op.inputs[0].shape
        ends = map(_unraised, attrs["end"], attrs["begin"])
        attrs["end"] = tuple(map(_slice_bound, ends, shape))
        attrs["begin"] = tuple(map(_slice_bound, attrs["begin"], shape))
    elif op.kind == "SLICE":
        spans = zip(attrs["begin"], attrs["size"], op.inputs[0].shape, strict=True)
        attrs["size"] = tuple(-1 if isinstance(n, Expr) and begin + n == size else n for begin, n, size in spans)
    return attrs


def _with_rest(shape: Shape) -> Shape:
    """Write the one dynamic dimension as -1. Beside another, which may be 0, only a quotient by that one becomes -1."""
    dynamic_axes = [axis for axis, size in enumerate(shape) if isinstance(size, Expr)]
    if len(dynamic_axes) > 1:
        dynamic_axes = [axis for axis in dynamic_axes if _divides_by_dynamic_size(shape[axis])]
    if len(dynamic_axes) != 1 or 0 in shape:
        return shape
    return tuple(-1 if axis in dynamic_axes else size for axis, size in enumerate(shape))


def _divides_by_dynamic_size(dim: Dim) -> bool:
    return not dims.is_static(dims.parts(dim, "floordiv")[1:]) and not dims.is_data(dim)


def _unraised(end: Dim, begin: Dim) -> Dim:
    """Undo `max(end, begin)`, since the kernel gives an empty slice either way."""
    others = [part for part in dims.parts(end, "max") if part != begin]
    return others[0] if len(others) == 1 and dims.at_least(others[0], 0) else end


def _slice_bound(bound: Dim, size: Dim) -> Dim:
    """Simplify a bound of a slice. The kernel clamps it to the axis, and counts a negative one from the end."""
    if not isinstance(bound, Expr):
        return bound
    if bound == size:
        return INT32_MAX
    for part in dims.parts(bound, "min"):
        if dims.at_least(part, 0) and dims.minimum(part, size) == bound:
            return part
    for part in (bound, *dims.parts(bound, "max")):
        index = part - size
        if isinstance(index, int) and index < 0 and bound in (part, dims.maximum(part, 0)):
            return index
    return bound


def operands(op: Op) -> list[Value]:
    """Return the operator's inputs in TFLite's order. The dynamic dimensions must have been computed already."""
    order = OPERATORS[op.kind].operands
    if not order:
        return op.inputs
    attrs = spelled_attributes(op)
    computed = dict(zip(reversed(op.computed), reversed(op.inputs), strict=False))

    def operand(key: int | str) -> Value:
        if isinstance(key, int):
            return op.inputs[key]
        return computed.get(key) or Value.holding(Constant.of(np.array(attrs[key], INT32)))

    return list(map(operand, order))
