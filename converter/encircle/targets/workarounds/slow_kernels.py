"""Spells out the operators whose kernels in LiteRT work out an index for each element, where the tensors are large.

`scripts/time_kernels.py` finds them. These rewrites did not pay:

- LOCAL_RESPONSE_NORMALIZATION as a sum of slices saves a quarter of its time, for a dozen more operators.
- SPLIT_V as slices, and RESIZE_NEAREST_NEIGHBOR as two CONCATENATIONs, a product with ones or DEPTH_TO_SPACE, leave
  XNNPACK one partition in place of four, but no detector ran even 1% faster.
"""

from dataclasses import replace
from functools import partial

from encircle.ir.builder import Builder
from encircle.ir.graph import Graph, Op
from encircle.passes.rewriting import Replacement, rewrite
from encircle.targets.fit.search import Search, objection_to_rewrite
from encircle.targets.target import Target

_SLOW = ("BROADCAST_TO", "MIRROR_PAD")
_LARGE = 1 << 12
"""With fewer elements, these kernels take some microseconds."""


def apply(graph: Graph, target: Target) -> None:
    if any(map(_is_slow, graph.all_ops())):
        others = {kind: kernel for kind, kernel in target.operators.items() if kind not in _SLOW}
        rewrite(graph, partial(_spelled_out, target=replace(target, operators=others)))


def _is_slow(op: Op) -> bool:
    """With open sizes, the other spellings would have LiteRT size their results anew in each run."""
    return op.kind in _SLOW and isinstance(size := op.output.size, int) and size >= _LARGE


def _spelled_out(b: Builder, op: Op, target: Target) -> Replacement:
    objection = _is_slow(op) and objection_to_rewrite(target, op)
    return Search(b, target, exact=True, optional=True).solve(op, objection) if objection else None
