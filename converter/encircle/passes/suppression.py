"""Replaces a detector's output of boxes and class scores by the four outputs that MediaPipe's ObjectDetector reads.

No size depends on the data, so a caller can make the buffers before the run.
"""

import math
from typing import NamedTuple

import numpy as np

from encircle.ir import FLOAT32, Builder, Graph, Origin, Value
from encircle.ir.interface import BOX_COLUMNS, BOX_REACH, DETECTION_OUTPUTS, Detections

_LEAST_OVERLAP = 1e-37


class _Candidates(NamedTuple):
    """Holds a row for each box: left, top, right and bottom as shares of the image, its best class and that score."""

    boxes: Value
    classes: Value
    scores: Value


def add_suppression(graph: Graph, detections: Detections, *, exact_rank: int) -> None:
    """Add the operators, all in float. The source's output stays as an inner tensor, which verification reads.

    The one sum that float16 would spoil gets `exact_rank` axes, with which a GPU delegate leaves it to the CPU.
    """
    for value in (value for op in graph.ops for value in (*op.inputs, *op.outputs)):
        if value.name in (*DETECTION_OUTPUTS, detections.output):
            value.name = None
    [output] = graph.outputs
    output.name, output.order = detections.output, None
    b = Builder(graph, Origin("", "", detections.output))
    columns = output.shape[detections.box_axis]
    assert isinstance(columns, int)
    candidates = _decoded(b, b.cast(output, FLOAT32), detections)
    apart = _apart_by_class(b, candidates, columns - detections.first_class, exact_rank)
    picks, count = _suppressed(b, apart, candidates.scores, detections)
    count = b.cast(b.reshape(count, [1]), FLOAT32)
    is_used = b.less(np.arange(detections.max_detections)[None], b.unsqueeze(count, 0))

    def picked(values: Value) -> Value:
        return b.unsqueeze(b.gather(values, picks, 0), 0)

    left, top, right, bottom = b.split(picked(candidates.boxes), 2, (1, 1, 1, 1))
    boxes = b.select(b.unsqueeze(is_used, 2), b.concat([top, left, bottom, right], 2), 0)
    classes = b.select(is_used, picked(b.cast(candidates.classes, FLOAT32)), 0)
    graph.sink.set_inputs([boxes, classes, b.select(is_used, picked(candidates.scores), 0), count])
    graph.output_names = list(DETECTION_OUTPUTS)


def _decoded(b: Builder, output: Value, detections: Detections) -> _Candidates:
    axis = detections.box_axis
    count = output.shape[-2 if axis == output.rank - 1 else -1]
    boxes = b.reshape(b.move_axis(b.slice(output, axis, 0, BOX_COLUMNS), axis, -1), (count, BOX_COLUMNS))
    boxes = b.mul(boxes, 1 / np.tile([detections.width, detections.height], 2))
    if not detections.are_corners:
        centers, sides = b.split(boxes, 1, (2, 2))
        halves = b.mul(sides, 0.5)
        boxes = b.concat([b.sub(centers, halves), b.add(centers, halves)], 1)
    class_scores = b.slice(output, axis, detections.first_class, output.shape[axis])
    classes = b.reshape(b.emit("ARG_MAX", class_scores, axis=axis), [count])
    scores = b.reshape(b.reduce("REDUCE_MAX", class_scores, [axis]), [count])
    if detections.has_objectness:
        scores = b.mul(scores, b.reshape(b.slice(output, axis, BOX_COLUMNS, detections.first_class), [count]))
    return _Candidates(boxes, classes, scores)


def _suppressed(b: Builder, boxes: Value, scores: Value, limits: Detections) -> list[Value]:
    """Return the indices of the boxes that stay, best first, and their number."""
    # The kernel would pick a box without area again and again.
    low, high = b.split(boxes, 1, (2, 2))
    shorter_side = b.squeeze(b.minimum(*b.split(b.sub(high, low), 1, (1, 1))), 1)
    scores = b.select(b.less(0, shorter_side), scores, -1)
    # It also suppresses at an overlap that equals its threshold.
    too_much = np.clip(np.nextafter(np.float32(limits.max_overlap), np.float32(2)), _LEAST_OVERLAP, 1)
    thresholds = b.constant(too_much, FLOAT32), b.constant(limits.min_score, FLOAT32)
    return b.emit_all("NON_MAX_SUPPRESSION_V4", boxes, scores, *thresholds, limit=limits.max_detections)


def _apart_by_class(b: Builder, candidates: _Candidates, class_count: int, rank: int) -> Value:
    """Move the boxes of each class to a cell of their own, since the kernel knows no classes.

    The cells form a square around 0, where floats have most digits.
    """
    side = math.isqrt(class_count - 1) + 1
    cells = np.stack(np.divmod(np.arange(class_count), side), 1) - side // 2
    offsets = b.table(b.constant(np.tile(2 * BOX_REACH * cells, 2), FLOAT32))
    terms = b.clip(candidates.boxes, -BOX_REACH, BOX_REACH), b.gather(offsets, candidates.classes, 0)
    moved = b.tagged(b.add(*(b.with_rank(term, rank) for term in terms)), "needs_float32")
    return b.reshape(moved, candidates.boxes.shape)
