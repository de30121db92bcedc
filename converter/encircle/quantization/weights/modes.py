"""What the pipeline asks about small weights in every conversion. The rest is imported for a model that has some."""

from dataclasses import replace

from encircle.ir.compact_weights import Halves, compact_of
from encircle.ir.dtypes import FLOAT16
from encircle.ir.graph import Graph
from encircle.targets.spec.target import Target


def takes_weight_mode(target: Target, mode: str) -> bool:
    """Without kernels for int8 weights, LiteRT still widens them when it loads the file."""
    forms = target.weight_forms("FULLY_CONNECTED")
    if mode == "float16":
        return target.takes_quantized("DEQUANTIZE", FLOAT16)
    if mode == "int4":
        return "int4_blocks" in forms or "ggml_q4_0" in forms
    return bool(forms) or target.host.runtime == "litert"


def without_weight_forms(target: Target) -> Target:
    """For TensorFlow, whose operators read only floats."""
    return replace(target, operators={kind: replace(kernel, weights=()) for kind, kernel in target.operators.items()})


def forget_halves(graph: Graph, target: Target, mode: str | None) -> None:
    """float16 weights that will not be stored as they are may take in scales like any others."""
    is_unwelcome = target.preferred and FLOAT16 not in target.preferred.tensors.inputs
    if mode or is_unwelcome or not target.takes_quantized("DEQUANTIZE", FLOAT16):
        for x in (x for op in graph.all_ops() for x in op.inputs):
            if x.constant and isinstance(compact_of(x), Halves):
                x.constant.compact = None


def keep_weights_small(graph: Graph, target: Target, *, asked: bool) -> None:
    if any(compact_of(x) for op in graph.all_ops() for x in op.inputs):
        from encircle.quantization.weights.storage import store_small_weights

        store_small_weights(graph, target, asked=asked)
