"""XNNPACK of TFLite 2.14 claims a TRANSPOSE of any type, and then fails to start. The interpreter goes on without it,
but on the way back it loses each float16 operand that no DEQUANTIZE widens.
"""

from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT16, FLOAT32
from encircle.ir.graph import Graph, Op, Value
from encircle.passes.rewriting import Replacement, rewrite
from encircle.targets.target import Target


def apply(graph: Graph, target: Target) -> None:
    is_undone = any(op.kind == "TRANSPOSE" and not _suits_xnnpack(op.output) for op in graph.all_ops())
    if is_undone and target.takes_quantized("DEQUANTIZE", FLOAT16):
        rewrite(graph, _dequantize)


def _suits_xnnpack(x: Value) -> bool:
    return x.dtype == FLOAT32 or (x.dtype.itemsize == 1 and x.quantization is not None)


def _dequantize(b: Builder, op: Op) -> Replacement:
    if op.kind != "CAST" or op.inputs[0].dtype != FLOAT16:
        return None
    return b.cast(b.emit("DEQUANTIZE", *op.inputs), op.output.dtype)
