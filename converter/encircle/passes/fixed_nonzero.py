"""Computes what WHERE finds, in tensors of a fixed length."""

from encircle.ir import BOOL, FLOAT32, INT32, INT64, Builder, Shape, Value, dims


def true_indices_first(b: Builder, condition: Value) -> tuple[Value, Value]:
    """Return the flat index of every element, those of the true ones first, and the number of true ones."""
    marks = b.cast(b.cast(b.reshape(condition, [condition.size]), BOOL), INT32)
    # TOPK_V2 keeps equal elements in order.
    return b.emit_all("TOPK_V2", b.cast(marks, FLOAT32), k=marks.size)[1], b.reduce("SUM", marks, [0])


def coordinates(b: Builder, indices: Value, shape: Shape) -> Value:
    """Return a row of int64 coordinates for each flat index into `shape`."""
    column = b.unsqueeze(indices, 1)
    if len(shape) > 1:
        strides = b.sizes([dims.product(shape[axis + 1 :]) for axis in range(len(shape))])
        column = b.binary("FLOOR_MOD", b.binary("FLOOR_DIV", column, strides), b.sizes(shape))
    return b.cast(column, INT64)
