"""XNNPACK skips an operator on images if the batch is empty, and leaves the height and width of its result undefined.

A batch of selected regions is often empty. It gets one image of zeros in that case, which is cut off again after the
last of the operators that follow each other. A batch that the caller gives as a batch of images is left as it is, since
the guard would make every run of every such model size its tensors anew.
"""

from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.graph import Graph, Op, Value
from encircle.ir.operators import OPERATORS, Axes
from encircle.passes.rewriting import Replacement, rewrite
from encircle.targets.target import Target
from encircle.targets.workarounds._selections import selection_test

_ON_IMAGES = (
    *("CONV_2D", "DEPTHWISE_CONV_2D", "AVERAGE_POOL_2D", "MAX_POOL_2D"),
    *("DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "RESIZE_BILINEAR"),
)


def apply(graph: Graph, target: Target) -> None:
    is_selection = selection_test(graph)
    filled: dict[Value, Value] = {}
    """For a tensor that may be empty, the same with at least one image."""

    def guard(b: Builder, op: Op) -> Replacement:
        if not op.outputs or op.output.rank != 4 or dims.at_least(count := op.output.shape[0], 1):
            return None
        if op.kind in _ON_IMAGES and is_selection(count):
            x, *weights = op.inputs
            if x not in filled:
                filled[x] = _like(b.pad(x, [(0, dims.maximum(count, 1) - count), *[(0, 0)] * 3]), x)
            operands = [filled[x], *weights]
        elif OPERATORS[op.kind].axes is Axes.ELEMENTWISE and all(_follows(x, count, filled) for x in op.inputs):
            operands = [filled.get(x, x) for x in op.inputs]
        else:
            return None
        result = _like(b.redo(op, *operands)[0], op.output)
        cut = _like(b.slice(result, 0, 0, count), result)
        filled[cut] = result
        return cut

    if any(op.kind in _ON_IMAGES and not op.output.is_static for op in graph.all_ops()):
        rewrite(graph, guard)


def _follows(x: Value, count: dims.Dim, filled: dict[Value, Value]) -> bool:
    """Whether `x` has been filled, or is the same for every image."""
    return x.shape[0] == count if x in filled else x.rank < 4 or x.shape[0] == 1


def _like(new: Value, old: Value) -> Value:
    new.quantization = old.quantization
    return new
