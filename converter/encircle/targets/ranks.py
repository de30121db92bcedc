"""Operators of more axes than a kernel takes, as the same operators on tensors whose axes are merged."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeAlias

from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.dims import Dim, Shape
from encircle.ir.graph import Op, Value
from encircle.ir.operators.elementwise import ELEMENTWISE
from encircle.ir.operators.reductions import ALONG_LAST_AXIS, REDUCTIONS
from encircle.ir.operators.table import replaced
from encircle.passes.rewriting import Replacement

Groups: TypeAlias = list[list[int]]
"""Runs of neighbouring axes that become one."""


def with_fewer_axes(b: Builder, op: Op, limit: int) -> Replacement:
    """The result may still have too many, if no merging helps."""
    merge = _MERGES.get(op.kind)
    results = merge(b, op, limit) if merge else None
    return results and [b.reshape(new, old.shape) for old, new in zip(op.outputs, results, strict=True)]


def with_more_axes(b: Builder, op: Op, rank: int) -> Replacement:
    """For kernels that take only images."""
    x, *others = op.inputs
    if _MERGES.get(op.kind) is not _axis_by_axis or x.rank >= rank:
        return None
    neutral = _neutral_settings(op.kind, 1)
    changes = {name: (setting,) * (rank - op.output.rank) + op.attrs[name] for name, setting in neutral.items()}
    return b.reshape(b.redo(op, b.with_rank(x, rank), *others, **changes)[0], op.output.shape)


def _runs(axes: Iterable[int], key: Callable[[int], Hashable]) -> Groups:
    return [list(run) for _, run in itertools.groupby(axes, key)]


def _merged(shape: Shape, groups: Groups) -> Shape:
    return tuple(dims.product(shape[axis] for axis in group) for group in groups)


def _around(b: Builder, x: Value, axis: int) -> Value:
    """As three axes, with `axis` in the middle."""
    return b.reshape(x, (dims.product(x.shape[:axis]), x.shape[axis], dims.product(x.shape[axis + 1 :])))


def _broadcast_together(b: Builder, operands: Sequence[Value], shape: Shape, kept: int, limit: int) -> list[Value]:
    """Operands that broadcast to `shape`, bar their last `kept` axes, with at most `limit` axes each."""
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
    return b.redo(op, *(_around(b, x, op.attrs["axis"]) for x in op.inputs), axis=1)


def _gather(b: Builder, op: Op, limit: int) -> list[Value]:
    x, indices = op.inputs
    return b.redo(op, _around(b, x, op.attrs["axis"]), b.reshape(indices, [indices.size]), axis=1)


def _reduction(b: Builder, op: Op, limit: int) -> list[Value]:
    x, axes = op.inputs[0], op.attrs["axes"]
    groups = _runs(range(x.rank), axes.__contains__)
    reduced = [place for place, group in enumerate(groups) if group[0] in axes]
    shape = _merged(x.shape, groups)
    if len(groups) <= limit:
        return [b.reduce(op.kind, b.reshape(x, shape), reduced)]
    for axis in reduced:
        x = b.reduce(op.kind, _around(b, b.reshape(x, shape), axis), [1])
        shape = replaced(shape, axis, 1)
    return [x]


def _transpose(b: Builder, op: Op, limit: int) -> list[Value]:
    """Axes that stay neighbours are merged. If too many remain, each step brings one run of them to its place."""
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


def _neutral_settings(kind: str, size: Dim) -> dict[str, object]:
    """What leaves an axis of this size as it is."""
    match kind:
        case "STRIDED_SLICE":
            return {"begin": 0, "end": size, "strides": 1}
        case "SLICE":
            return {"begin": 0, "size": size}
        case "TILE":
            return {"multiples": 1}
        case "BROADCAST_TO":
            return {"shape": size}
    return {"paddings": (0, 0)}


def _axis_by_axis(b: Builder, op: Op, limit: int) -> list[Value]:
    """For operators with a setting for each axis. Each step treats as many axes as it can, and merges the others."""
    x = b.with_rank(op.inputs[0], op.output.rank)
    shape = x.shape
    names = list(_neutral_settings(op.kind, 1))
    wanted = [{name: op.attrs[name][axis] for name in names} for axis in range(x.rank)]
    pending = [axis for axis in range(x.rank) if wanted[axis] != _neutral_settings(op.kind, shape[axis])]
    while pending:
        count = len(pending)
        while len(groups := _singling_out(shape, pending[:count])) > limit and count > 1:
            count -= 1
        treated, pending, merged = pending[:count], pending[count:], _merged(shape, groups)
        settings = [
            wanted[group[0]] if group[0] in treated else _neutral_settings(op.kind, size)
            for group, size in zip(groups, merged, strict=True)
        ]
        changes = {name: tuple(setting[name] for setting in settings) for name in names}
        [x] = b.redo(op, b.reshape(x, merged), *op.inputs[1:], **changes)
        shape = tuple(op.output.shape[axis] if axis in treated else size for axis, size in enumerate(shape))
    return [x]


def _singling_out(shape: Shape, axes: Sequence[int]) -> Groups:
    present = [axis for axis, size in enumerate(shape) if size != 1 or axis in axes]
    return _runs(present, lambda axis: axis if axis in axes else None)


def _reverse(b: Builder, op: Op, limit: int) -> list[Value]:
    x = op.inputs[0]
    for axis in op.attrs["axes"]:
        x = b.reverse(_around(b, b.reshape(x, op.output.shape), axis), 1)
    return [x]


def _flat(b: Builder, op: Op, limit: int) -> list[Value]:
    return b.redo(op, *op.inputs, shape=(op.output.size,))


_MERGES: dict[str, Callable[[Builder, Op, int], list[Value]]] = {
    **dict.fromkeys((*ELEMENTWISE, "BITCAST"), _elementwise),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys((*ALONG_LAST_AXIS, "FULLY_CONNECTED", "TOPK_V2"), _last_axis),
    **dict.fromkeys(("ARG_MAX", "ARG_MIN", "CONCATENATION", "CUMSUM", "SPLIT", "SPLIT_V"), _one_axis),
    **dict.fromkeys(("BROADCAST_TO", "MIRROR_PAD", "PAD", "PADV2", "SLICE", "STRIDED_SLICE", "TILE"), _axis_by_axis),
    **dict.fromkeys(("FILL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM"), _flat),
    "BATCH_MATMUL": _batch_matmul,
    "GATHER": _gather,
    "REVERSE_V2": _reverse,
    "TRANSPOSE": _transpose,
}
