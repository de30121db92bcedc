"""TFLite 2.14 divides by some sizes in TRANSPOSE and SCATTER_ND, and so crashes if nothing was selected."""

import itertools

from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.graph import Graph, Op
from encircle.passes.rewriting import Replacement, Rules, rewrite
from encircle.targets.target import Target
from encircle.targets.workarounds._selections import selection_test


def apply(graph: Graph, target: Target) -> None:
    is_selection, rules = selection_test(graph), Rules()

    @rules.on("TRANSPOSE")
    def in_two_steps(b: Builder, op: Op) -> Replacement:
        """The kernel drops axes of size 1, and then divides by the leading ones that stay in place."""
        [x], perm = op.inputs, op.attrs["perm"]
        axes = [axis for axis in perm if x.shape[axis] != 1]
        staying = list(itertools.takewhile(lambda axis: axes.index(axis) == sorted(axes).index(axis), axes))
        if staying == axes or not any(is_selection(x.shape[axis]) for axis in staying):
            return None
        first = [axis for axis in perm if axis not in staying] + staying
        between = b.emit("TRANSPOSE", x, perm=tuple(first))
        result = b.emit("TRANSPOSE", between, perm=tuple(map(first.index, perm)))
        between.quantization = result.quantization = x.quantization
        return result

    @rules.on("SCATTER_ND")
    def into_at_least_one(b: Builder, op: Op) -> Replacement:
        shape, depth = op.output.shape, op.inputs[0].shape[-1]
        assert isinstance(depth, int)
        risky = [axis for axis, size in enumerate(shape[:depth]) if is_selection(size)]
        if not risky:
            return None
        grown = tuple(dims.maximum(size, 1) if axis in risky else size for axis, size in enumerate(shape))
        [result] = b.redo(op, *op.inputs, shape=grown)
        for axis in risky:
            result = b.slice(result, axis, 0, shape[axis])
        return result

    rewrite(graph, rules)
