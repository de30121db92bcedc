"""Decomposes the operators that read or write at computed indices."""

import functools

from encircle.ir import INT32, Builder, Dim, Shape, Value, dims
from encircle.ir.builder import inverse
from encircle.ir.dtypes import lowest
from encircle.ir.operators.table import replaced
from encircle.passes.fixed_nonzero import coordinates, true_indices_first
from encircle.targets.decompositions.registry import decomposes

_LARGEST_TABLE = 1 << 24
"""Comparing each index with each position makes a table. With more elements it would not fit a device's memory."""
_FEW_SLICES = 16


def positions_along(b: Builder, shape: Shape, axis: int) -> Value:
    """Return 0, 1, ... along `axis` of a tensor of this shape, ready to broadcast."""
    return b.reshape(b.arange(shape[axis]), replaced((1,) * len(shape), axis, shape[axis]))


def _flat_indices(b: Builder, indices: Value, shape: Shape) -> Value:
    """Turn rows of indices into `shape` into a vector of indices into the flattened tensor."""
    strides = b.sizes([dims.product(shape[axis + 1 :]) for axis in range(len(shape))])
    rows = b.reshape(b.cast(indices, INT32), (dims.product(indices.shape[:-1]), len(shape)))
    if len(shape) == 1:
        return b.reshape(rows, rows.shape[:1])
    return b.reduce("SUM", b.mul(rows, strides), [1], keep_dims=False)


@decomposes("GATHER")
def gather_by_vector(b: Builder, x: Value, indices: Value, *, axis: int) -> Value | None:
    return None if indices.rank == 1 else b.gather(x, b.reshape(indices, [indices.size]), axis)


@decomposes("GATHER")
def gather_by_slicing(b: Builder, x: Value, indices: Value, *, axis: int) -> Value | None:
    runs = _even_runs(indices.array.ravel().tolist()) if indices.is_constant else []
    if not 0 < len(runs) <= _FEW_SLICES:
        return None
    joined = b.concat([b.slice(x, axis, run.start, run[-1] + 1, run.step) for run in runs], axis)
    return b.reshape(joined, replaced(x.shape, axis, *indices.shape))


def _even_runs(positions: list[int]) -> list[range]:
    """Cut a list of positions into runs that rise in equal steps. A short list stays in single positions."""
    runs: list[range] = []
    for position in positions:
        last = runs[-1] if runs and len(positions) > _FEW_SLICES else range(0)
        if last and position > last[-1] and (len(last) == 1 or position - last[-1] == last.step):
            runs[-1] = range(last.start, position + 1, position - last[-1])
        else:
            runs.append(range(position, position + 1))
    return runs


@decomposes("SCATTER_ND")
def scatter_nd(b: Builder, indices: Value, updates: Value, *, shape: Shape) -> Value:
    depth = indices.shape[-1]
    assert isinstance(depth, int)
    positions = _flat_indices(b, indices, shape[:depth])
    rows = b.reshape(updates, (positions.size, dims.product(shape[depth:])))
    return b.reshape(b.emit("UNSORTED_SEGMENT_SUM", rows, positions, count=dims.product(shape[:depth])), shape)


@decomposes("UNSORTED_SEGMENT_SUM")
def segment_sum(b: Builder, x: Value, ids: Value, *, count: Dim) -> Value:
    return b.emit("SCATTER_ND", b.unsqueeze(ids, -1), x, shape=(count, *x.shape[ids.rank :]))


def segments_by_comparing(reduction: str, b: Builder, x: Value, ids: Value, *, count: Dim) -> Value | None:
    if isinstance(size := x.size * count, int) and size > _LARGEST_TABLE:
        return None
    neutral = 0 if reduction == "SUM" else lowest(x.dtype)
    rows = b.reshape(x, (1, ids.size, dims.product(x.shape[ids.rank :])))
    if rows.shape[2] == 1:  # A GPU stores a last axis of one element as four.
        rows = b.squeeze(rows, 2)
    owners = b.reshape(b.cast(ids, INT32), rows.shape[:2] + (1,) * (rows.rank - 2))
    belongs = b.equal(positions_along(b, (count, *rows.shape[1:]), 0), owners)
    return b.reshape(b.reduce(reduction, b.select(belongs, rows, neutral), [1]), (count, *x.shape[ids.rank :]))


decomposes("UNSORTED_SEGMENT_SUM")(functools.partial(segments_by_comparing, "SUM"))
decomposes("UNSORTED_SEGMENT_MAX")(functools.partial(segments_by_comparing, "REDUCE_MAX"))


@decomposes("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(b: Builder, x: Value, update: Value, begin: Value) -> Value:
    """Spread the update to the shape of `x`, and select it inside its window. As in the kernel, `begin` is clamped."""
    inside = []
    for axis, (size, length) in enumerate(zip(x.shape, update.shape, strict=True)):
        if size != length:
            start = b.clip(b.cast(b.slice(begin, 0, axis, axis + 1), INT32), 0, size - length)
            offsets = b.sub(b.arange(size), start)
            nearest = b.clip(offsets, 0, length - 1)
            update = update if length == 1 else b.gather(update, nearest, axis)
            inside.append(b.reshape(b.equal(offsets, nearest), replaced((1,) * x.rank, axis, size)))
    if not inside:
        return update
    return b.select(functools.reduce(functools.partial(b.binary, "LOGICAL_AND"), inside), update, x)


@decomposes("REVERSE_SEQUENCE")
def reverse_sequence(b: Builder, x: Value, lengths: Value, *, seq_dim: int, batch_dim: int) -> Value:
    order = [batch_dim, seq_dim, *(axis for axis in range(x.rank) if axis not in (batch_dim, seq_dim))]
    ordered = b.transpose(x, order)
    batch, steps, *rest = ordered.shape
    times, ends = positions_along(b, (batch, steps), 1), b.reshape(b.cast(lengths, INT32), (batch, 1))
    sources = b.select(b.less(times, ends), b.sub(b.sub(ends, 1), times), times)
    positions = b.add(sources, b.mul(positions_along(b, (batch, steps), 0), steps))
    gathered = b.gather(b.reshape(ordered, (batch * steps, dims.product(rest))), positions, 0)
    return b.transpose(b.reshape(gathered, ordered.shape), inverse(order))


@decomposes("RANGE")
def range_(b: Builder, start: Value, limit: Value, delta: Value, *, length: Dim | None) -> Value | None:
    return None if length is None else b.add(b.mul(b.cast(b.arange(length), start.dtype), delta), start)


@decomposes("WHERE")
def where(b: Builder, condition: Value) -> Value | None:
    if condition.rank == 0:
        return None
    positions, count = true_indices_first(b, condition)
    return coordinates(b, b.slice(positions, 0, 0, *b.as_dims(count)), condition.shape)
