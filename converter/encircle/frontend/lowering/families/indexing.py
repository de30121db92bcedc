"""Lowers the gathers and scatters by index tensors. The indexed axes are merged, so that an index is one number."""

import functools
from collections.abc import Sequence

import numpy as np

from encircle.errors import invalid_unless
from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.helpers.arguments import fixed, never_negative, wrap_indices
from encircle.frontend.lowering.helpers.sorting import Combine, positions, running
from encircle.frontend.onnx.work_limits import MAX_TABLE
from encircle.ir import FLOAT32, INT32, INT64, Array, Builder, Dim, Shape, Value, dims, is_float, is_integer
from encircle.ir.builder import axis_of
from encircle.ir.operators.table import replaced

COMBINERS: dict[str, Combine] = {"mul": Builder.mul, "max": Builder.maximum, "min": Builder.minimum}
_SEARCH_DEPTH = 8


@lowering("GatherElements")
def gather_elements(b: Builder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return b.gather(_rows(b, x, x.rank), _element_indices(b, x, indices, axis), 0)


@lowering("GatherND", limits="the length of an index tuple must be known")
def gather_nd(b: Builder, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    flat_indices, depth = _tuple_indices(b, x, indices, batch_dims)
    return b.gather(_rows(b, x, depth), flat_indices, 0)


@lowering("Scatter", "ScatterElements")
def scatter_elements(
    b: Builder, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    return _scatter(b, x, x.rank, _element_indices(b, x, indices, axis), updates, reduction)


@lowering("ScatterND", limits="the length of an index tuple must be known")
def scatter_nd(b: Builder, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    if reduction == "none" and (mask := _mask_behind(indices, x)) and (fill := _repeated(b, updates)):
        return b.select(b.reshape(mask, mask.shape + (1,) * (x.rank - mask.rank)), fill, x)
    if reduction == "none" and (result := _scattered_slab(b, x, indices, updates)):
        return result
    flat_indices, depth = _tuple_indices(b, x, indices, 0)
    return _scatter(b, x, depth, flat_indices, updates, reduction)


def _mask_behind(indices: Value, x: Value) -> Value | None:
    """Return the mask of `x[mask] = fill`, which PyTorch's dynamo exporter writes as NonZero and ScatterND."""
    outer = indices.made_by("TRANSPOSE")
    inner = outer and outer.inputs[0].made_by("TRANSPOSE")
    search = inner and inner.inputs[0].made_by("WHERE")
    mask = search.inputs[0] if search else None
    return mask if mask and mask.shape == x.shape[: mask.rank] else None


def _repeated(b: Builder, x: Value) -> Value | None:
    """Return the scalar of which `x` holds only copies, or None."""
    while x.size != 1 and (copying := x.made_by("RESHAPE", "BROADCAST_TO")):
        x = copying.inputs[0]
    return b.reshape(x, ()) if x.size == 1 else None


@lowering("TensorScatter")
def tensor_scatter(
    b: Builder, cache: Value, update: Value, starts: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    invalid_unless(mode in ("linear", "circular"), "'{}' is no mode", mode)
    axis = axis_of(axis, cache.rank)
    room, length = cache.shape[axis], update.shape[axis]
    if starts is None:
        return b.concat([update, b.slice(cache, axis, length, room)], axis)
    if axis and starts.size == cache.shape[0] == 1 and cache.is_static and (mode == "linear" or length == 1):
        start = b.binary("FLOOR_MOD", starts, room) if mode == "circular" else starts
        return _with_slab(b, cache, update, [*[0] * axis, start])
    # Join the cache and the update, and gather each slot from one or the other.
    slots = b.arange(room)
    offsets = b.sub(slots, b.reshape(b.cast(starts, INT32), starts.shape + (1,) * axis))
    if mode == "circular":
        offsets = b.binary("FLOOR_MOD", offsets, room)
    written = b.binary("LOGICAL_AND", b.less(-1, offsets), b.less(offsets, length))
    leading = [positions(b, size, index, axis + 1) for index, size in enumerate(cache.shape[:axis])]
    joined = b.concat([cache, update], axis)
    flat_indices = _merged(b, [*leading, b.select(written, b.add(offsets, room), slots)], joined.shape[: axis + 1])
    return b.reshape(b.gather(_rows(b, joined, axis + 1), flat_indices, 0), cache.shape)


def _rows(b: Builder, x: Value, depth: int) -> Value:
    """Merge the first `depth` axes of `x` into one."""
    return b.reshape(x, (dims.product(x.shape[:depth]), *x.shape[depth:]))


def _merged(b: Builder, coordinates: list[Value], shape: Shape) -> Value:
    """Return the row-major indices of `coordinates` in `shape`. Constant terms are added first, so that they fold."""
    terms = [b.mul(along, dims.product(shape[axis + 1 :])) for axis, along in enumerate(coordinates)]
    return functools.reduce(b.add, sorted(terms, key=lambda term: not term.is_constant), b.constant(0, INT32))


def _element_indices(b: Builder, x: Value, indices: Value, axis: int) -> Value:
    invalid_unless(indices.rank == x.rank, "indices have {} axes and the data {}", indices.rank, x.rank)
    axis = axis_of(axis, x.rank)
    coordinates = [positions(b, size, index, x.rank) for index, size in enumerate(indices.shape)]
    coordinates[axis] = b.cast(wrap_indices(b, indices, x.shape[axis]), INT32)
    return _merged(b, coordinates, x.shape)


def _tuple_indices(b: Builder, x: Value, indices: Value, batch_dims: int) -> tuple[Value, int]:
    """Return the flat indices that the index tuples name, and the number of axes that they span."""
    [length], shape = fixed(indices.shape[-1:], "the length of an index tuple"), indices.shape[:-1]
    depth = batch_dims + length
    invalid_unless(depth <= x.rank, "{} indices for {} axes", depth, x.rank)
    coordinates = [positions(b, size, axis, len(shape)) for axis, size in enumerate(shape[:batch_dims])]
    for column, size in enumerate(x.shape[batch_dims:depth]):
        along = b.reshape(b.slice(indices, -1, column, column + 1), shape)
        coordinates.append(b.cast(wrap_indices(b, along, size), INT32))
    return b.broadcast_to(_merged(b, coordinates, x.shape[:depth]), shape), depth


def _scatter(b: Builder, x: Value, depth: int, flat_indices: Value, updates: Value, reduction: str) -> Value:
    invalid_unless(reduction in ("none", "add", "mean", *COMBINERS), "'{}' is no reduction", reduction)
    if x.size == 0 or flat_indices.size == 0:
        return x
    width = dims.product(x.shape[depth:])
    row = () if width == 1 else (width,)
    rows, updates = b.reshape(x, (dims.product(x.shape[:depth]), *row)), b.reshape(updates, (flat_indices.size, *row))
    flat_indices = b.reshape(flat_indices, (flat_indices.size,))
    if reduction == "add":
        result = b.add(rows, _sums(b, flat_indices, updates, rows.shape[0]))
    elif reduction == "mean":
        result = _means(b, rows, flat_indices, updates)
    elif (
        reduction == "none"
        and flat_indices.is_constant
        and isinstance(rows.shape[0], int)
        and rows.shape[0] <= MAX_TABLE
    ):
        sources = np.arange(rows.shape[0])
        sources[flat_indices.array] = np.arange(flat_indices.array.size) + rows.shape[0]
        result = b.gather(b.concat([rows, updates], 0), sources, 0)
    else:
        result = _overwritten(b, rows, flat_indices, updates, COMBINERS.get(reduction))
    return b.reshape(result, x.shape)


def _sums(b: Builder, flat_indices: Value, updates: Value, count: Dim) -> Value:
    return b.emit("SCATTER_ND", b.unsqueeze(flat_indices, -1), updates, shape=replaced(updates.shape, 0, count))


def _means(b: Builder, rows: Value, flat_indices: Value, updates: Value) -> Value:
    dtype, division = (FLOAT32, "DIV") if is_float(rows.dtype) else (INT64, "FLOOR_DIV")
    totals = b.add(b.cast(rows, dtype), _sums(b, flat_indices, b.cast(updates, dtype), rows.shape[0]))
    counts = _sums(b, flat_indices, b.full(flat_indices.shape + (1,) * (rows.rank - 1), 1, dtype), rows.shape[0])
    return b.cast(b.binary(division, totals, b.add(counts, 1)), rows.dtype)


def _overwritten(b: Builder, rows: Value, flat_indices: Value, updates: Value, combine: Combine | None) -> Value:
    """Overwrite rows. SCATTER_ND can only add, so scatter the number of the last update of each row, and gather."""
    count = flat_indices.shape[0]
    flat_indices, order = b.emit_all("TOPK_V2", flat_indices, k=count)
    if combine:
        updates, order = running(b, combine, b.gather(updates, order, 0), 0, runs=flat_indices), b.arange(count)
    is_last = b.binary("NOT_EQUAL", flat_indices, b.slice(b.pad(flat_indices, [(0, 1)], -1), 0, 1, count + 1))
    numbers = _sums(b, flat_indices, b.mul(b.add(order, 1), b.cast(is_last, INT32)), rows.shape[0])
    # Rows without an update have number 0, which reads a row of padding.
    taken = b.gather(b.concat([b.full((1, *rows.shape[1:]), 0, rows.dtype), updates], 0), numbers, 0)
    untouched = b.reshape(b.equal(numbers, 0), numbers.shape + (1,) * (rows.rank - 1))
    return b.select(untouched, rows, combine(b, rows, taken) if combine else taken)


def _with_slab(b: Builder, x: Value, slab: Value, corner: Sequence[Value | int]) -> Value:
    """Overwrite one box of `x` with `slab`. `corner` is its first index on the leading axes, and 0 on the others."""
    starts = [b.constant(each, INT32) if isinstance(each, int) else b.cast(each, INT32) for each in corner]
    begin = b.concat([*(b.reshape(each, [1]) for each in starts), b.full([x.rank - len(corner)], 0, INT32)], 0)
    return b.emit("DYNAMIC_UPDATE_SLICE", x, slab, begin)


def _scattered_slab(b: Builder, x: Value, indices: Value, updates: Value) -> Value | None:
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
        if not (parts := _offset_and_pattern(column, _SEARCH_DEPTH)):
            return None
        offset, pattern = parts
        pattern = pattern if offset else np.where(pattern < 0, pattern + size, pattern)
        first, last = int(pattern.min()), int(pattern.max())
        if first < 0 or not dims.at_least(size, last + 1):
            return None
        # The box could start at the end of the axis and wrap around to its start.
        if offset and first < last and not never_negative(offset):
            return None
        corner.append(wrap_indices(b, b.add(offset, first) if first else offset, size) if offset else first)
        steps.append(pattern.ravel() - first)
    box = [int(each.max()) + 1 for each in steps]
    if dims.product(box) != len(steps[0]) or not np.array_equal(steps, np.indices(box).reshape(len(box), -1)):
        return None
    return _with_slab(b, x, b.reshape(updates, (*box, *x.shape[len(box) :])), corner)


def _columns(b: Builder, indices: Value) -> list[Value]:
    join, last = indices.made_by("CONCATENATION"), indices.rank - 1
    if join and join.attrs["axis"] == last:
        return [column for part in join.inputs for column in _columns(b, part)]
    count = indices.shape[-1]
    assert isinstance(count, int)
    return [b.slice(indices, last, index, index + 1) for index in range(count)]


def _offset_and_pattern(x: Value, depth: int) -> tuple[Value | None, Array] | None:
    """Split `x` into the sum of one number that is known only at run time and a constant, or return None."""
    if x.is_constant:
        return None, x.array.astype(INT64)
    shape = [size for size in x.shape if isinstance(size, int)]
    if x.size == 1:
        return x, np.zeros(shape, INT64)
    op = x.made_by("RESHAPE", "BROADCAST_TO", "ADD")
    if op is None or not depth or not x.is_static:
        return None
    parts = [part for operand in op.inputs if (part := _offset_and_pattern(operand, depth - 1))]
    offsets = [offset for offset, _ in parts if offset]
    if len(parts) < len(op.inputs) or len(offsets) > 1:
        return None
    pattern = np.asarray(sum(pattern for _, pattern in parts))
    return next(iter(offsets), None), pattern.reshape(shape) if op.kind == "RESHAPE" else np.broadcast_to(
        pattern, shape
    )
