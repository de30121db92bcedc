from collections.abc import Sequence

import numpy as np

from encircle.frontend.lowering.arguments import never_negative, wrap_indices
from encircle.frontend.lowering.work_limits import MAX_TABLE
from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.dtypes import INT32, INT64, Array, is_integer
from encircle.ir.graph import Value

_SEARCH_DEPTH = 8


def written(b: Builder, x: Value, slab: Value, corner: Sequence[Value | int]) -> Value:
    """Overwrite one box of `x` with `slab`. `corner` is its first index on the leading axes, and 0 on the others."""
    starts = [b.constant(each, INT32) if isinstance(each, int) else b.cast(each, INT32) for each in corner]
    begin = b.concat([*(b.reshape(each, [1]) for each in starts), b.full([x.rank - len(corner)], 0, INT32)], 0)
    return b.emit("DYNAMIC_UPDATE_SLICE", x, slab, begin)


def scattered_slab(b: Builder, x: Value, indices: Value, updates: Value) -> Value | None:
    """Return ScatterND as one DYNAMIC_UPDATE_SLICE if its indices provably walk through a box in order, else None."""
    fits = x.is_static and isinstance(indices.size, int) and 0 < indices.size <= MAX_TABLE and x.size != 0
    depth = indices.shape[-1] if fits and indices.rank and is_integer(indices.dtype) else None
    if not isinstance(depth, int) or depth > x.rank or updates.shape != indices.shape[:-1] + x.shape[depth:]:
        return None
    # For constants, the general form folds.
    if updates.dtype != x.dtype or all(each.constant for each in (x, indices, updates)):
        return None
    corner: list[Value | int] = []
    steps = []
    for column, size in zip(_columns(b, indices), x.shape, strict=False):
        if not (parts := _offset_and_grid(column, _SEARCH_DEPTH)):
            return None
        offset, grid = parts
        grid = grid if offset else np.where(grid < 0, grid + size, grid)
        first, last = int(grid.min()), int(grid.max())
        if first < 0 or not dims.at_least(size, last + 1):
            return None
        # The box could start at the end of the axis and wrap around to its start.
        if offset and first < last and not never_negative(offset):
            return None
        corner.append(wrap_indices(b, b.add(offset, first) if first else offset, size) if offset else first)
        steps.append(grid.ravel() - first)
    box = [int(each.max()) + 1 for each in steps]
    if dims.product(box) != len(steps[0]) or not np.array_equal(steps, np.indices(box).reshape(len(box), -1)):
        return None
    return written(b, x, b.reshape(updates, (*box, *x.shape[len(box) :])), corner)


def _columns(b: Builder, indices: Value) -> list[Value]:
    join, last = indices.made_by("CONCATENATION"), indices.rank - 1
    if join and join.attrs["axis"] == last:
        return [column for part in join.inputs for column in _columns(b, part)]
    count = indices.shape[-1]
    assert isinstance(count, int)
    return [b.slice(indices, last, place, place + 1) for place in range(count)]


def _offset_and_grid(x: Value, depth: int) -> tuple[Value | None, Array] | None:
    """Split `x` into the sum of one number that is known only at run time and a constant, or return None."""
    if x.is_constant:
        return None, x.array.astype(INT64)
    shape = [size for size in x.shape if isinstance(size, int)]
    if x.size == 1:
        return x, np.zeros(shape, INT64)
    op = x.made_by("RESHAPE", "BROADCAST_TO", "ADD")
    if op is None or not depth or not x.is_static:
        return None
    parts = [part for operand in op.inputs if (part := _offset_and_grid(operand, depth - 1))]
    offsets = [offset for offset, _ in parts if offset]
    if len(parts) < len(op.inputs) or len(offsets) > 1:
        return None
    grid = np.asarray(sum(grid for _, grid in parts))
    return next(iter(offsets), None), grid.reshape(shape) if op.kind == "RESHAPE" else np.broadcast_to(grid, shape)
