"""Changes the rank at which an operator runs, by merging neighbouring axes or by adding leading ones."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeAlias

from encircle.ir import Builder, Dim, Op, Shape, Value, dims
from encircle.ir.operators import OPERATORS, Axes
from encircle.ir.operators.table import replaced
from encircle.passes.rewriting import Replacement
from encircle.targets.decompositions.movement import with_three_axes

Groups: TypeAlias = list[list[int]]
"""Each group is a run of neighbouring axes that become one."""
Merge: TypeAlias = Callable[[Builder, Op, int], list[Value]]
"""A merge computes an operator on at most so many axes. The caller reshapes the results back."""


def with_fewer_axes(b: Builder, op: Op, limit: int) -> Replacement:
    """Emit `op` on tensors with merged axes. If no merging helps, the new operators still have more than `limit`."""
    merge = _MERGES.get(OPERATORS[op.kind].axes)
    results = merge(b, op, limit) if merge else None
    return results and [b.reshape(new, old.shape) for old, new in zip(op.outputs, results, strict=True)]


def with_more_axes(b: Builder, op: Op, rank: int) -> Replacement:
    """Emit `op` on tensors with leading axes of size 1, or return None if it cannot have `rank` axes."""
    if op.kind == "DYNAMIC_UPDATE_SLICE" and rank > op.output.rank:
        x, update, begin = op.inputs
        [updated] = b.redo(op, b.with_rank(x, rank), b.with_rank(update, rank), with_leading_zeros(b, begin, rank))
        return b.reshape(updated, x.shape)
    axes, added = OPERATORS[op.kind].axes, rank - op.inputs[0].rank
    count = len(op.inputs) if axes in (Axes.ELEMENTWISE, Axes.ONE, Axes.MATRICES) else 1
    inputs = list(op.inputs)
    for position, x in enumerate(op.inputs[:count]):
        if x.rank or not x.is_constant:
            inputs[position] = b.with_rank(x, rank)
    if inputs == op.inputs or axes in (Axes.FIXED, Axes.RESHAPED, Axes.SCALED):
        return None
    changes: dict[str, object] = {}
    if axes in (Axes.EACH, Axes.EXPANDED):
        neutral = _neutral_attributes(op, 1)
        changes = {name: (attribute,) * (rank - op.output.rank) + op.attrs[name] for name, attribute in neutral.items()}
    elif "axis" in op.attrs:
        changes = {"axis": op.attrs["axis"] + added}
    elif "axes" in op.attrs:
        changes = {"axes": tuple(axis + added for axis in op.attrs["axes"])}
    elif "perm" in op.attrs:
        changes = {"perm": (*range(added), *(axis + added for axis in op.attrs["perm"]))}
    return [b.reshape(new, old.shape) for old, new in zip(op.outputs, b.redo(op, *inputs, **changes), strict=True)]


def with_leading_zeros(b: Builder, begin: Value, rank: int) -> Value:
    """Lengthen a vector of indices to `rank`. If it is a counter times a constant, only the constant changes."""
    product = begin.made_by("MUL")
    if product and product.inputs[0].size == 1 and product.inputs[1].constant:
        return b.mul(product.inputs[0], with_leading_zeros(b, product.inputs[1], rank))
    return b.concat([b.full([rank - begin.size], 0, begin.dtype), begin], 0)


def _runs(axes: Iterable[int], key: Callable[[int], Hashable]) -> Groups:
    return [list(run) for _, run in itertools.groupby(axes, key)]


def _merged(shape: Shape, groups: Groups) -> Shape:
    return tuple(dims.product(shape[axis] for axis in group) for group in groups)


def _broadcast_together(b: Builder, operands: Sequence[Value], shape: Shape, kept: int, limit: int) -> list[Value]:
    """Reshape operands that broadcast to `shape` to at most `limit` axes. Their last `kept` axes stay apart."""
    operands = [b.with_rank(x, len(shape) + kept) for x in operands]

    def pattern(axis: int) -> Hashable:
        sizes = [x.shape[axis] for x in operands]
        is_decided = all(size in (1, shape[axis]) for size in sizes)
        return tuple(size == 1 for size in sizes) if is_decided else axis

    axes = [axis for axis, size in enumerate(shape) if size != 1]
    if len(_runs(axes, pattern)) + kept > limit:
        is_lone = [dims.product(x.shape[: len(shape)]) == 1 for x in operands]
        full = [x.shape if lone else shape + x.shape[len(shape) :] for x, lone in zip(operands, is_lone, strict=True)]
        operands = list(map(b.broadcast_to, operands, full))
    groups = _runs(axes, pattern)
    return [b.reshape(x, _merged(x.shape, groups) + x.shape[len(shape) :]) for x in operands]


def _elementwise(b: Builder, op: Op, limit: int) -> list[Value]:
    return b.redo(op, *_broadcast_together(b, op.inputs, op.output.shape, 0, limit))


def _batch_matmul(b: Builder, op: Op, limit: int) -> list[Value]:
    return b.redo(op, *_broadcast_together(b, op.inputs, op.output.shape[:-2], 2, limit))


def _last_axis(b: Builder, op: Op, limit: int) -> list[Value]:
    x, *others = op.inputs
    return b.redo(op, b.reshape(x, (dims.product(x.shape[:-1]), x.shape[-1])), *others)


def _one_axis(b: Builder, op: Op, limit: int) -> list[Value]:
    return b.redo(op, *(with_three_axes(b, x, op.attrs["axis"]) for x in op.inputs), axis=1)


def _gather(b: Builder, op: Op, limit: int) -> list[Value]:
    x, indices = op.inputs
    return b.redo(op, with_three_axes(b, x, op.attrs["axis"]), b.reshape(indices, [indices.size]), axis=1)


def _reduction(b: Builder, op: Op, limit: int) -> list[Value]:
    x, axes = op.inputs[0], op.attrs["axes"]
    groups = _runs(range(x.rank), axes.__contains__)
    reduced = [position for position, group in enumerate(groups) if group[0] in axes]
    shape = _merged(x.shape, groups)
    if len(groups) <= limit:
        return [b.reduce(op.kind, b.reshape(x, shape), reduced)]
    for axis in reduced:
        x = b.reduce(op.kind, with_three_axes(b, b.reshape(x, shape), axis), [1])
        shape = replaced(shape, axis, 1)
    return [x]


def _transpose(b: Builder, op: Op, limit: int) -> list[Value]:
    """Merge the axes that stay neighbours. If too many remain, move one run of them to its position at a time."""
    x = op.inputs[0]
    order = [axis for axis in range(x.rank) if x.shape[axis] != 1]
    goal = [axis for axis in op.attrs["perm"] if axis in order]
    while order != goal:
        runs = _next_order(order, goal, limit)
        stored = [run for axis in order for run in runs if run[0] == axis]
        x = b.transpose(b.reshape(x, _merged(op.inputs[0].shape, stored)), [stored.index(run) for run in runs])
        order = [axis for run in runs for axis in run]
    return [x]


def _next_order(order: list[int], goal: list[int], limit: int) -> Groups:
    runs = _runs(goal, lambda axis: order.index(axis) - goal.index(axis))
    if len(runs) <= limit:
        return runs
    placed, moved = runs[:2] if runs[0][0] == order[0] else ([], runs[0])
    start = order.index(moved[0])
    return [run for run in (placed, moved, order[len(placed) : start], order[start + len(moved) :]) if run]


def _neutral_attributes(op: Op, size: Dim) -> dict[str, object]:
    """Return the attributes with which the operator leaves an axis of this size unchanged."""
    neutral = {"begin": 0, "end": size, "strides": 1, "size": size, "multiples": 1, "shape": size, "paddings": (0, 0)}
    return {name: attribute for name, attribute in neutral.items() if name in op.attrs}


def _axis_by_axis(b: Builder, op: Op, limit: int) -> list[Value]:
    """Emit an operator with per-axis attributes in steps. Each treats as many axes as it can, and merges the rest."""
    x = b.with_rank(op.inputs[0], op.output.rank)
    shape = x.shape
    names = list(_neutral_attributes(op, 1))
    wanted = [{name: op.attrs[name][axis] for name in names} for axis in range(x.rank)]
    pending = [axis for axis in range(x.rank) if wanted[axis] != _neutral_attributes(op, shape[axis])]
    while pending:
        count = len(pending)
        while len(groups := _singling_out(shape, pending[:count])) > limit and count > 1:
            count -= 1
        treated, pending, merged = pending[:count], pending[count:], _merged(shape, groups)
        attributes = [
            wanted[group[0]] if group[0] in treated else _neutral_attributes(op, size)
            for group, size in zip(groups, merged, strict=True)
        ]
        changes = {name: tuple(attribute[name] for attribute in attributes) for name in names}
        [x] = b.redo(op, b.reshape(x, merged), *op.inputs[1:], **changes)
        shape = tuple(op.output.shape[axis] if axis in treated else size for axis, size in enumerate(shape))
    return [x]


def _singling_out(shape: Shape, axes: Sequence[int]) -> Groups:
    """Return groups in which each of `axes` stands alone, and the other axes are merged."""
    present = [axis for axis, size in enumerate(shape) if size != 1 or axis in axes]
    return _runs(present, lambda axis: axis if axis in axes else None)


def _reverse(b: Builder, op: Op, limit: int) -> list[Value]:
    x = op.inputs[0]
    for axis in op.attrs["axes"]:
        x = b.reverse(with_three_axes(b, b.reshape(x, op.output.shape), axis), 1)
    return [x]


def _flat(b: Builder, op: Op, limit: int) -> list[Value]:
    return b.redo(op, *op.inputs, shape=(op.output.size,))


_MERGES: dict[Axes, Merge] = {
    Axes.ELEMENTWISE: _elementwise,
    Axes.ONE: _one_axis,
    Axes.SEARCHED: _one_axis,
    Axes.EACH: _axis_by_axis,
    Axes.EXPANDED: _axis_by_axis,
    Axes.REVERSED: _reverse,
    Axes.REDUCED: _reduction,
    Axes.LAST: _last_axis,
    Axes.MATRICES: _batch_matmul,
    Axes.GATHERED: _gather,
    Axes.PERMUTED: _transpose,
    Axes.GENERATED: _flat,
}
