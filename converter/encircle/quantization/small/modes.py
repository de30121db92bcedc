"""What a mode of --quantize asks of the target, and which compact constants are worth keeping for it."""

from encircle.ir.compact import Halves, compact_of
from encircle.ir.dtypes import FLOAT16
from encircle.ir.graph import Graph
from encircle.targets.target import Target

WEIGHT_MODES = ("float16", "dynamic-int8", "int4")
"""The modes that round only weights, and so need no calibration."""


def takes_weight_mode(target: Target, mode: str) -> bool:
    forms = target.weight_forms("FULLY_CONNECTED")
    if mode == "float16":
        return target.takes_quantized("DEQUANTIZE", FLOAT16)
    if mode == "int4":
        return "int4_blocks" in forms or "ggml_q4_0" in forms
    return bool(forms) or target.runtime == "litert"


def forget_halves(graph: Graph, target: Target, mode: str | None) -> None:
    """float16 weights that will not be stored as they are may take in scales like any others."""
    if mode or not target.takes_quantized("DEQUANTIZE", FLOAT16):
        for x in (x for op in graph.all_ops() for x in op.inputs):
            if x.constant and isinstance(compact_of(x), Halves):
                x.constant.compact = None


def has_small_weights(graph: Graph) -> bool:
    return any(compact_of(x) for op in graph.all_ops() for x in op.inputs)
