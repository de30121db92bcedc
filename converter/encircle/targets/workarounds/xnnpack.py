"""Avoids the faults of XNNPACK, the delegate that LiteRT uses on the CPU."""

import itertools
from typing import NamedTuple

import numpy as np

from encircle.analysis.reach import downstream
from encircle.ir import FLOAT16, FLOAT32, Builder, Graph, Op, Shape, Value, dims
from encircle.ir.operators import ELEMENTWISE
from encircle.passes.rewriting import Replacement, reemitted, rewrite
from encircle.targets.spec.target import Target
from encircle.targets.workarounds.copies import copy_of
from encircle.targets.workarounds.litert import selection_test

_ON_IMAGES = (
    *("CONV_2D", "DEPTHWISE_CONV_2D", "AVERAGE_POOL_2D", "MAX_POOL_2D"),
    *("DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "RESIZE_BILINEAR"),
)
_HUGE = 1e18
_SATURATED = 128.0
"""From here on the sigmoid is exactly 0 or 1 in float32."""
_MASKING = ("ADD", "SUB", "MUL", "SELECT_V2", "PADV2", "CONCATENATION", "IF", "WHILE")
_BOUNDED = ("SOFTMAX", "LOGISTIC", "TANH")
_MAX_RANK = 6
_WORTH_NOT_PACKING = 2**16


def xnnpack_empty_batches(graph: Graph, target: Target) -> None:
    """Add one image of zeros to an empty batch of selected regions, and cut it off after the operators on images.

    XNNPACK skips such an operator if the batch is empty, and leaves its height and width undefined. A batch of images
    that the caller gives is left as it is, since the guard would make every run size its tensors anew.
    """
    is_selection = selection_test(graph)
    filled: dict[Value, Value] = {}
    """This maps a tensor that may be empty to the same with at least one image."""

    def guard(b: Builder, op: Op) -> Replacement:
        if not op.outputs or op.output.rank != 4 or dims.at_least(count := op.output.shape[0], 1):
            return None
        if op.kind in _ON_IMAGES and is_selection(count):
            x, *weights = op.inputs
            if x not in filled:
                filled[x] = b.pad(x, [(0, dims.maximum(count, 1) - count), *[(0, 0)] * 3])
            operands = [filled[x], *weights]
        elif op.kind in ELEMENTWISE and all(_follows(x, count, filled) for x in op.inputs):
            operands = [filled.get(x, x) for x in op.inputs]
        else:
            return None
        [result] = b.redo(op, *operands)
        cut = b.slice(result, 0, 0, count)
        filled[cut] = result
        return cut

    if any(op.kind in _ON_IMAGES and not op.output.is_static for op in graph.all_ops()):
        rewrite(graph, guard)


def _follows(x: Value, count: dims.Dim, filled: dict[Value, Value]) -> bool:
    """Return whether `x` has been filled, or is the same for every image."""
    return x.shape[0] == count if x in filled else x.rank < 4 or x.shape[0] == 1


def xnnpack_masked_sigmoids(graph: Graph, target: Target) -> None:
    """Clamp each input of LOGISTIC that the huge constant of a mask reaches.

    XNNPACK with AVX-512 gives NaN for inputs from about 1e27 on.
    """
    if not any(op.kind == "LOGISTIC" for op in graph.all_ops()):
        return
    fills = [x for op in graph.all_ops() if op.kind in _MASKING for x in op.inputs if _is_huge(x)]
    masked = downstream(fills, lambda op: op.kind not in _BOUNDED, only=lambda x: x.dtype == FLOAT32)
    for each in graph.walk():
        for op in reemitted(each):
            if op.kind == "LOGISTIC" and op.inputs[0] in masked:
                op.set_inputs([Builder(each, op.origin).clip(op.inputs[0], -_SATURATED, _SATURATED)])


def _is_huge(x: Value) -> bool:
    if not x.is_constant or x.dtype != FLOAT32:
        return False
    magnitudes = np.abs(x.array)
    return bool(((magnitudes >= _HUGE) & (magnitudes < np.inf)).any())


def xnnpack_products_of_zero(graph: Graph, target: Target) -> None:
    """Copy each operand of a MAXIMUM or MINIMUM that follows from a factor of zero and broadcasts the other operand.

    XNNPACK works such an operand out in advance, takes the operator for a clamp, and so loses the broadcast. It sees
    through a TRANSPOSE that changes nothing, but not through a PAD or a CAST.
    """
    for each in graph.walk():
        if any(map(_stretching, each.ops)):
            _hide_products(each, target)


def _hide_products(graph: Graph, target: Target) -> None:
    products = [op for op in graph.ops if op.kind in ("MUL", "DIV")]
    zeros = [op.output for op in products if any(x.is_constant and not x.array.any() for x in op.inputs)]
    foreseen = downstream(zeros, subgraphs=False)
    for op in reemitted(graph):
        for x in _stretching(op):
            if x in foreseen:
                op.replace_input(x, copy_of(Builder(graph, op.origin), x, target, ("PAD", "CAST")))


def _stretching(op: Op) -> list[Value]:
    """Return the computed operands of a MAXIMUM or MINIMUM that make its result larger than the other one."""
    if op.kind not in ("MAXIMUM", "MINIMUM") or op.output.dtype != FLOAT32:
        return []
    return [x for x, other in (op.inputs, op.inputs[::-1]) if x.producer and other.shape != op.output.shape]


def xnnpack_shared_transposes(graph: Graph, target: Target) -> None:
    """Repeat a TRANSPOSE that gives both factors of a product, since XNNPACK merges it into the right one."""
    for each in graph.walk():
        for op in reemitted(each):
            if op.kind != "BATCH_MATMUL" or op.inputs[0] is not op.inputs[1]:
                continue
            if move := op.inputs[0].made_by("TRANSPOSE"):
                op.set_inputs([move.output, *Builder(each, move.origin).redo(move, *move.inputs)])


class _Phase(NamedTuple):
    """Describes a strided slice of the tensor `whole`."""

    whole: Value
    strides: Shape
    begin: Shape


def xnnpack_single_rows(graph: Graph, target: Target) -> None:
    """Multiply one row by a large computed matrix element by element, and sum, as in attention for one token.

    XNNPACK packs the matrix of a BATCH_MATMUL anew in each run, which for one row takes longer than the product.
    """

    def as_sum(b: Builder, op: Op) -> Replacement:
        if op.kind != "BATCH_MATMUL" or op.attrs["adj_x"] or any(x.dtype != FLOAT32 or x.constant for x in op.inputs):
            return None
        row, matrix = op.inputs
        is_large = isinstance(matrix.size, int) and matrix.size >= _WORTH_NOT_PACKING
        if not is_large or row.shape[:-1] != (*matrix.shape[:-2], 1) or matrix.rank > 4 or matrix.made_by("DEQUANTIZE"):
            return None
        if op.attrs["adj_y"]:
            return b.reshape(b.reduce("SUM", b.mul(matrix, row), [-1]), op.output.shape)
        return b.reduce("SUM", b.mul(matrix, b.reshape(row, (*matrix.shape[:-1], 1))), [-2])

    if any(op.kind == "BATCH_MATMUL" and op.output.shape[-2] == 1 for op in graph.all_ops()):
        rewrite(graph, as_sum)


def xnnpack_strided_slices(graph: Graph, target: Target) -> None:
    """Turn strided slices whose phases are all joined again, as in Swin and YOLOv5, into one TRANSPOSE.

    XNNPACK takes no slice with a stride.
    """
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
            # Each strided axis is split into its position in a part and its phase. Phases go before the joined axis.
            sizes = {(axis, 0): size for axis, size in enumerate(part)} | {(axis, 1): strides[axis] for axis in order}
            split = sorted(sizes)
            moved = [(axis, 0) for axis in range(x.rank)]
            moved[joined:joined] = [(axis, 1) for axis in order]
            spread = b.reshape(x, [sizes[axis] for axis in split])
            return b.reshape(b.transpose(spread, [*map(split.index, moved)]), op.output.shape)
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
    """Widen float16 with DEQUANTIZE instead of CAST if the graph has a TRANSPOSE that XNNPACK cannot run.

    XNNPACK of TFLite 2.14 claims any TRANSPOSE, and then fails to start. The interpreter goes on without it, but loses
    each float16 operand that no DEQUANTIZE widens.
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
