"""Holds the two passes on small weights that every conversion runs. The other files load only if there are some."""

from encircle.ir import FLOAT16, Graph
from encircle.ir.compact_weights import Halves, compact_of
from encircle.modes import Mode
from encircle.targets.spec.target import Target


def forget_halves(graph: Graph, target: Target, mode: Mode | None) -> None:
    """Treat float16 weights as float32 if they will not be stored as they are, so that factors may fold into them."""
    is_unwelcome = target.preferred and FLOAT16 not in target.preferred.tensors.inputs
    if mode or is_unwelcome or not target.takes_quantized("DEQUANTIZE", FLOAT16):
        for op in graph.all_ops():
            for x in op.inputs:
                if x.constant and isinstance(compact_of(x), Halves):
                    x.constant.compact = None


def keep_weights_small(graph: Graph, target: Target, *, asked: bool) -> None:
    if any(compact_of(x) for op in graph.all_ops() for x in op.inputs):
        from encircle.quantization.weights.storage import store_small_weights

        store_small_weights(graph, target, asked=asked)
