"""Emits the layers and lookups that read small weights directly, in a model that computes in floats."""

import numpy as np

from encircle.ir.builder import Builder
from encircle.ir.compact_weights import Codes, Halves
from encircle.ir.constants import Constant
from encircle.ir.dtypes import FLOAT16, INT8, UINT8, Array
from encircle.ir.graph import Op, Quantization, Value
from encircle.quantization.weights.kernel_forms import Stored, bytes_of, forms_of, has_channel_scales, quantization_of
from encircle.quantization.weights.rounding import to_halves
from encircle.targets.spec.target import Target

# Layers that read integer weights directly. Their kernels round the input to 8 bits, and are several times faster.

_GGML_RANK = 4


def integer_layer(b: Builder, op: Op, given: Codes, axis: int, target: Target) -> Value | None:
    """`op` with the codes in the best form that the target takes."""
    for stored in forms_of(given, axis, target.weight_forms(op.kind)):
        fits = op.kind == "FULLY_CONNECTED" or not stored.offsets
        if fits and (result := _layer(b, op, stored, target)):
            return result
    return None


def _layer(b: Builder, op: Op, stored: Stored, target: Target) -> Value | None:
    x, real, *bias = op.inputs
    assert stored.weights.quantization
    blocks, settings = stored.weights.quantization.blocks, dict(op.attrs)
    is_ggml = bool(blocks and blocks.ggml)
    if is_ggml and x.rank > _GGML_RANK:
        x = b.reshape(x, (x.size // x.shape[-1], x.shape[-1]))
    x = b.pad(x, [(0, 0)] * (x.rank - 1) + [(0, stored.weights.shape[-1] - real.shape[-1])])
    if op.kind == "FULLY_CONNECTED" and not blocks:
        settings["asymmetric_quantize_inputs"] = True
    # GGML's kernel has no bias. No kernel for blocks has an activation: LiteRT's own drops it without a word.
    late_bias = bias if is_ggml or stored.factors else []
    activation = settings.pop("activation", None) if blocks or stored.factors or stored.offsets else None
    y = b.emit(op.kind, x, stored.weights, *_early_bias(b, op, bias, late_bias), **settings)
    assert y.producer
    if not target.takes(y.producer):
        return None
    if stored.factors:
        y = b.mul(y, Value.holding(stored.factors))
    if stored.offsets:
        y = b.add(y, _response_to(b, x, stored.offsets, target))
    for addend in late_bias:
        y = y if addend.scalar == 0 else b.add(y, addend)
    return b.reshape(b.emit(activation, y) if activation else y, op.output.shape)


def _early_bias(b: Builder, op: Op, bias: list[Value], late_bias: list[Value]) -> list[Value]:
    """A convolution cannot do without one."""
    if not late_bias:
        return bias
    return [] if op.kind == "FULLY_CONNECTED" else [b.full(bias[0].shape, 0, bias[0].dtype)]


def _response_to(b: Builder, x: Value, offsets: Constant, target: Target) -> Value:
    """A number that is added to a run of weights meets the sum of that run of the input."""
    runs = offsets.shape[1]
    if runs == 1:
        sums = b.reduce("SUM", x, [-1])
    else:
        sums = b.reduce("SUM", b.reshape(x, (*x.shape[:-1], runs, x.shape[-1] // runs)), [-1], keep_dims=False)
    return b.emit("FULLY_CONNECTED", sums, halved(offsets, target))


def halved(offsets: Constant, target: Target) -> Value:
    """Those of blocks need no more than the float16 of the blocks' scales."""
    halves = offsets.shape[1] > 1 and target.takes_quantized("DEQUANTIZE", FLOAT16) and to_halves(offsets)
    return Value.holding(halves.widened() if halves else offsets)


# Looking rows up in a small table, so that only those rows are widened to floats. Nothing is rounded.


def rows_of_halves(b: Builder, op: Op, given: Halves, target: Target) -> Value | None:
    [rows] = b.redo(op, Value.holding(given.numbers), op.inputs[1])
    return b.emit("DEQUANTIZE", rows) if rows.producer and target.takes(rows.producer) else None


def rows_of_codes(b: Builder, op: Op, given: Codes, target: Target) -> Value | None:
    """Blocks have the form that a layer gives them, so that a tied output layer shares their buffer."""
    for kind in ("EMBEDDING_LOOKUP", "GATHER"):
        for stored in forms_of(given, op.attrs["axis"], target.weight_forms(kind)):
            if result := _rows_of_blocks(b, op, kind, stored, target):
                return result
    return _rows_of_bytes(b, op, given, target)


def _rows_of_blocks(b: Builder, op: Op, kind: str, stored: Stored, target: Target) -> Value | None:
    places = b.reshape(op.inputs[1], [op.inputs[1].size])
    rows = b.gather(stored.weights, places, 0) if kind == "GATHER" else b.emit(kind, places, stored.weights)
    if stored.factors or not rows.producer or not target.takes(rows.producer):
        return None
    if stored.offsets:
        (count, length), runs = rows.shape, stored.offsets.shape[1]
        offsets = b.unsqueeze(b.gather(halved(stored.offsets, target), places, 0), -1)
        rows = b.reshape(b.add(b.reshape(rows, (count, runs, length // runs)), offsets), rows.shape)
    return b.reshape(b.slice(rows, 1, 0, op.output.shape[-1]), op.output.shape)


def _rows_of_bytes(b: Builder, op: Op, given: Codes, target: Target) -> Value | None:
    """The codes of the rows, and then their scales."""
    axis, places, last = op.attrs["axis"], op.inputs[1], len(given.block) - 1
    usable = [each for each in (INT8, UINT8) if all(target.takes_quantized(x, each) for x in ("GATHER", "DEQUANTIZE"))]
    runs, run = given.scales.shape[last], given.block[last]
    in_runs = set(given.axes) <= {axis, last} and axis != last and runs * run == given.codes.shape[last]
    if not usable or not (has_channel_scales(given, axis) or (in_runs and given.block[axis] == 1)):
        return None

    table = Value.holding(bytes_of(given))
    if usable[0] == UINT8:
        table = Value.holding(Constant.derived(UINT8, given.codes.shape, _unsigned, given.codes))
    whole = None if given.axes else quantization_of(given, axis)
    scale, zero_point = (whole.scales[0], whole.zero_points[0]) if whole else (1.0, 0)
    table.quantization = Quantization((scale,), (zero_point + 128 * (usable[0] == UINT8),))
    [codes] = b.redo(op, table, places)
    codes.quantization = table.quantization
    rows = b.emit("DEQUANTIZE", codes, quantization=codes.quantization)
    if whole:
        return rows
    has_runs = last in given.axes and last != axis
    if has_runs:
        rows = b.reshape(rows, (*rows.shape[:-1], runs, run))

    def of_rows(parameters: Constant) -> Value:
        found = Value.holding(parameters)
        found = b.redo(op, found, places)[0] if axis in given.axes else b.reshape(found, [runs] if has_runs else ())
        return b.unsqueeze(found, -1) if has_runs else found

    if given.zero_points:
        rows = b.sub(rows, of_rows(given.zero_points))
    return b.reshape(b.mul(rows, of_rows(given.scales)), op.output.shape)


def _unsigned(codes: Array) -> Array:
    unsigned: Array = codes.view(UINT8) ^ np.uint8(128)
    return unsigned
