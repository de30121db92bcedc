"""Says what each mode of --quantize needs of a target, and rounds the weights of the modes that compute in floats.

A new mode of that kind takes a line in `encircle/modes.py` and a line in `_FORMATS`.
"""

import math
from collections.abc import Callable, Container, Hashable
from typing import NamedTuple

import numpy as np

from encircle.errors import UnsupportedError
from encircle.ir import FLOAT16, FLOAT32, INT8, INT16, Constant, Graph, Op, Origin, Value
from encircle.ir.compact_weights import Codes, Halves
from encircle.ir.operators import OPERATORS
from encircle.modes import Mode
from encircle.quantization.heuristics import MIN_TABLE_SIZE
from encircle.quantization.weights.output_layers import is_lookup, output_layers
from encircle.quantization.weights.rounding import BLOCK, row_chunks, to_blocks, to_channels, to_halves
from encircle.quantization.weights.smoothing import Smoothed, read_smoothed
from encircle.targets.spec.target import Target

_OUTPUT_AXES_IN_3D = {"CONV_3D": 4, "CONV_3D_TRANSPOSE": 3}


class Rounded(NamedTuple):
    """Holds the weights that replace a float constant, and how to read them if they are smoothed."""

    weights: Constant
    smoothed: Smoothed | None = None


WeightPlan = dict[tuple[Hashable, int | None], Rounded]
"""Maps the key of float weights and the axis of their channels to their rounding. Signatures share one plan, so that
equal weights are rounded once and stored once."""


def plan_key(weights: Constant, axis: int, mode: Mode) -> tuple[Hashable, int | None]:
    return weights.key, None if mode.weight_bits == 16 else axis


def takes_mode(target: Target, mode: Mode) -> bool:
    """Return whether the target has the kernels for a mode."""
    if not mode.calibrates:
        return not target.conventions and _FORMATS[mode.weight_bits].is_taken_by(target)
    needs_int16 = mode.activation_bits == 16 or (mode.widens and target.mixed.widen_to == INT16)
    return target.host.takes_quantized("DEQUANTIZE", target.stored_type(INT16 if needs_int16 else INT8))


def round_weights(graph: Graph, mode: Mode, keep_float: Container[Origin], plan: WeightPlan) -> None:
    """Round the float weights of all layers and tables as `plan` says, and add those that it lacks.

    Output layers come first, since they keep at least 8 bits, and a table that is tied to one follows it.
    """
    last = output_layers(graph)
    values: dict[Constant, Value] = {}
    smoothed: dict[Op, tuple[Smoothed, Value]] = {}
    for op in dict.fromkeys([*last, *graph.all_ops()]):
        found = weights_of(op)
        if not found or op.origin in keep_float:
            continue
        weights, axis = found
        assert weights.constant
        bits = max(mode.weight_bits, 8) if op in last else mode.weight_bits
        key = plan_key(weights.constant, axis, mode)
        rounded = plan.get(key)
        if not rounded or (rounded.smoothed and not (op.kind == "FULLY_CONNECTED" or is_lookup(op))):
            compact = rounded_to_nearest(weights.constant, axis, bits, op.origin)
            rounded = Rounded(compact.widened() if compact else weights.constant)
            plan.setdefault(key, rounded)
        value = values.setdefault(rounded.weights, Value.holding(rounded.weights))
        if rounded.smoothed:
            smoothed[op] = rounded.smoothed, value
        elif rounded.weights.compact:
            op.replace_input(weights, value)
    if smoothed:
        read_smoothed(graph, smoothed)


def rounded_to_nearest(weights: Constant, axis: int, bits: int, node: Origin) -> Halves | Codes | None:
    """Return the weights of `node`, whose channels are along `axis`, in so many bits, or None if they stay float32."""
    return _FORMATS[bits].round(weights, axis, node)


def weights_of(op: Op) -> tuple[Value, int] | None:
    """Return the weights of `op` and the axis of their channels, unless they are integers already."""
    axis, index, min_size = _OUTPUT_AXES_IN_3D.get(op.kind, OPERATORS[op.kind].channel_axis), 1, 1
    if op.kind == "GATHER":
        axis, index, min_size = op.attrs["axis"], 0, MIN_TABLE_SIZE
    elif op.kind == "BATCH_MATMUL":
        axis = op.inputs[1].rank - (2 if op.attrs["adj_y"] else 1)
    if axis is None:
        return None
    weights = op.inputs[index]
    if not weights.constant or weights.dtype != FLOAT32 or isinstance(weights.constant.compact, Codes):
        return None
    return (weights, axis) if math.prod(weights.constant.shape) >= min_size else None


def _to_float16(weights: Constant, axis: int, node: Origin) -> Halves | None:
    if _underflows_float16(weights):
        return None
    if halves := to_halves(weights):
        return halves
    raise UnsupportedError(f"{node} has weights beyond float16; name it in --keep-float")


def _to_int8(weights: Constant, axis: int, node: Origin) -> Codes | None:
    return to_channels(weights, axis)


def _to_int4(weights: Constant, axis: int, node: Origin) -> Codes | None:
    """Round a matrix to int4 blocks. Other weights become int8, and so do those too small for float16 scales."""
    is_matrix = len(weights.shape) == 2 and axis == 0 and weights.shape[1] >= BLOCK
    return to_blocks(weights) if is_matrix and not _underflows_float16(weights) else to_channels(weights, axis)


def _underflows_float16(weights: Constant) -> bool:
    numbers, smallest_normal = weights.load(), np.finfo(FLOAT16).smallest_normal
    return all(np.abs(numbers[rows]).max() < smallest_normal for rows in row_chunks(numbers))


def _takes_float16(target: Target) -> bool:
    return target.takes_quantized("DEQUANTIZE", FLOAT16)


def _takes_int8(target: Target) -> bool:
    """Return whether the target has hybrid kernels, or is LiteRT, which can dequantize the weights instead."""
    return bool(target.weight_forms("FULLY_CONNECTED")) or target.host.runtime == "litert"


def _takes_int4(target: Target) -> bool:
    return not {"int4_blocks", "ggml_q4_0"}.isdisjoint(target.weight_forms("FULLY_CONNECTED"))


class _Format(NamedTuple):
    is_taken_by: Callable[[Target], bool]
    round: Callable[[Constant, int, Origin], Halves | Codes | None]
    """It gets the weights, the axis of their channels and their node. It returns None to leave them in float32."""


_FORMATS = {
    16: _Format(_takes_float16, _to_float16),
    8: _Format(_takes_int8, _to_int8),
    4: _Format(_takes_int4, _to_int4),
}
"""Maps `Mode.weight_bits` to the format of the weights."""
