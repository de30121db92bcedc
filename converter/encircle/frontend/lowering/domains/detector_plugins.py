"""Lowers the TensorRT and mmdeploy plugins that detectors are exported with."""

import math
from collections.abc import Sequence

import numpy as np

from encircle.errors import invalid_unless
from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.families.sampling import grid_sample
from encircle.frontend.lowering.helpers.arguments import shaped
from encircle.frontend.lowering.helpers.sorting import positions
from encircle.ir import FLOAT32, INT32, Builder, Value, dims
from encircle.ir.control_flow import Turn, iterate

_CANDIDATES = 5000
"""TensorRT considers this many of the best scores, and fewer on small GPUs."""


@lowering("mmdeploy::grid_sampler", limits="floats only")
def grid_sampler(
    b: Builder, x: Value, grid: Value, *, align_corners: int = 0, interpolation_mode: int = 0, padding_mode: int = 0
) -> Value:
    """Lower GridSample with its modes numbered as in PyTorch."""
    invalid_unless({interpolation_mode, padding_mode} <= {0, 1, 2}, "its modes must be 0, 1 or 2")
    invalid_unless(x.rank > 2, "{} is no image", x)
    grid = shaped(b, grid, "the grid", *[None] * (x.rank - 1), x.rank - 2)
    mode, padding = ("linear", "nearest", "cubic")[interpolation_mode], ("zeros", "border", "reflection")[padding_mode]
    return grid_sample(b, x, grid, align_corners=align_corners, mode=mode, padding_mode=padding)


@lowering("TRT::EfficientNMS_TRT", "EfficientNMS_TRT", limits=f"as in TensorRT, the best {_CANDIDATES:,} scores count")
def efficient_nms(
    b: Builder,
    boxes: Value,
    scores: Value,
    anchors: Value | None = None,
    *,
    iou_threshold: float,
    max_output_boxes: int,
    score_threshold: float,
    background_class: int = -1,
    box_coding: int = 0,
    class_agnostic: int = 0,
    plugin_namespace: str = "",
    plugin_version: str = "1",
    score_activation: int = 0,
) -> tuple[Value, Value, Value, Value]:
    """Return the number of detections, then their corners, scores and classes, best first and padded with zeros."""
    invalid_unless(max_output_boxes > 0, "max_output_boxes must be positive")
    batch, count, classes = shaped(b, scores, "scores", None, None, None).shape
    boxes = shaped(b, b.unsqueeze(boxes, 2) if boxes.rank == 3 else boxes, "boxes", batch, count, None, 4)
    anchors = anchors and b.unsqueeze(shaped(b, anchors, "anchors", None, count, 4), 2)
    corners = _decoded(b, boxes, anchors, is_centred=bool(box_coding))
    if background_class >= 0:
        scores = b.select(b.equal(b.arange(classes), min(background_class, dims.INT32_MAX)), -math.inf, scores)

    kept = dims.minimum(count * classes, _CANDIDATES)
    best, indices = b.emit_all("TOPK_V2", b.reshape(scores, (batch, count * classes)), k=kept)
    passes = b.less(-math.inf, best)
    best = b.emit("LOGISTIC", best) if score_activation else best
    passes = b.binary("LOGICAL_AND", passes, b.binary("GREATER_EQUAL", best, score_threshold))
    labels, each = b.cast(b.binary("FLOOR_MOD", indices, classes), FLOAT32), count * corners.shape[2]
    rows = b.add(b.binary("FLOOR_DIV", indices, classes // corners.shape[2]), b.mul(positions(b, batch, 0, 2), each))
    chosen = b.gather(b.reshape(corners, (batch * each, 4)), rows, 0)

    candidates = b.concat([chosen, b.stack([best, labels, b.cast(passes, FLOAT32)], 2)], 2)
    found = _greedy(b, candidates, max_output_boxes, iou_threshold, by_class=not class_agnostic)
    found_boxes, *columns = b.split(found, 2, (4, 1, 1, 1))
    found_scores, found_labels, is_found = (b.squeeze(column, 2) for column in columns)
    return b.cast(b.reduce("SUM", is_found, [1]), INT32), found_boxes, found_scores, b.cast(found_labels, INT32)


def _decoded(b: Builder, boxes: Value, anchors: Value | None, *, is_centred: bool) -> Value:
    if not is_centred:
        return b.add(*(b.concat(_ordered(b, x), -1) for x in (boxes, anchors))) if anchors else boxes
    centres, extents = b.split(boxes, -1, (2, 2))
    if anchors:
        origins, units = b.split(anchors, -1, (2, 2))
        centres, extents = b.add(b.mul(centres, units), origins), b.mul(b.emit("EXP", extents), units)
    half = b.mul(extents, 0.5)
    return b.concat([b.sub(centres, half), b.add(centres, half)], -1)


def _ordered(b: Builder, corners: Value) -> tuple[Value, Value]:
    one, other = b.split(corners, -1, (2, 2))
    return b.minimum(one, other), b.maximum(one, other)


def _area(b: Builder, low: Value, high: Value) -> Value:
    return b.mul(*b.split(b.emit("RELU", b.sub(high, low)), -1, (1, 1)))


def _greedy(b: Builder, candidates: Value, count: int, threshold: float, *, by_class: bool) -> Value:
    """Pick `count` candidates in a loop of static shapes: take the best that is left, and drop those that it overlaps.

    A candidate is a row of its corners, its score, its class, and 1 if it passes the threshold.
    """
    batch, kept, width = candidates.shape
    corners, _, labels, passes = b.split(candidates, 2, (4, 1, 1, 1))
    low, high = _ordered(b, corners)
    areas, flat = _area(b, low, high), b.reshape(candidates, (batch * kept, width))
    ranks = b.cast(b.sub(kept, positions(b, kept, 1, 3)), FLOAT32)

    def turn(b: Builder, _: Value, state: Sequence[Value]) -> Turn:
        [left] = state
        top = b.reduce("REDUCE_MAX", left, [1])
        index = b.minimum(b.sub(kept, b.cast(b.squeeze(top, 2), INT32)), kept - 1)
        row = b.select(b.less(0, top), b.gather(flat, b.add(index, b.mul(positions(b, batch, 0, 2), kept)), 0), 0)
        own_low, own_high = _ordered(b, b.slice(row, 2, 0, 4))
        common = _area(b, b.maximum(low, own_low), b.minimum(high, own_high))
        union = b.maximum(b.sub(b.add(areas, _area(b, own_low, own_high)), common), np.finfo(FLOAT32).tiny.item())
        drops = b.binary("GREATER_EQUAL", b.div(common, union), threshold)
        if by_class:
            drops = b.binary("LOGICAL_AND", drops, b.equal(labels, b.slice(row, 2, 5, 6)))
        rest = b.select(b.binary("LOGICAL_OR", drops, b.equal(left, top)), 0, left)
        return Turn([b.reshape(rest, left.shape)], [b.squeeze(row, 1)])

    _, [rows] = iterate(b, count, [b.mul(passes, ranks)], turn)
    return b.move_axis(rows, 0, 1)
