"""Hides elements from SOFTMAX and ARG_MAX with a number taken from their row's own scores, in place of a huge one.

A row that is hidden whole keeps its result: equal shares where the fill swallows the scores, as the lowest float does,
and the scores' own softmax under -1e4. Under -inf such a row was NaN; it gets equal shares, or what its guard gives it.
"""

import math
from functools import partial

from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32
from encircle.ir.graph import Graph, Op, Value
from encircle.passes.masks.fills import SMALLEST_FILL, Mask
from encircle.passes.rewriting import Replacement, rewrite

DEPTH = 30.0
"""A hidden element then has a share of at most 1e-13, far below float32's rounding."""
_SWALLOWING = 2.0**28
"""A score that is added to such a fill is lost in its rounding."""
_MARGIN = 1 + 2**-8
"""Keeps the fill below scores so large that the depth is lost in their rounding, in float16 too."""


def make_masks_finite(
    graph: Graph, *, least: float = SMALLEST_FILL, depth: float = DEPTH, for_ranges: bool = False
) -> None:
    """Fills of magnitude `least` and more go. Hidden elements end up at least `depth` below all others of their row.

    `for_ranges` makes each fill the smallest, in one ADD. That serves calibration, which cuts it to the scores' range.
    """
    rewrite(graph, partial(_decide_equality, least=least))
    rewrite(graph, partial(_decide_visibility, least=least))
    rewrite(graph, partial(_extend_guard, least=least, tests=set(filter(_tests_for_nan, graph.all_ops()))))
    rewrite(
        graph,
        partial(
            _refill, least=least, depth=depth, watched=_watched_for_nan(graph), settled=set() if for_ranges else None
        ),
    )


def _refill(
    b: Builder, op: Op, *, least: float, depth: float, watched: set[Value], settled: set[Value] | None
) -> Replacement:
    if op.kind not in ("SOFTMAX", "ARG_MAX") or op.attrs.get("beta", 1) != 1 or op.inputs[0] in (settled or ()):
        return None
    x, axis = _unshifted(op), op.attrs.get("axis", -1)
    mask = Mask(b, x, least)
    if not mask.found or (math.inf in mask.sizes and op.output in watched):
        return None
    scores, heights = mask.parts()
    scores, heights = b.with_rank(scores, x.rank), b.with_rank(heights, x.rank)
    if settled is not None:
        added = b.broadcast_to(b.add(scores, b.mul(heights, SMALLEST_FILL)), x.shape)
        settled.add(added)
        return b.redo(op, added)
    reach = b.add(b.mul(b.reduce("REDUCE_MAX", b.emit("ABS", scores), [axis]), _MARGIN), depth)
    limits = b.mul(reach, _sides(b, mask, heights, axis))
    return b.redo(op, b.broadcast_to(b.minimum(scores, limits), x.shape))


def _sides(b: Builder, mask: Mask, heights: Value, axis: int) -> Value:
    """1 where the score counts. Hidden elements get -1, and -2 if they lie below others that are hidden too."""
    lesser = [size for size in mask.sizes if size < _SWALLOWING]
    if mask.is_plain and len(mask.sizes) == 1 and not lesser:
        return b.add(b.mul(heights, 2), 1)
    top = b.reduce("REDUCE_MAX", heights, [axis])
    below = b.cast(b.less(heights, top), FLOAT32)
    if len(lesser) == len(mask.sizes):
        return b.add(b.mul(below, -2), 1)
    swallowed = b.cast(b.less(3 * mask.height(max(lesser)) if lesser else 0, b.emit("ABS", top)), FLOAT32)
    return b.add(b.mul(below, b.sub(swallowed, 2)), b.add(b.mul(swallowed, -2), 1))


def _unshifted(op: Op) -> Value:
    """Some models take each row's largest score from it first, which changes nothing."""
    x = op.inputs[0]
    shift = x.made_by("SUB")
    if shift is None or shift.attrs.get("activation"):
        return x
    scores, largest = shift.inputs[0], shift.inputs[1].made_by("REDUCE_MAX")
    along_rows = {"axes": (op.attrs.get("axis", x.rank - 1),), "keep_dims": True}
    return scores if largest and largest.inputs == [scores] and largest.attrs == along_rows else x


def _decide_equality(b: Builder, op: Op, *, least: float) -> Replacement:
    """Decoders join two masks by `causal + padding == 0`, and find hidden rows by `mask == lowest`."""
    number = op.inputs[-1].scalar if op.kind == "EQUAL" and op.inputs[0].dtype == FLOAT32 else None
    mask = None if number is None else Mask(b, op.inputs[0], least)
    if number is None or not mask or not mask.found or mask.is_scaled or len(mask.sizes) > 1:
        return None
    scores, heights = mask.parts()
    if abs(number) < least:
        is_equal = b.binary("LOGICAL_AND", b.equal(heights, 0), b.equal(scores, number))
    elif -number in mask.sizes and _SWALLOWING <= -number < math.inf and scores.is_constant:
        is_equal = b.equal(heights, -1)
    else:
        return None
    return b.broadcast_to(is_equal, op.output.shape)


def _decide_visibility(b: Builder, op: Op, *, least: float) -> Replacement:
    """`-inf < mask`, or the same for the largest of each row, asks the heights instead."""
    if op.kind != "LESS" or op.inputs[0].scalar != -math.inf or op.inputs[1].shape != op.output.shape:
        return None
    largest = op.inputs[1].made_by("REDUCE_MAX")
    mask = Mask(b, largest.inputs[0] if largest else op.inputs[1], least)
    if not mask.found or not mask.parts().scores.is_constant:
        return None
    heights = b.broadcast_to(mask.parts().heights, mask.value.shape)
    return b.less(mask.floor, b.redo(largest, heights)[0] if largest else heights)


def _extend_guard(b: Builder, op: Op, *, least: float, tests: set[Op]) -> Replacement:
    """A test of a softmax for NaN must still find the rows that -inf hides whole."""
    softmax = op.inputs[0].made_by("SOFTMAX") if op in tests else None
    mask = softmax and Mask(b, _unshifted(softmax), least)
    if not mask or not mask.found or (mask.is_plain and math.inf not in mask.sizes):
        return None
    top = b.reduce("REDUCE_MAX", b.with_rank(mask.parts().heights, op.output.rank), [-1])
    return b.binary("LOGICAL_OR", b.redo(op, *op.inputs)[0], b.less(top, mask.floor))


def _tests_for_nan(op: Op) -> bool:
    return op.kind == "NOT_EQUAL" and op.inputs[0] is op.inputs[1]


def _watched_for_nan(graph: Graph) -> set[Value]:
    """The values whose NaN a later test would see. A softmax's own guard looks no further back."""
    watched: set[Value] = set()
    for op in reversed(list(graph.all_ops())):
        if (_tests_for_nan(op) and not op.inputs[0].made_by("SOFTMAX")) or not watched.isdisjoint(op.outputs):
            watched.update(op.inputs)
    return watched
