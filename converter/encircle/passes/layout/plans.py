"""For each family of operators, the ways to run one on tensors that are stored in other axis orders."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from encircle.ir.graph import Op
from encircle.ir.operators.elementwise import ELEMENTWISE
from encircle.ir.operators.reductions import ALONG_LAST_AXIS, REDUCTIONS
from encircle.passes.layout.orders import Order, across_reshape, identity, pick, without


class Plan(NamedTuple):
    """The orders of the inputs and of the results, and the attributes that change."""

    inputs: Sequence[Order]
    result: Order
    changes: dict[str, Any]


Planner = Callable[[Op, Sequence[Order], Sequence[Order]], Iterator[Plan]]
"""Takes orders in which full-rank inputs are at hand, and orders in which the result is wished."""
PLANNERS: dict[str, Planner] = {}
# Attributes that hold an entry for each axis.
_AXIS_LISTS = ("begin", "end", "strides", "size", "paddings", "multiples", "shape")


def _plans(*kinds: str) -> Callable[[Planner], Planner]:
    def register(planner: Planner) -> Planner:
        PLANNERS.update(dict.fromkeys(kinds, planner))
        return planner

    return register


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
    """The order of an operand with fewer axes, which broadcasting aligns at the end."""
    return order if rank == len(order) else without(order, range(len(order) - rank))


BROADCASTING = frozenset({*ELEMENTWISE, "BROADCAST_TO", "BATCH_MATMUL"})


@_plans(*ELEMENTWISE, "QUANTIZE", "DEQUANTIZE", "BITCAST", "BROADCAST_TO", "CONCATENATION", "SPLIT", "SPLIT_V")
@_plans("STRIDED_SLICE", "SLICE", "PAD", "PADV2", "MIRROR_PAD", "TILE", "REVERSE_V2", "CUMSUM")
def any_order(op: Op, held: Sequence[Order], wished: Sequence[Order]) -> Iterator[Plan]:
    for order in dict.fromkeys((*held, *wished)):
        if len(order) == op.output.rank:
            yield Plan([_trailing(order, x.rank) for x in op.inputs], order, _remapped(op, order))


@_plans(*REDUCTIONS, "ARG_MAX", "ARG_MIN")
def reduction(op: Op, held: Sequence[Order], wished: Sequence[Order]) -> Iterator[Plan]:
    """It takes what it is given: its result is small, so a wish for that should not steer the tensors before it."""
    axes = () if op.attrs.get("keep_dims") else op.attrs.get("axes") or (op.attrs["axis"],)
    for order in held:
        yield Plan([order], without(order, axes), _remapped(op, order))


@_plans(*set(ALONG_LAST_AXIS) - {"LOCAL_RESPONSE_NORMALIZATION"}, "FULLY_CONNECTED", "TOPK_V2")
def last_axis_last(op: Op, held: Sequence[Order], wished: Sequence[Order]) -> Iterator[Plan]:
    last = op.output.rank - 1
    for given in (*held, *wished):
        if len(given) == last + 1:
            order = (*(axis for axis in given if axis != last), last)
            yield Plan([order, *(identity(x.rank) for x in op.inputs[1:])], order, {})


@_plans("BATCH_MATMUL")
def batch_matmul(op: Op, held: Sequence[Order], wished: Sequence[Order]) -> Iterator[Plan]:
    """Any order of the batch axes. The right operand may also come with its last two swapped."""
    rows, columns = op.output.rank - 2, op.output.rank - 1
    for given in (*held, *wished, identity(op.output.rank)):
        if len(given) == op.output.rank:
            batch = tuple(axis for axis in given if axis < rows)
            order, (x, y) = (*batch, rows, columns), op.inputs
            for swapped in (False, True):
                right = _trailing((*batch, columns, rows) if swapped else order, y.rank)
                yield Plan([_trailing(order, x.rank), right], order, {"adj_y": op.attrs["adj_y"] != swapped})


@_plans("GATHER")
def gather(op: Op, held: Sequence[Order], wished: Sequence[Order]) -> Iterator[Plan]:
    (x, indices), axis = op.inputs, op.attrs["axis"]
    for order in () if x.constant else (*held, *(wished if indices.rank == 1 else ())):
        if len(order) == x.rank:
            runs = [
                range(axis, axis + indices.rank) if at == axis else [at if at < axis else at + indices.rank - 1]
                for at in order
            ]
            yield Plan([order, identity(indices.rank)], tuple(at for run in runs for at in run), _remapped(op, order))


@_plans("RESHAPE")
def reshape(op: Op, held: Sequence[Order], wished: Sequence[Order]) -> Iterator[Plan]:
    source, target = op.inputs[0].shape, op.output.shape
    pairs = [(order, across_reshape(order, source, target)) for order in held]
    for before, after in (*((across_reshape(order, target, source), order) for order in wished), *pairs):
        if before is not None and after is not None:
            yield Plan([before], after, {"shape": pick(target, after)})
