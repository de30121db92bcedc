"""Non-maximum suppression as a loop that picks one box in each step."""

from encircle.ir import control
from encircle.ir.builder import Builder
from encircle.ir.dims import Dim
from encircle.ir.dtypes import FLOAT32, INT32, lowest
from encircle.ir.graph import Value
from encircle.targets.decompositions.registry import decomposes


@decomposes("NON_MAX_SUPPRESSION_V4")
def suppress_in_steps(
    b: Builder, boxes: Value, scores: Value, iou: Value, least_score: Value, *, limit: Dim
) -> list[Value] | None:
    """A box that is picked or suppressed gets the lowest score. The boxes have an area, as the lowering sees to."""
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
    _, picks, found, _ = control.loop(b, state, lambda b, *state: b.less(0, state[-1]), pick)
    return [picks, b.reshape(found, ())]


def _areas(b: Builder, sides: Value) -> Value:
    return b.squeeze(b.mul(*b.split(sides, 1, (1, 1))), 1)
