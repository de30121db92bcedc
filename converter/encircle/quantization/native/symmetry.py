"""Kernels take 16 bits only without a zero point, so a source's grid that has one becomes a symmetric one."""

from encircle.ir.builder import Builder
from encircle.ir.dtypes import INT16
from encircle.ir.graph import Graph, Op, Value
from encircle.passes.rewriting import Replacement, rewrite
from encircle.quantization.native.grids import Grid, grid_of
from encircle.quantization.native.layers import CHANNEL_AXES

_NEVER_NEGATIVE = ("LOGISTIC", "SOFTMAX", "RELU", "RELU6", "RELU_0_TO_1")
_SAME_REACH = 0.999


def make_int16_symmetric(graph: Graph) -> None:
    """Only in a model with layers to gain from it. Its steps at most double."""
    if not any(op.kind in CHANNEL_AXES and _asymmetric(grid_of(op.inputs[0])) for op in graph.all_ops()):
        return
    roundings = [op for op in graph.all_ops() if op.kind == "QUANTIZE"]
    repeated = {op for op in roundings if grid_of(op.inputs[0]) == Grid.of(op)}

    def rule(b: Builder, op: Op) -> Replacement:
        rounding, grid = op.inputs[0].made_by("QUANTIZE") if op.kind == "DEQUANTIZE" else None, None
        if not rounding or not (grid := _asymmetric(Grid.of(op))) or Grid.of(rounding) != grid:
            return None
        b.note("16-bit tensors with a zero point became symmetric int16, in steps of up to twice the source's")
        x = rounding.inputs[0] if rounding in repeated else _held_to(b, rounding.inputs[0], *grid.span)
        quantization = Grid.covering(*grid.span, INT16).stored_as(INT16)
        stored = b.emit("QUANTIZE", x, dtype=INT16, quantization=quantization)
        return b.emit("DEQUANTIZE", stored, quantization=quantization)

    rewrite(graph, rule)


def _asymmetric(grid: Grid | None) -> Grid | None:
    return grid if grid and grid.dtype == INT16 and grid.zero_point else None


def _held_to(b: Builder, x: Value, low: float, high: float) -> Value:
    """The grid's nearer end no longer saturates, and quantizers rely on that where they drop a Relu or a Clip."""
    if high < -low * _SAME_REACH:
        return b.minimum(x, high)
    producer = x.producer
    if producer and (producer.kind in _NEVER_NEGATIVE or producer.attrs.get("activation") in _NEVER_NEGATIVE):
        return x
    if low == 0:
        return b.emit("RELU", x)
    return b.maximum(x, low) if -low < high * _SAME_REACH else x
