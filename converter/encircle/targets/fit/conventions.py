"""Refuses what a target with the table `quantization` does not take: an operator in float, or what `prefer` avoids."""

from encircle.errors import Cure
from encircle.ir import Graph, Op, is_float
from encircle.ir.roles import is_quantized
from encircle.targets.fit.final_check import refusal_of
from encircle.targets.spec.target import Target

_QUANTIZE = Cure("add --quantize int8 and --calibration", quantize="int8", calibration=None)
_EARLIER_END = Cure("--outputs ends the model before that node", outputs=None)


def refuse_unpreferred(graph: Graph, target: Target, *, skips_quantized: bool = False) -> None:
    """Refuse the first operator that the table `prefer` avoids. A source's QDQ is skipped until kernels are chosen."""
    strict = target.with_binding_preferences()
    for op in graph.all_ops():
        if not (skips_quantized and is_quantized(op)) and (objection := strict.objection(op)):
            refusal = refusal_of(graph, strict, op, objection)
            refusal.hints.append(_EARLIER_END)
            graph.refuse(refusal)


def refuse_floats(graph: Graph, target: Target, *, is_calibrated: bool) -> None:
    """Refuse the first operator that computes in float."""
    for op in graph.all_ops():
        if _computes_in_float(op):
            if is_calibrated:
                lacking, hint = f"{op.kind} in float, and this one cannot be quantized", _EARLIER_END
            else:
                lacking, hint = "operators in float", _QUANTIZE
            graph.refuse(target.refusal(op.origin, lacking, hint=hint))


def _computes_in_float(op: Op) -> bool:
    """Return whether `op` meets floats, other than to convert or to copy an input or an output."""
    if op.kind in ("QUANTIZE", "DEQUANTIZE", "RESHAPE") or not op.outputs:
        return False
    return any(is_float(x.dtype) for x in (*op.inputs, *op.outputs))
