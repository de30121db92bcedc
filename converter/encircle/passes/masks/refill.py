"""Hides elements from SOFTMAX and ARG_MAX with a number taken from their row's own scores, in place of a huge one.

The result is the source's for any scores: one that makes up for its fill shows through. A row that is hidden whole gets
equal shares where the fill swallows the scores, as the lowest float does, and the scores' own softmax under -1e4. Under
-inf such a row was NaN; it gets equal shares, or what its guard gives it.
"""

import math
from collections.abc import Callable, Container
from functools import partial

from encircle.analysis.masks import INFINITE, SMALLEST_FILL, SWALLOWING_FILL
from encircle.analysis.reach import downstream, users_of
from encircle.ir import FLOAT32, Builder, Graph, Op, Value
from encircle.ir.operators import MOVES
from encircle.passes.masks.fills import STEP, Mask
from encircle.passes.masks.guards import masked_operand, rewrite_guards, watched_for_nan
from encircle.passes.rewriting import Replacement, reemitted, rewrite

Measure = Callable[[list[Value]], list[float]]
"""Returns the largest magnitude that each of these tensors has on the calibration data."""

_DEPTH = 30.0
"""A hidden element then has a share of at most 1e-13. A lower one would leave a quantizer a coarser scale."""
_PRODUCTS = ("BATCH_MATMUL", "FULLY_CONNECTED")
_MARGIN = 1 + 2**-8
"""This keeps the fill below scores so large that the depth is lost in their rounding, in float16 too."""


def make_masks_finite(graph: Graph, measure: Measure | None = None) -> None:
    """Replace the fills of masks by moderate numbers.

    One ADD of a fixed fill serves where `measure` shows small scores, since their quantized values saturate there.
    """
    if not any(op.kind in ("SOFTMAX", "ARG_MAX") for op in graph.all_ops()):
        return
    rewrite_guards(graph)
    watched = watched_for_nan(graph)
    readers = {op for op in graph.all_ops() if op.kind in ("SOFTMAX", "ARG_MAX") and op.attrs.get("beta", 1) == 1}
    bounded = _with_small_scores(graph, readers, measure) if measure else set()
    # A sum rounds a share of 1e-13 away, and so does a calibrated model. Any other reader gets an exact zero.
    exposed = {op for op in readers if op.kind == "SOFTMAX" and not (measure or _only_weighs_sums(op.output))}
    rewrite(graph, partial(_refill, readers=readers, bounded=bounded, exposed=exposed, watched=watched))


def _only_weighs_sums(shares: Value) -> bool:
    """Return whether nothing but matrix products reads these shares, as in attention. Tests for NaN do not count."""

    def passes_them_on(op: Op) -> bool:
        return op.kind == "MUL" or op.kind in MOVES

    def is_harmless(op: Op) -> bool:
        is_test = op.kind in ("EQUAL", "NOT_EQUAL") and op.inputs[0] is op.inputs[1]
        return is_test or op.kind in _PRODUCTS or passes_them_on(op)

    return all(map(is_harmless, users_of(downstream([shares], passes_them_on, subgraphs=False))))


def _with_small_scores(graph: Graph, readers: Container[Op], measure: Measure) -> set[Op]:
    masks: dict[Op, tuple[Value, float]] = {}
    for op in reemitted(graph):
        if op.kind == "SOFTMAX" and op in readers and (mask := Mask.of(Builder(graph, op.origin), masked_operand(op))):
            masks[op] = mask.parts().scores, min(mask.smallest, SMALLEST_FILL)
    magnitudes = measure([scores for scores, _ in masks.values()])
    graph.prune()
    return {op for (op, (_, fill)), reach in zip(masks.items(), magnitudes, strict=True) if 4 * reach < fill}


def _refill(
    b: Builder,
    op: Op,
    *,
    readers: Container[Op],
    bounded: Container[Op],
    exposed: Container[Op],
    watched: Container[Value],
) -> Replacement:
    mask = Mask.of(b, masked_operand(op)) if op in readers else None
    if mask is None or (math.inf in mask.sizes and op.output in watched):
        return None
    x, axis = mask.value, op.attrs.get("axis", -1)
    scores, heights = (b.with_rank(part, x.rank) for part in mask.parts())
    if heights.is_constant and heights.array.all() and mask.smallest < math.inf:  # It is a bias, which hides nothing.
        return None
    if op in bounded:
        return b.redo(op, b.broadcast_to(_with_fixed_fill(b, mask, scores, heights, axis), x.shape))
    largest = b.reduce("REDUCE_MAX", b.emit("ABS", scores), [axis])
    reach = b.add(b.mul(largest, _MARGIN), _DEPTH)
    refilled = b.broadcast_to(_below_own_scores(b, mask, scores, heights, axis, largest, reach), x.shape)
    [result] = b.redo(op, refilled)
    return _without_hidden_shares(b, result, refilled, reach) if op in exposed else result


def _without_hidden_shares(b: Builder, shares: Value, refilled: Value, reach: Value) -> Value:
    """Zero the shares of hidden elements, which lie at `-reach` or lower. A row hidden whole keeps its highest."""
    # Half the margin and half the depth lie on either side of this, so no rounding carries an element across.
    midway = b.add(b.mul(reach, -(_MARGIN**-0.5)), _DEPTH / 2)
    lowest_kept = b.minimum(b.reduce("REDUCE_MAX", refilled, [-1]), midway)
    return b.mul(shares, b.cast(b.emit("GREATER_EQUAL", refilled, lowest_kept), FLOAT32))


def _with_fixed_fill(b: Builder, mask: Mask, scores: Value, heights: Value, axis: int) -> Value:
    """Add a fixed fill. Calibration cuts it to the scores' range, so a row that is hidden whole gets equal shares."""
    if mask.smallest < SWALLOWING_FILL:
        top = b.reduce("REDUCE_MAX", heights, [axis])
        heights = b.sub(heights, top if len(mask.sizes) == 1 else b.maximum(top, 1 - STEP / 2))
    return b.add(scores, b.mul(heights, min(mask.smallest, SMALLEST_FILL)))


def _below_own_scores(
    b: Builder, mask: Mask, scores: Value, heights: Value, axis: int, largest: Value, reach: Value
) -> Value:
    """Put the hidden elements at `-reach`, safely below their row, whose greatest magnitude is `largest`."""
    if mask.is_plain and len(mask.sizes) == 1 and mask.smallest == math.inf:
        return b.minimum(scores, b.mul(reach, b.add(b.mul(heights, 2), 1)))
    top = b.reduce("REDUCE_MAX", heights, [axis])
    below = b.cast(b.less(heights, top), FLOAT32)
    # The side is 1 where the score counts. Hidden elements get -1, and -2 below others that are hidden too.
    sides = b.add(b.mul(below, -2), 1)
    if swallowed := _swallowed_rows(b, mask, top, largest):
        sides = b.add(sides, b.mul(swallowed, b.sub(below, 2)))
    hidden = b.minimum(scores, b.mul(reach, sides))
    if mask.smallest == math.inf:
        return hidden
    # A score with its true fill wins only where the fill is too small to hide it. The others get one fill here, so
    # that a quantizer's coarse scale for this sum never reaches them.
    levels = b.add(b.sub(heights, top), b.sub(below, 1))
    shown = b.maximum(hidden, b.add(scores, b.mul(levels, mask.smallest)))
    return shown if len(mask.sizes) == 1 else b.select(b.less(levels, -STEP / 2), hidden, shown)


def _swallowed_rows(b: Builder, mask: Mask, top: Value, largest: Value) -> Value | None:
    """Return 1 for the rows whose least fill rounds the scores away in the source, or None if there can be none."""
    size = min((size for size in mask.sizes if size * mask.scale >= SWALLOWING_FILL), default=None)
    if size is None or top.scalar == 0:
        return None
    lesser_heights = 0 if size == min(mask.sizes) else mask.height(size) / 2
    swallowed = b.cast(b.less(lesser_heights, b.emit("ABS", top)), FLOAT32)
    if size * mask.scale >= INFINITE:
        return swallowed
    return b.mul(swallowed, b.cast(b.less(largest, size * mask.scale * 2**-25), FLOAT32))
