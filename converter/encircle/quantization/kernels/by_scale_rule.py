"""Replaces a float operator by an integer kernel, by what its row says that the kernel asks of scales."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from encircle.ir.dtypes import INT8, INT16, INT32, DType
from encircle.ir.graph import Op, Value
from encircle.ir.operators import OPERATORS, Scales
from encircle.ir.operators.network import GATES
from encircle.ir.operators.value_rules import CLAMPS
from encircle.passes.patterns import is_weight
from encircle.passes.rewriting import Replacement
from encircle.quantization.kernels.float_notes import range_note
from encircle.quantization.kernels.integer_builder import Integers, known_floats, quantized_source
from encircle.quantization.kernels.qparams import Grid, destination, grid_of, reals
from encircle.quantization.kernels.weighted_layers import (
    CHANNEL_AXES,
    average_as_layer,
    bias_in_steps,
    layer,
    slice_weights,
)

# The integer kernel of a fused LSTM. Each weight has one scale, and the writer gives the cell its own.


def lstm(q: Integers, op: Op) -> Replacement:
    tensors, result = op.inputs[:-GATES], destination(op)
    grids = [grid for grid in map(grid_of, tensors) if grid]
    if not result or len(grids) < len(tensors) or not q.has(op.kind, INT8, result, *grids):
        return None
    source, *of_weights = grids
    sum_scales = [np.array([source.scale * grid.scale], np.float32) for grid in of_weights[:GATES]]
    biases = [bias_in_steps(q, *pair, INT32) for pair in zip(op.inputs[-GATES:], sum_scales, strict=True)]
    if None in biases or any(grid.zero_point for grid in of_weights):
        return None
    stored = [q.stored(x, grid, INT8) for x, grid in zip(tensors, grids, strict=True)]
    return q.compute(op, [*stored, *filter(None, biases)], result)


# Puts an integer kernel in the place of a float operator, by what its row says that the kernel asks of scales.

FIXED_RESULTS = {
    ("LOGISTIC", INT8): Grid(INT8, 2**-8, -128),
    ("SOFTMAX", INT8): Grid(INT8, 2**-8, -128),
    ("TANH", INT8): Grid(INT8, 2**-7, 0),
    **{(kind, INT16): Grid(INT16, 2**-15, 0) for kind in ("LOGISTIC", "SOFTMAX", "TANH")},
}
_COARSEST = 2
"""A kernel that dictates its result's grid is used if its steps are at most this many steps of the source's."""
_GAINS = {"ADD": (2**-10, 2**8), "SUB": (2**-10, 2**8), "MUL": (2**-16, 2**8), "LEAKY_RELU": (2**-8, 2**7)}
"""The steps of the result that one step of an input (for a product, of both) may be worth. XNNPACK's are the limits."""
_USUAL_GAINS = (2**-16, 2**8)


def gain_limits(kind: str, dtype: DType) -> tuple[float, float]:
    """XNNPACK has no int16 kernels, and a product of two int16 steps is far below one."""
    low, high = _GAINS.get(kind, _USUAL_GAINS)
    return low if dtype.itemsize == 1 else low * 2**-10, high


def steps_in(kind: str, sources: Sequence[Grid]) -> list[float]:
    scales = [grid.scale for grid in sources]
    return [math.prod(scales)] if kind in ("MUL", "BATCH_MATMUL", "PRELU") else scales


def _rescaling(q: Integers, op: Op) -> Replacement:
    """Kernels that take any grid for each input and for the result."""
    result = destination(op)
    sources = [grid for x in op.inputs if result and (grid := grid_of(x) or _grid_of_factor(op, x, result))]
    if not result or len(sources) < len(op.inputs) or not (dtype := q.type_for(op, result, *sources)):
        return None
    low, high = gain_limits(op.kind, dtype)
    if not all(low <= step / result.scale < high for step in steps_in(op.kind, sources)):
        return None
    return q.compute(op, [q.stored(x, grid, dtype) for x, grid in zip(op.inputs, sources, strict=True)], result)


def _grid_of_factor(op: Op, x: Value, result: Grid) -> Grid | None:
    """One number is exactly the end of a grid, so the source need not have given it a scale."""
    factor = x.scalar if op.kind == "MUL" else None
    is_usable = factor and 2**-64 < abs(factor) < 2**64
    return Grid.covering(min(factor, 0), max(factor, 0), result.dtype) if factor and is_usable else None


def _dictating(q: Integers, op: Op) -> Replacement:
    """Kernels whose result has a fixed grid, or else their input's. The QUANTIZE after them then changes the grid."""
    source, wanted = grid_of(op.inputs[0]), destination(op)
    if not source or not wanted:
        return None
    result = FIXED_RESULTS.get((op.kind, source.dtype), source)
    if op.kind == "AVERAGE_POOL_2D" and result != wanted and (exact := average_as_layer(q, op)):
        return exact
    if result.scale > _COARSEST * wanted.scale or not (dtype := q.type_for(op, source, result, wanted)):
        return None
    return q.compute(op, q.operands(op, dtype), result)


def _selection(q: Integers, op: Op) -> Replacement:
    """One grid serves all inputs and results. If the inputs do not share one, it is the one they are bound for."""
    if all(map(is_weight, op.inputs)):
        return slice_weights(q, op) if op.kind == "STRIDED_SLICE" else None
    if op.kind in ("MAXIMUM", "MINIMUM") and _changes_nothing(q, op):
        return op.inputs[0]
    sources = {grid_of(x) for x in reals(op)}
    if not all(x.made_by("DEQUANTIZE") or x.is_constant for x in reals(op)):
        return None
    shared = len(sources) == 1 and op.attrs.get("activation") in (None, "RELU")
    grid = next(iter(sources)) if shared else destination(op)
    if not grid or not (dtype := q.type_for(op, grid, *filter(None, sources))):
        return None
    if op.kind == "CONCATENATION":
        _warn_of_ranges(q, op, grid)
    operands = q.operands(op, dtype, grid)
    if op.kind == "PADV2" and operands[1].scalar == grid.stored_as(dtype).zero_points[0] and q.has("PAD", dtype):
        return q.real(q.b.emit("PAD", operands[0], **op.attrs), grid)  # which XNNPACK and NPUs take
    return q.compute(op, operands, grid)


def _changes_nothing(q: Integers, op: Op) -> bool:
    """Whether a MAXIMUM or MINIMUM holds its operand to a limit that the grid ends at anyway."""
    grid, bound = destination(op), known_floats(q.b, op.inputs[1])
    if not grid or not bound or bound.scalar is None or op.inputs[0].shape != op.output.shape:
        return False
    half_step = grid.scale / 2
    return bound.scalar < grid.span[0] + half_step if op.kind == "MAXIMUM" else bound.scalar > grid.span[1] - half_step


def _warn_of_ranges(q: Integers, op: Op, result: Grid) -> None:
    widths = [grid.span[1] - grid.span[0] for grid in map(grid_of, op.inputs) if grid]
    parts = [x.name for x in op.inputs if x.name]
    if warning := range_note(op.origin.name or op.origin.output, parts, widths, 8 * result.dtype.itemsize):
        q.b.note(warning)


def _clamp(q: Integers, op: Op) -> Replacement:
    x, (low, high) = op.inputs[0], CLAMPS[op.kind]
    source, result = grid_of(x), destination(op)
    if result and low <= result.span[0] and result.span[1] <= high:
        return x
    stored = quantized_source(x)
    producer = stored and stored.made_only_by(*CHANNEL_AXES, "ADD", "SUB", "MUL")
    producer = producer if producer and OPERATORS[producer.kind].fuses_clamp else None
    fusable = len(x.users) == 1 and source == result and op.kind in q.target.activations
    if fusable and result and producer and not producer.attrs.get("activation"):
        q.b.origin = producer.origin
        return q.compute(producer, producer.inputs, result, activation=op.kind)
    # Some kernels take it for granted that the grid stays the same.
    dtype = source and result and q.type_for(op, result, source)
    return q.compute(op, q.operands(op, dtype, result), result) if result and dtype else None


def search(q: Integers, op: Op) -> Replacement:
    """ARG_MAX and ARG_MIN find the same place among the integers."""
    stored = quantized_source(op.inputs[0])
    return q.b.redo(op, stored) if stored and q.has(op.kind, stored.dtype) else None


_BY_SCALES: dict[Scales, Callable[[Integers, Op], Replacement]] = {
    Scales.WEIGHTED: layer,
    Scales.GATED: lstm,
    Scales.SHARED: _selection,
    Scales.CLAMPED: _clamp,
    Scales.FREE: _rescaling,
    Scales.DICTATED: _dictating,
}
KERNELS = {kind: _BY_SCALES[row.scales] for kind, row in OPERATORS.items() if row.scales}
