"""Lists the ways to run an operator on tensors that are stored in other axis orders.

A tensor `x` that is stored in an order is stored as `x.transpose(order)`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from encircle.ir import Op, Shape, dims
from encircle.ir.operators import OPERATORS, Axes

Order = tuple[int, ...]
T = TypeVar("T")


class Plan(NamedTuple):
    """Holds the orders of the inputs and of the results, and the attributes that change."""

    inputs: Sequence[Order]
    result: Order
    changes: dict[str, Any]


Planner = Callable[[Op, Sequence[Order], Sequence[Order]], Iterator[Plan]]
"""A planner takes the orders in which the inputs are stored, and those in which users would like the result."""
_PLANNERS: dict[Axes, Planner] = {}
_AXIS_LISTS = ("begin", "end", "strides", "size", "paddings", "multiples", "shape")
"""These attributes hold an entry for each axis."""


@functools.cache
def identity(rank: int) -> Order:
    return tuple(range(rank))


def pick(items: Sequence[T], order: Sequence[int]) -> tuple[T, ...]:
    """Return `items`, of which there is one for each axis, in `order`."""
    return tuple([items[axis] for axis in order])


def essence(order: Order, shape: Shape) -> Order:
    """Return the order without its axes of size 1. If two orders agree in this, a reshape turns one into the other."""
    return tuple([axis for axis in order if shape[axis] != 1])


def completed(part: Sequence[int], rank: int) -> Order:
    """Return the order `part` with the missing axes added, each at its own position."""
    rest = iter(part)
    return tuple(next(rest) if axis in part else axis for axis in range(rank))


@functools.lru_cache(256)
def without(order: Order, axes: Sequence[int]) -> Order:
    """Return the order of what is left when `axes` are removed."""
    return tuple(axis - sum(gone < axis for gone in axes) for axis in order if axis not in axes)


@functools.lru_cache(256)  # The layers of a model repeat their shapes.
def across_reshape(order: Order, source: Shape, target: Shape) -> Order | None:
    """Return the order of the reshaped tensor, if no element has to move. Merging axes must lie side by side."""
    groups = _groups(source, target)
    if groups is None:
        return None
    stored = essence(order, source)
    result: list[int] = []
    while stored:
        merged, made = groups.get(stored[0], ((), ()))
        if not merged or stored[: len(merged)] != merged:
            return None
        stored = stored[len(merged) :]
        result += made
    return completed(result, len(target))


def _groups(source: Shape, target: Shape) -> dict[int, tuple[Order, Order]] | None:
    """Pair the runs of axes that have equal products, and return them by their first source axis."""
    left, right = (list(reversed(essence(identity(len(shape)), shape))) for shape in (source, target))
    groups = {}
    while left and right:
        merged, made = [left.pop()], [right.pop()]
        while (have := dims.product(pick(source, merged))) != (want := dims.product(pick(target, made))):
            short = have < want if isinstance(have, int) and isinstance(want, int) else dims.exact_quotient(want, have)
            run, rest = (merged, left) if (short and left) or not right else (made, right)
            if not rest:
                return None
            run.append(rest.pop())
        groups[merged[0]] = tuple(merged), tuple(made)
    return None if left or right else groups


def _plans(*behaviours: Axes) -> Callable[[Planner], Planner]:
    def register(planner: Planner) -> Planner:
        _PLANNERS.update(dict.fromkeys(behaviours, planner))
        return planner

    return register


def planner_of(op: Op) -> Planner | None:
    return _PLANNERS.get(OPERATORS[op.kind].axes) if op.outputs else None


def broadcasts(op: Op) -> bool:
    return OPERATORS[op.kind].axes in (Axes.ELEMENTWISE, Axes.EXPANDED, Axes.MATRICES)


def as_it_stands(op: Op) -> Plan:
    return Plan([identity(x.rank) for x in op.inputs], identity(op.output.rank) if op.outputs else (), {})


def _remapped(op: Op, order: Order) -> dict[str, Any]:
    changes: dict[str, Any] = {name: pick(op.attrs[name], order) for name in _AXIS_LISTS if name in op.attrs}
    if "axis" in op.attrs:
        changes["axis"] = order.index(op.attrs["axis"])
    if "axes" in op.attrs:
        changes["axes"] = tuple(sorted(map(order.index, op.attrs["axes"])))
    if (quantization := op.attrs.get("quantization")) and quantization.axis is not None:
        changes["quantization"] = dataclasses.replace(quantization, axis=order.index(quantization.axis))
    return changes


def _trailing(order: Order, rank: int) -> Order:
    """Return the order of an operand with fewer axes, which broadcasting aligns at the end."""
    return order if rank == len(order) else without(order, range(len(order) - rank))


@_plans(Axes.ELEMENTWISE, Axes.SCALED, Axes.ONE, Axes.EACH, Axes.EXPANDED, Axes.REVERSED)
def any_order(op: Op, held: Sequence[Order], wished: Sequence[Order]) -> Iterator[Plan]:
    for order in dict.fromkeys((*held, *wished)):
        if len(order) == op.output.rank:
            yield Plan([_trailing(order, x.rank) for x in op.inputs], order, _remapped(op, order))


@_plans(Axes.REDUCED, Axes.SEARCHED)
def reduction(op: Op, held: Sequence[Order], wished: Sequence[Order]) -> Iterator[Plan]:
    """Ignore wishes: the result is small and cheap to transpose, so it should not decide the order of the input."""
    axes = () if op.attrs.get("keep_dims") else op.attrs.get("axes") or (op.attrs["axis"],)
    for order in held:
        yield Plan([order], without(order, axes), _remapped(op, order))


@_plans(Axes.LAST)
def last_axis_last(op: Op, held: Sequence[Order], wished: Sequence[Order]) -> Iterator[Plan]:
    last = op.output.rank - 1
    for given in (*held, *wished):
        if len(given) == last + 1:
            order = (*(axis for axis in given if axis != last), last)
            yield Plan([order, *(identity(x.rank) for x in op.inputs[1:])], order, {})


@_plans(Axes.MATRICES)
def batch_matmul(op: Op, held: Sequence[Order], wished: Sequence[Order]) -> Iterator[Plan]:
    """Allow any order of the batch axes. The right operand may also come with its last two swapped.

    That can save a TRANSPOSE, but no time: XNNPACK is no faster with `adj_y`.
    """
    rows, columns = op.output.rank - 2, op.output.rank - 1
    for given in (*held, *wished, identity(op.output.rank)):
        if len(given) == op.output.rank:
            batch = tuple(axis for axis in given if axis < rows)
            order, (x, y) = (*batch, rows, columns), op.inputs
            for swapped in (False, True):
                right = _trailing((*batch, columns, rows) if swapped else order, y.rank)
                yield Plan([_trailing(order, x.rank), right], order, {"adj_y": op.attrs["adj_y"] != swapped})


@_plans(Axes.GATHERED)
def gather(op: Op, held: Sequence[Order], wished: Sequence[Order]) -> Iterator[Plan]:
    (x, indices), axis = op.inputs, op.attrs["axis"]
    if x.constant:
        return
    for order in (*held, *wished) if indices.rank == 1 else held:
        if len(order) == x.rank:
            result = [at if at < axis else at + indices.rank - 1 for at in order]
            position = order.index(axis)
            result[position : position + 1] = range(axis, axis + indices.rank)
            yield Plan([order, identity(indices.rank)], tuple(result), _remapped(op, order))


@_plans(Axes.RESHAPED)
def reshape(op: Op, held: Sequence[Order], wished: Sequence[Order]) -> Iterator[Plan]:
    source, target = op.inputs[0].shape, op.output.shape
    pairs = [(order, across_reshape(order, source, target)) for order in held]
    for before, after in (*((across_reshape(order, target, source), order) for order in wished), *pairs):
        if before is not None and after is not None:
            yield Plan([before], after, {"shape": pick(target, after)})
