"""The forms of small weights that an operator on floats can read directly, as a target file lists them in `weights`."""

from encircle.ir.dtypes import FLOAT16, INT8
from encircle.ir.graph import Op
from encircle.ir.operators import OPERATORS, Scales
from encircle.ir.operators.versions import hybrid

WEIGHT_FORMS = ("float16", "ggml_q4_0", "ggml_q8_0", "int4_blocks", "int8", "int8_channels")


def weight_form(op: Op) -> str | None:
    """None for an operator that reads floats, or that computes on quantized tensors."""
    if op.kind == "GATHER":
        weights = op.inputs[0]
        if weights.constant and weights.dtype == FLOAT16:
            return "float16"
        if op.output.quantization:
            return None
    elif op.kind == "EMBEDDING_LOOKUP" or (OPERATORS[op.kind].scales is Scales.WEIGHTED and hybrid(op)):
        weights = op.inputs[1]
    else:
        return None
    if weights.quantization is None:
        return None
    if blocks := weights.quantization.blocks:
        return ("ggml_q8_0" if weights.dtype == INT8 else "ggml_q4_0") if blocks.ggml else "int4_blocks"
    return "int8" if weights.quantization.axis is None else "int8_channels"
