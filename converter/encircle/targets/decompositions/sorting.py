"""Decomposes TOPK_V2, in which equal elements keep their order, and non-maximum suppression."""

from encircle.errors import Caution
from encircle.ir import FLOAT32, INT32, Builder, Dim, Value, control_flow, dims, is_float
from encircle.ir.dtypes import lowest
from encircle.targets.decompositions.indexing import positions_along
from encircle.targets.decompositions.registry import decomposes

_LONGEST_PADDING = 1 << 16
_LONGEST_RANKED = 256
"""Ranking compares each element with each, so it is for short rows, unless nothing else can sort."""


@decomposes("TOPK_V2")
def top_of_the_largest_count(b: Builder, x: Value, *, k: Dim) -> list[Value] | None:
    """Take as many elements as a dynamic `k` can be, from rows padded to that length, and cut the rest off."""
    length = x.shape[-1]
    most = min(dims.bounds(k)[1], dims.bounds(length)[1])
    if isinstance(k, int) or not (isinstance(length, int) or most <= _LONGEST_PADDING):
        return None
    if not dims.at_least(length, int(most)):
        x = b.pad(x, [(0, 0)] * (x.rank - 1) + [(0, int(most))], lowest(x.dtype))
    return [b.slice(result, -1, 0, k) for result in b.emit_all("TOPK_V2", x, k=int(most))]


@decomposes("TOPK_V2")
def top_by_ranking(b: Builder, x: Value, *, k: Dim) -> list[Value] | None:
    """Sort by ranks: an element's position in the result is the number of elements that come before it."""
    count, length = dims.product(x.shape[:-1]), x.shape[-1]
    is_short = x.is_static and isinstance(length, int) and 0 < length <= _LONGEST_RANKED
    is_last_resort = not isinstance(k, int) and not isinstance(length, int)
    if not (is_short or is_last_resort):
        return None
    if is_last_resort:
        b.note(Caution(f"{b.origin} sorts a dynamic axis by comparing each pair, so its memory grows with the square"))
    square = (count, length, length)
    own, other = b.reshape(x, (count, length, 1)), b.reshape(x, (count, 1, length))
    is_earlier = b.less(positions_along(b, square, 2), positions_along(b, square, 1))
    comes_before = b.binary("LOGICAL_OR", b.less(own, other), b.binary("LOGICAL_AND", b.equal(own, other), is_earlier))
    ranks = b.reshape(b.reduce("SUM", b.cast(comes_before, INT32), [2]), other.shape)
    is_there = b.equal(ranks, positions_along(b, (count, k, length), 1))
    if is_short:
        indices = b.emit("ARG_MAX", b.cast(is_there, FLOAT32), axis=2)
    else:  # The list may be empty, which ARG_MAX refuses.
        indices = b.reduce("SUM", b.mul(b.cast(is_there, INT32), positions_along(b, square, 2)), [2], keep_dims=False)
    if is_float(x.dtype):
        starts = b.mul(positions_along(b, (count, k), 0), length)
        values = b.gather(b.reshape(x, [x.size]), b.add(indices, starts), 0)
    else:  # Few kernels gather every integer type.
        values = b.reduce("SUM", b.mul(b.cast(is_there, x.dtype), other), [2])
    return [b.reshape(result, (*x.shape[:-1], k)) for result in (values, indices)]


@decomposes("NON_MAX_SUPPRESSION_V4")
def suppress_in_steps(
    b: Builder, boxes: Value, scores: Value, iou: Value, least_score: Value, *, limit: Dim
) -> list[Value] | None:
    """Pick one box in each iteration of a loop, and give the lowest score to those that are picked or suppressed.

    The lowering has made sure that every box has an area.
    """
    if not (scores.is_static and isinstance(limit, int)):
        return None
    corner, opposite = b.split(boxes, 1, (2, 2))
    low, high = b.minimum(corner, opposite), b.maximum(corner, opposite)
    areas = _areas(b, b.sub(high, low))

    def pick(b: Builder, scores: Value, picks: Value, found: Value, _: Value) -> list[Value]:
        best = b.emit("ARG_MAX", b.unsqueeze(scores, 0), axis=1)
        passes = b.binary("LOGICAL_AND", b.less(found, limit), b.less(least_score, b.gather(scores, best, 0)))
        gained = b.cast(passes, INT32)
        picks = b.add(picks, b.mul(b.cast(b.equal(b.arange(limit), found), INT32), b.mul(best, gained)))
        sides = b.sub(b.minimum(high, b.gather(high, best, 0)), b.maximum(low, b.gather(low, best, 0)))
        shared = _areas(b, b.emit("RELU", sides))
        overlaps = b.div(shared, b.sub(b.add(areas, b.gather(areas, best, 0)), shared))
        is_out = b.binary("LOGICAL_OR", b.equal(b.arange(scores.size), best), b.binary("GREATER_EQUAL", overlaps, iou))
        return [b.select(is_out, lowest(FLOAT32), scores), picks, b.add(found, gained), gained]

    # The loop ends after a step that gained nothing, since onert fails at the next run of a WHILE that took no step.
    state = [scores, b.full([limit], 0, INT32), b.constant([0], INT32), b.constant([1], INT32)]
    _, picks, found, _ = control_flow.loop(b, state, lambda b, *state: b.less(0, state[-1]), pick)
    return [picks, b.reshape(found, ())]


def _areas(b: Builder, sides: Value) -> Value:
    return b.squeeze(b.mul(*b.split(sides, 1, (1, 1))), 1)
