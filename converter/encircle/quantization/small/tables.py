"""Looking rows up in a small table, so that only those rows are widened to floats. Nothing is rounded."""

import numpy as np

from encircle.ir.builder import Builder
from encircle.ir.compact import Codes, Halves
from encircle.ir.constants import Constant
from encircle.ir.dtypes import INT8, UINT8, Array
from encircle.ir.graph import Op, Quantization, Value
from encircle.quantization.small.forms import Stored, bytes_of, forms_of, has_channel_scales, quantization_of
from encircle.quantization.small.layers import halved
from encircle.targets.target import Target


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
