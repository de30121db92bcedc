"""The accelerator's MAX_POOL_2D starts from -10,000, and gives that for a window whose values are all lower.

A layer's results are not that low, but masked values and raw inputs may be, as in the minimum over a depth map.
Those get the maxima of shifted copies.
"""

import numpy as np

from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32, lowest
from encircle.ir.graph import Graph, Op, Value
from encircle.ir.operators import Effect, kinds_with
from encircle.ir.operators.network import same_padding
from encircle.passes.rewriting import Replacement, rewrite
from encircle.targets.target import Target

_START = -10_000
_ARITHMETIC = ("ADD", "SUB", "MUL", "SELECT_V2")
_PASSING = (*_ARITHMETIC, *kinds_with(Effect.MOVES), "CAST", "DIV", "NEG", "MINIMUM", "MAX_POOL_2D", "AVERAGE_POOL_2D")


def apply(graph: Graph, target: Target) -> None:
    low = set(graph.inputs)
    for op in graph.all_ops():
        is_passed = op.kind in _PASSING and any(x in low for x in op.inputs if op.kind == "CAST" or x.dtype == FLOAT32)
        is_masked = op.kind in _ARITHMETIC and any(map(_is_huge, op.inputs))
        if (is_passed or is_masked) and not op.attrs.get("activation"):
            low.update(op.outputs)
    pools = {op for op in graph.all_ops() if op.kind == "MAX_POOL_2D" and op.output in low}
    if pools:
        rewrite(graph, lambda b, op: _by_shifting(b, op) if op in pools and op.output.dtype == FLOAT32 else None)


def _is_huge(x: Value) -> bool:
    return x.is_constant and x.dtype == FLOAT32 and bool((np.abs(x.array) >= -_START).any())


def _by_shifting(b: Builder, pool: Op) -> Replacement:
    x, window, strides = pool.inputs[0], pool.attrs["window"], pool.attrs["strides"]
    if pool.attrs["padding"] == "SAME":
        x = b.pad(x, [(0, 0), *map(same_padding, x.shape[1:3], window, strides), (0, 0)], lowest(FLOAT32))
    for axis, taps, stride in zip((1, 2), window, strides, strict=True):
        covered = 1
        while covered < taps:  # each step doubles it
            shift, size = min(covered, taps - covered), x.shape[axis]
            x, covered = b.maximum(b.slice(x, axis, 0, size - shift), b.slice(x, axis, shift, size)), covered + shift
        x = b.slice(x, axis, 0, x.shape[axis], stride)
    return x
