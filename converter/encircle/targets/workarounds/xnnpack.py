"""Avoids the faults of XNNPACK, the delegate that LiteRT uses on the CPU."""

import itertools
from typing import NamedTuple

import numpy as np

from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.dims import Shape
from encircle.ir.dtypes import FLOAT16, FLOAT32
from encircle.ir.graph import Graph, Op, Value
from encircle.ir.operators import OPERATORS, Axes
from encircle.passes.rewriting import Replacement, reemitted, rewrite
from encircle.targets.spec.target import Target
from encircle.targets.workarounds.copies import copy_of
from encircle.targets.workarounds.litert import selection_test

_ON_IMAGES = (
    *("CONV_2D", "DEPTHWISE_CONV_2D", "AVERAGE_POOL_2D", "MAX_POOL_2D"),
    *("DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "RESIZE_BILINEAR"),
)


def xnnpack_empty_batches(graph: Graph, target: Target) -> None:
    """XNNPACK skips an operator on images if the batch is empty, and leaves its height and width undefined.

    A batch of selected regions is often empty. It gets one image of zeros in that case, which is cut off again after
    the last of the operators that follow each other. A batch that the caller gives as a batch of images is left as it
    is, since the guard would make every run of every such model size its tensors anew.
    """
    is_selection = selection_test(graph)
    filled: dict[Value, Value] = {}
    """For a tensor that may be empty, the same with at least one image."""

    def guard(b: Builder, op: Op) -> Replacement:
        if not op.outputs or op.output.rank != 4 or dims.at_least(count := op.output.shape[0], 1):
            return None
        if op.kind in _ON_IMAGES and is_selection(count):
            x, *weights = op.inputs
            if x not in filled:
                filled[x] = _like(b.pad(x, [(0, dims.maximum(count, 1) - count), *[(0, 0)] * 3]), x)
            operands = [filled[x], *weights]
        elif OPERATORS[op.kind].axes is Axes.ELEMENTWISE and all(_follows(x, count, filled) for x in op.inputs):
            operands = [filled.get(x, x) for x in op.inputs]
        else:
            return None
        result = _like(b.redo(op, *operands)[0], op.output)
        cut = _like(b.slice(result, 0, 0, count), result)
        filled[cut] = result
        return cut

    if any(op.kind in _ON_IMAGES and not op.output.is_static for op in graph.all_ops()):
        rewrite(graph, guard)


def _follows(x: Value, count: dims.Dim, filled: dict[Value, Value]) -> bool:
    """Whether `x` has been filled, or is the same for every image."""
    return x.shape[0] == count if x in filled else x.rank < 4 or x.shape[0] == 1


def _like(new: Value, old: Value) -> Value:
    new.quantization = old.quantization
    return new


_HUGE = 1e18
_SATURATED = 128.0
"""From here on the sigmoid is exactly 0 or 1 in float32."""
_MASKING = ("ADD", "SUB", "MUL", "SELECT_V2", "PADV2", "CONCATENATION", "IF", "WHILE")
_BOUNDED = ("SOFTMAX", "LOGISTIC", "TANH")


def xnnpack_masked_sigmoids(graph: Graph, target: Target) -> None:
    """Keeps the huge numbers of masks away from LOGISTIC, for which XNNPACK with AVX-512 gives NaN from about 1e27 on.

    Clamps only the inputs that a huge constant reaches, so that other models pay nothing.
    """
    if any(op.kind == "LOGISTIC" for op in graph.all_ops()):
        _bound(graph, masked=set())


def _bound(graph: Graph, masked: set[Value]) -> bool:
    """Returns whether a huge number may leave the graph."""
    for op in reemitted(graph):
        reached = not masked.isdisjoint(op.inputs) or _applies_mask(op)
        if reached and op.kind == "LOGISTIC" and op.output.dtype == FLOAT32:
            op.set_inputs([Builder(graph, op.origin).clip(op.inputs[0], -_SATURATED, _SATURATED)])
        leaving = [_bound(inner, set(inner.inputs if reached else ())) for inner in op.graphs]
        if (reached or any(leaving)) and op.kind not in _BOUNDED:
            masked.update(value for value in op.outputs if value.dtype == FLOAT32)
    return not masked.isdisjoint(graph.outputs)


def _applies_mask(op: Op) -> bool:
    if op.kind not in _MASKING:
        return False
    constants = (np.abs(value.array) for value in op.inputs if value.is_constant and value.dtype == FLOAT32)
    return any(((sizes >= _HUGE) & (sizes < np.inf)).any() for sizes in constants)


def xnnpack_products_of_zero(graph: Graph, target: Target) -> None:
    """XNNPACK works out in advance what follows from a factor of zero.

    It takes a MAXIMUM or MINIMUM with such a result for a clamp of the other operand, and so loses the broadcast. It
    sees through a TRANSPOSE that changes nothing, but not through a PAD or a CAST.
    """
    for each in graph.walk():
        if any(map(_stretching, each.ops)):
            _hide_products(each, target)


def _hide_products(graph: Graph, target: Target) -> None:
    foreseen: set[Value] = set()
    for op in reemitted(graph):
        for value in filter(foreseen.__contains__, _stretching(op)):
            op.replace_input(value, copy_of(Builder(graph, op.origin), value, target, ("PAD", "CAST")))
        has_zero = op.kind in ("MUL", "DIV") and any(x.is_constant and not x.array.any() for x in op.inputs)
        if has_zero or not foreseen.isdisjoint(op.inputs):
            foreseen.update(op.outputs)


def _stretching(op: Op) -> list[Value]:
    """The computed operands of a MAXIMUM or MINIMUM that make its result larger than the other one."""
    if op.kind not in ("MAXIMUM", "MINIMUM") or op.output.dtype != FLOAT32:
        return []
    return [x for x, other in (op.inputs, op.inputs[::-1]) if x.producer and other.shape != op.output.shape]


def xnnpack_shared_transposes(graph: Graph, target: Target) -> None:
    """XNNPACK merges a TRANSPOSE into the right factor of a product, and so changes the left one if it is the same."""
    for each in graph.walk():
        for op in reemitted(each):
            x, y = op.inputs if op.kind == "BATCH_MATMUL" else (None, None)
            if x and x is y and (move := x.made_by("TRANSPOSE")):
                [twin] = Builder(each, move.origin).redo(move, *move.inputs)
                twin.quantization = x.quantization
                op.set_inputs([x, twin])


_MAX_RANK = 6


class _Phase(NamedTuple):
    whole: Value
    strides: Shape
    begin: Shape


def xnnpack_strided_slices(graph: Graph, target: Target) -> None:
    """XNNPACK takes no slice with a stride. All their phases joined again, as in Swin and YOLOv5, are a TRANSPOSE."""
    if any(op.kind == "STRIDED_SLICE" and set(op.attrs["strides"]) != {1} for op in graph.all_ops()):
        rewrite(graph, _transposed)


def _transposed(b: Builder, op: Op) -> Replacement:
    if op.kind != "CONCATENATION" or op.output.quantization or not op.output.is_static:
        return None
    phases, joined = [_phase_of(part) for part in op.inputs], op.attrs["axis"]
    (x, strides, _), part = phases[0], op.inputs[0].shape
    if any(phase[:2] != (x, strides) for phase in phases) or any(each.shape != part for each in op.inputs):
        return None
    strided = [axis for axis, stride in enumerate(strides) if stride != 1]
    is_covered = x.shape == tuple(size * stride for size, stride in zip(part, strides, strict=True))
    if not strided or not is_covered or not x.is_static or x.rank + len(strided) > _MAX_RANK:
        return None
    for order in itertools.permutations(strided):
        wanted = itertools.product(*(range(dims.bounds(strides[axis])[1]) for axis in order))
        if [tuple(phase.begin[axis] for axis in order) for phase in phases] == list(wanted):
            # Each axis is split into its place in a part and its phase. The phases go before the joined axis.
            split = [(axis, is_phase) for axis in range(x.rank) for is_phase in range(1 + (axis in strided))]
            places = [(axis, 0) for axis in range(x.rank)]
            places[joined:joined] = [(axis, 1) for axis in order]
            spread = b.reshape(x, [(part, strides)[is_phase][axis] for axis, is_phase in split])
            return b.reshape(b.transpose(spread, [*map(split.index, places)]), op.output.shape)
    return None


def _phase_of(part: Value) -> _Phase:
    cut = part.made_by("STRIDED_SLICE")
    if cut is None or set(cut.attrs["strides"]) == {1}:
        return _Phase(part, (1,) * part.rank, (0,) * part.rank)
    whole, strides, begin = _phase_of(cut.inputs[0])
    return _Phase(
        whole,
        tuple(outer * inner for outer, inner in zip(strides, cut.attrs["strides"], strict=True)),
        tuple(first + outer * inner for first, outer, inner in zip(begin, strides, cut.attrs["begin"], strict=True)),
    )


def xnnpack_unchecked_transposes(graph: Graph, target: Target) -> None:
    """XNNPACK of TFLite 2.14 claims any TRANSPOSE, and then fails to start. The interpreter goes on without it,
    but on the way back it loses each float16 operand that no DEQUANTIZE widens.
    """
    is_undone = any(op.kind == "TRANSPOSE" and not _suits_xnnpack(op.output) for op in graph.all_ops())
    if is_undone and target.takes_quantized("DEQUANTIZE", FLOAT16):
        rewrite(graph, _dequantize)


def _suits_xnnpack(x: Value) -> bool:
    return x.dtype == FLOAT32 or (x.dtype.itemsize == 1 and x.quantization is not None)


def _dequantize(b: Builder, op: Op) -> Replacement:
    if op.kind != "CAST" or op.inputs[0].dtype != FLOAT16:
        return None
    return b.cast(b.emit("DEQUANTIZE", *op.inputs), op.output.dtype)
