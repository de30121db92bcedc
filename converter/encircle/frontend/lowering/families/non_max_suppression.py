"""Lowers NonMaxSuppression to TFLite's kernel, which handles one batch and one class."""

import math

import numpy as np

from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.helpers.arguments import one_size
from encircle.ir import FLOAT32, INT32, INT64, Builder, Dim, Value, control_flow, dims

ONE_STEP = 1.25 * 2.0**-24
"""Adding this share of a positive float32 rounds to the next one."""
LEAST_OVERLAP = 1e-37
FAR = 2.0**100
"""No real box reaches this coordinate."""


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
    limit = dims.minimum(dims.maximum(one_size(b, most, "max_output_boxes_per_class"), 0), count) if most else 0
    nothing = b.full((0, 3), 0, INT32)
    if limit == 0 or scores.size == 0:
        return b.cast(nothing, INT64)
    boxes = _corners(b, boxes) if center_point_box else boxes
    overlap = b.reshape(overlap or b.constant(0, FLOAT32), ())
    rows = b.reshape(scores, (batches * classes, count))

    def extend(b: Builder, found: Value, row: Value) -> list[Value]:
        batch, label = b.binary("FLOOR_DIV", row, classes), b.binary("FLOOR_MOD", row, classes)
        picks = _picks(b, b.gather(boxes, batch, 0), b.gather(rows, row, 0), limit, overlap, least_score)
        triples = b.add(b.pad(b.unsqueeze(picks, 1), [(0, 0), (2, 0)]), b.stack([batch, label, b.like(0, row)], 0))
        return [b.concat([found, triples], 0), b.add(row, 1)]

    state = [nothing, b.constant(0, INT32)]
    if rows.shape[0] == 1:
        return b.cast(extend(b, *state)[0], INT64)
    steps = rows.shape[0]
    found, _ = control_flow.loop(b, state, lambda b, _, row: b.less(row, steps), extend, longest=steps * limit)
    return b.cast(found, INT64)


def _corners(b: Builder, boxes: Value) -> Value:
    centers, extents = b.split(boxes, -1, (2, 2))
    half = b.mul(b.emit("RELU", extents), 0.5)
    return b.concat([b.sub(centers, half), b.add(centers, half)], -1)


def _picks(b: Builder, boxes: Value, scores: Value, limit: Dim, overlap: Value, least_score: Value | None) -> Value:
    """Return the indices of the selected boxes of one class.

    TFLite breaks ties in no set order, and ONNX by index. So the candidates are sorted, and scored by their rank.
    """
    count = scores.shape[0]
    if least_score:
        passes = b.cast(b.less(b.reshape(least_score, ()), scores), INT32)
        [count] = b.as_dims(b.reduce("SUM", passes, [0]))
    order = b.emit_all("TOPK_V2", scores, k=count)[1]
    ranks = b.cast(b.sub(count, b.arange(count)), FLOAT32)
    # ONNX suppresses only above the threshold, but TFLite also when equal to it.
    too_much = b.clip(b.add(overlap, b.mul(overlap, ONE_STEP)), LEAST_OVERLAP, 1)
    inputs = _with_area(b, b.gather(boxes, order, 0), ranks, overlap), ranks, too_much, b.constant(0, FLOAT32)
    picks, found = b.emit_all("NON_MAX_SUPPRESSION_V4", *inputs, limit=limit)
    return b.gather(order, b.slice(picks, 0, 0, b.as_dims(found)[0]), 0)


def _with_area(b: Builder, boxes: Value, ranks: Value, overlap: Value) -> Value:
    """Replace the boxes that can suppress nothing by strips of area 1, far off and side by side.

    That is every box if the threshold is 1, and any box without area: TFLite would pick that one again and again.
    """
    corner, opposite = b.split(boxes, 1, (2, 2))
    area = b.emit("ABS", b.mul(*b.split(b.sub(opposite, corner), 1, (1, 1))))
    has_area = b.binary("LOGICAL_AND", b.less(0, area), b.less(area, math.inf))
    width = 1 / FAR
    strips = b.add(b.mul(b.unsqueeze(ranks, 1), np.array([0, width, 0, width])), np.array([FAR, 0, 2 * FAR, width]))
    return b.select(b.binary("LOGICAL_AND", has_area, b.less(overlap, 1)), boxes, strips)
