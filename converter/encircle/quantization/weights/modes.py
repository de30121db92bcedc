"""What the pipeline asks about small weights in every conversion. The rest is imported for a model that has some."""

from encircle.ir.compact_weights import Halves, compact_of
from encircle.ir.dtypes import FLOAT16, INT8, INT16
from encircle.ir.graph import Graph
from encircle.modes import Mode
from encircle.targets.spec.target import Target


def takes_mode(target: Target, mode: Mode) -> bool:
    """Return whether the target has the kernels for a mode. Without any for int8 weights, LiteRT widens them."""
    if mode.calibrates:
        needs_int16 = mode.activation_bits == 16 or mode.widens_to_int16
        return target.host.takes_quantized("DEQUANTIZE", INT16 if needs_int16 else INT8)
    forms = target.weight_forms("FULLY_CONNECTED")
    if mode.weight_bits == 16:
        return target.takes_quantized("DEQUANTIZE", FLOAT16)
    if mode.weight_bits == 4:
        return "int4_blocks" in forms or "ggml_q4_0" in forms
    return bool(forms) or target.host.runtime == "litert"


def forget_halves(graph: Graph, target: Target, mode: Mode | None) -> None:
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
