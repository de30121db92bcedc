"""Non-maximum suppression, on TFLite's kernel for one batch and one class."""

from encircle.ir import control, dims
from encircle.ir.builder import Builder
from encircle.ir.dims import Dim
from encircle.ir.dtypes import FLOAT32, INT32, INT64
from encircle.ir.graph import Value
from encircle.lowering.registry import lowering

ONE_STEP = 1.25 * 2.0**-24
"""Adding this share of a positive float32 rounds to the next one."""
LEAST_OVERLAP = 1e-37


@lowering("NonMaxSuppression")
def non_max_suppression(
    b: Builder,
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    least_score: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    batches, classes, count = scores.shape
    limit = dims.minimum(dims.maximum(b.as_dims(most)[0], 0), count) if most else 0
    nothing = b.full((0, 3), 0, INT32)
    if limit == 0 or scores.size == 0:
        return b.cast(nothing, INT64)
    boxes, too_much = _strict(b, _corners(b, boxes) if center_point_box else boxes, overlap or b.constant(0, FLOAT32))
    rows = b.reshape(scores, (batches * classes, count))

    def extend(b: Builder, found: Value, row: Value) -> list[Value]:
        batch, label = b.binary("FLOOR_DIV", row, classes), b.binary("FLOOR_MOD", row, classes)
        picks = _picks(b, b.gather(boxes, batch, 0), b.gather(rows, row, 0), limit, too_much, least_score)
        triples = b.add(b.pad(b.unsqueeze(picks, 1), [(0, 0), (2, 0)]), b.stack([batch, label, b.like(0, row)], 0))
        return [b.concat([found, triples], 0), b.add(row, 1)]

    state = [nothing, b.constant(0, INT32)]
    if rows.shape[0] == 1:
        return b.cast(extend(b, *state)[0], INT64)
    return b.cast(control.loop(b, state, lambda b, _, row: b.less(row, rows.shape[0]), extend)[0], INT64)


def _corners(b: Builder, boxes: Value) -> Value:
    centers, extents = b.split(boxes, -1, (2, 2))
    half = b.mul(extents, 0.5)
    return b.concat([b.sub(centers, half), b.add(centers, half)], -1)


def _strict(b: Builder, boxes: Value, overlap: Value) -> tuple[Value, Value]:
    """ONNX suppresses above the threshold and TFLite at it, so it is raised by one step.

    TFLite takes none above 1. There the boxes shrink to points, which overlap nothing.
    """
    overlap = b.reshape(overlap, ())
    raised = b.clip(b.add(overlap, b.mul(overlap, ONE_STEP)), LEAST_OVERLAP, 1)
    return b.mul(boxes, b.cast(b.less(overlap, 1), FLOAT32)), raised


def _picks(b: Builder, boxes: Value, scores: Value, limit: Dim, too_much: Value, least_score: Value | None) -> Value:
    """TFLite breaks ties in no set order, and ONNX by index. So the candidates are sorted, and scored by their rank."""
    count = scores.shape[0]
    if least_score:
        passes = b.cast(b.less(b.reshape(least_score, ()), scores), INT32)
        [count] = b.as_dims(b.reduce("SUM", passes, [0]))
    order = b.emit_all("TOPK_V2", scores, k=count)[1]
    ranks = b.cast(b.sub(count, b.arange(count)), FLOAT32)
    inputs = b.gather(boxes, order, 0), ranks, too_much, b.constant(0, FLOAT32)
    picks, found = b.emit_all("NON_MAX_SUPPRESSION_V4", *inputs, limit=limit)
    return b.gather(order, b.slice(picks, 0, 0, b.as_dims(found)[0]), 0)
