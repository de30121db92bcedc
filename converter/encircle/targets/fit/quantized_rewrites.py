"""Gives quantization parameters to the operators that replace a quantized one, so that they are integer kernels.

The builder cannot do this: a decomposition emits its layers without parameters, and may slice per-channel weights.
"""

from dataclasses import replace

from encircle.ir import Builder, Op, Quantization, Value
from encircle.ir.operators import Effect
from encircle.ir.roles import data_operands, effect_of, is_quantized


def keep_quantization(b: Builder, step: Op, op: Op) -> bool:
    """Return whether `step` can be part of a rewrite of `op`. A step that moves quantized weights is folded.

    Of a quantized operator, only steps of its own kind may compute, and the others must move their operands.
    """
    if step.kind == op.kind:
        for new, old in zip(step.outputs, op.outputs, strict=True):
            new.quantization = old.quantization
        return True
    if not step.outputs or effect_of(step) is not Effect.MOVES:
        return not is_quantized(op)
    if (weights := _moved_weights(b, step)) is not None:
        step.output.replace_with(weights)
        step.erase()
        return True
    records = {x.quantization for x in data_operands(step)}
    record = records.pop()
    for result in step.outputs:
        result.quantization = record
    return not records and (record is None or len(record.scales) == 1)


def _moved_weights(b: Builder, step: Op) -> Value | None:
    """Return the folded result of a step that reshapes or slices quantized weights, or None for any other step."""
    dequantize = step.inputs[0].made_by("DEQUANTIZE")
    codes = dequantize.inputs[0] if dequantize else step.inputs[0]
    if not (codes.constant and codes.quantization):
        return None
    record = _moved_scales(codes.quantization, step)
    if record is None:
        return None
    [moved] = b.redo(step, Value.holding(codes.constant))
    moved.quantization = record
    return b.emit("DEQUANTIZE", moved, quantization=record) if dequantize else moved


def _moved_scales(record: Quantization, step: Op) -> Quantization | None:
    if record.blocks or step.kind not in ("RESHAPE", "STRIDED_SLICE"):
        return None
    if record.axis is None:
        return record
    if step.kind == "RESHAPE":
        return None
    kept = slice(*(step.attrs[name][record.axis] for name in ("begin", "end", "strides")))
    return replace(record, scales=record.scales[kept], zero_points=record.zero_points[kept])
