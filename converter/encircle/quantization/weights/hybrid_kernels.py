"""Emits the layers and lookups that read small weights directly, in a model that computes in floats.

Such a layer quantizes its input to 8 bits at run time, and is several times faster than a float one. A lookup converts
only the rows that it reads, and rounds nothing.
"""

import numpy as np

from encircle.ir import FLOAT16, INT8, UINT8, Array, Builder, Constant, Op, Quantization, Value
from encircle.ir.compact_weights import Codes, Halves
from encircle.quantization.qparams import quantized_constant, symmetric_zero_point
from encircle.quantization.weights.kernel_forms import (
    Packing,
    bytes_of,
    has_channel_scales,
    packings_of,
    quantization_of,
)
from encircle.quantization.weights.rounding import to_halves
from encircle.targets.spec.target import Target

_GGML_RANK = 4


def hybrid_layer(b: Builder, op: Op, given: Codes, axis: int, target: Target) -> Value | None:
    """Emit the layer with its weights in the best form that the target takes, or return None if it takes none."""
    for packing in packings_of(given, axis, target.weight_forms(op.kind)):
        fits = op.kind == "FULLY_CONNECTED" or not packing.offsets
        if fits and (result := _layer(b, op, packing, target)):
            return result
    return None


def _layer(b: Builder, op: Op, packing: Packing, target: Target) -> Value | None:
    x, real, *bias = op.inputs
    assert packing.weights.quantization
    blocks, attrs = packing.weights.quantization.blocks, dict(op.attrs)
    is_ggml = bool(blocks and blocks.ggml)
    if is_ggml and x.rank > _GGML_RANK:
        x = b.reshape(x, (x.size // x.shape[-1], x.shape[-1]))
    x = b.pad(x, [(0, 0)] * (x.rank - 1) + [(0, packing.weights.shape[-1] - real.shape[-1])])
    if op.kind == "FULLY_CONNECTED" and not blocks:
        attrs["asymmetric_quantize_inputs"] = True
    # GGML's kernel has no bias. No kernel for blocks has an activation: LiteRT's own drops it without a word.
    late_bias = bias if is_ggml or packing.factors else []
    activation = attrs.pop("activation", None) if blocks or packing.factors or packing.offsets else None
    if late_bias:  # A convolution cannot do without a bias.
        bias = [] if op.kind == "FULLY_CONNECTED" else [b.full(bias[0].shape, 0, bias[0].dtype)]
    y = b.emit(op.kind, x, packing.weights, *bias, **attrs)
    assert y.producer
    if not target.takes(y.producer):
        return None
    if packing.factors:
        y = b.mul(y, Value.holding(packing.factors))
    if packing.offsets:
        y = b.add(y, _offset_term(b, x, packing.offsets, target))
    for addend in late_bias:
        y = y if addend.scalar == 0 else b.add(y, addend)
    return b.reshape(b.emit(activation, y) if activation else y, op.output.shape)


def _offset_term(b: Builder, x: Value, offsets: Constant, target: Target) -> Value:
    """Return what the offsets add to the layer's result: each multiplies the sum of its block of the input."""
    block_count = offsets.shape[1]
    if block_count == 1:
        sums = b.reduce("SUM", x, [-1])
    else:
        blocks = b.reshape(x, (*x.shape[:-1], block_count, x.shape[-1] // block_count))
        sums = b.reduce("SUM", blocks, [-1], keep_dims=False)
    return b.emit("FULLY_CONNECTED", sums, _offsets_tensor(offsets, target))


def _offsets_tensor(offsets: Constant, target: Target) -> Value:
    """Return the offsets as a tensor. Those of blocks become float16, as precise as the blocks' scales."""
    halves = offsets.shape[1] > 1 and target.takes_quantized("DEQUANTIZE", FLOAT16) and to_halves(offsets)
    return Value.holding(halves.widened() if halves else offsets)


def rows_of_halves(b: Builder, op: Op, given: Halves, target: Target) -> Value | None:
    [rows] = b.redo(op, Value.holding(given.numbers), op.inputs[1])
    return b.emit("DEQUANTIZE", rows) if rows.producer and target.takes(rows.producer) else None


def rows_of_codes(b: Builder, op: Op, given: Codes, target: Target) -> Value | None:
    """Emit a lookup in an integer table. Blocks are packed as for a layer, so a tied layer shares their buffer."""
    for kind in ("EMBEDDING_LOOKUP", "GATHER"):
        for packing in packings_of(given, op.attrs["axis"], target.weight_forms(kind)):
            if result := _rows_of_blocks(b, op, kind, packing, target):
                return result
    return _rows_of_bytes(b, op, given, target)


def _rows_of_blocks(b: Builder, op: Op, kind: str, packing: Packing, target: Target) -> Value | None:
    indices = b.reshape(op.inputs[1], [op.inputs[1].size])
    rows = b.gather(packing.weights, indices, 0) if kind == "GATHER" else b.emit(kind, indices, packing.weights)
    if packing.factors or not rows.producer or not target.takes(rows.producer):
        return None
    if packing.offsets:
        (count, length), block_count = rows.shape, packing.offsets.shape[1]
        offsets = b.unsqueeze(b.gather(_offsets_tensor(packing.offsets, target), indices, 0), -1)
        rows = b.reshape(b.add(b.reshape(rows, (count, block_count, length // block_count)), offsets), rows.shape)
    return b.reshape(b.slice(rows, 1, 0, op.output.shape[-1]), op.output.shape)


def _rows_of_bytes(b: Builder, op: Op, given: Codes, target: Target) -> Value | None:
    """Emit a lookup of int8 rows, and then apply the zero points and scales of those rows."""
    axis, indices, last = op.attrs["axis"], op.inputs[1], len(given.block) - 1
    usable = [each for each in (INT8, UINT8) if all(target.takes_quantized(x, each) for x in ("GATHER", "DEQUANTIZE"))]
    block_count, block_size = given.scales.shape[last], given.block[last]
    is_by_row = set(given.axes) <= {axis, last} and axis != last and given.block[axis] == 1
    has_whole_blocks = block_count * block_size == given.codes.shape[last]
    if not usable or not (has_channel_scales(given, axis) or (is_by_row and has_whole_blocks)):
        return None

    dtype = usable[0]
    integers = Constant.derived(UINT8, given.codes.shape, _unsigned, given.codes) if dtype == UINT8 else bytes_of(given)
    per_tensor = None if given.axes else quantization_of(given, axis)
    scale, zero_point = (per_tensor.scales[0], per_tensor.zero_points[0]) if per_tensor else (1.0, 0)
    table = quantized_constant(integers, Quantization((scale,), (zero_point + symmetric_zero_point(dtype),)))
    [codes] = b.redo(op, table, indices)
    rows = b.emit("DEQUANTIZE", codes, quantization=codes.quantization)
    if per_tensor:
        return rows
    has_blocks = last in given.axes and last != axis
    if has_blocks:
        rows = b.reshape(rows, (*rows.shape[:-1], block_count, block_size))

    def of_rows(parameters: Constant) -> Value:
        found = Value.holding(parameters)
        if axis in given.axes:
            [found] = b.redo(op, found, indices)
        else:
            found = b.reshape(found, [block_count] if has_blocks else ())
        return b.unsqueeze(found, -1) if has_blocks else found

    if given.zero_points:
        rows = b.sub(rows, of_rows(given.zero_points))
    return b.reshape(b.mul(rows, of_rows(given.scales)), op.output.shape)


def _unsigned(codes: Array) -> Array:
    unsigned: Array = codes.view(UINT8) ^ np.uint8(128)
    return unsigned
