"""Compares the detections of a file with the boxes and scores of its source, so that no close call counts."""

from typing import NamedTuple

import numpy as np

from encircle.ir import Array
from encircle.ir.interface import BOX_COLUMNS, BOX_REACH, Detections


class Found(NamedTuple):
    """Lists detections, best first. A box is top, left, bottom and right, as shares of the image."""

    boxes: Array
    classes: Array
    scores: Array


class Slack(NamedTuple):
    """A score or a coordinate may be off by `absolute`, and by this share of the score or of the box's longer side."""

    absolute: float
    share: float = 0

    def of(self, size: Array | float) -> Array:
        return np.asarray(self.absolute + self.share * np.abs(size))


class Agreement(NamedTuple):
    """Marks the detections of each side that the other side does not explain."""

    missed: Array
    invented: Array


class SourceBoxes:
    """Holds what the source gives for one image: each box, and its score for each class."""

    def __init__(self, output: Array, limits: Detections) -> None:
        rows = np.moveaxis(output, limits.box_axis, -1).reshape(-1, output.shape[limits.box_axis]).astype(np.float64)
        first, second = rows[:, [1, 0]], rows[:, [3, 2]]
        corners = (first, second) if limits.are_corners else (first - second / 2, first + second / 2)
        self.boxes = np.concatenate(corners, 1) / np.tile([limits.height, limits.width], 2)
        self.scores = rows[:, BOX_COLUMNS:]
        if limits.has_objectness:
            self.scores = self.scores[:, :1] * self.scores[:, 1:]
        reached = self.boxes.clip(-BOX_REACH, BOX_REACH)
        self.has_area = _areas(reached[:, :2], reached[:, 2:]) > 0
        self.limits = limits

    def picks(self) -> list[int]:
        """Return the boxes that suppression keeps."""
        classes, best = self.scores.argmax(1), self.scores.max(1)
        left = np.argsort(-best, kind="stable")
        left, picks = left[(self.has_area & (best > self.limits.min_score))[left]], list[int]()
        while len(left) and len(picks) < self.limits.max_detections:
            pick, left = left[0], left[1:]
            picks.append(int(pick))
            is_apart = _overlaps(self.boxes[left], self.boxes[pick]) <= self.limits.max_overlap
            left = left[is_apart | (classes[left] != classes[pick])]
        return picks

    def agreement_with(self, found: Found, slack: Slack) -> Agreement:
        missed = [not self._is_found_or_excused(pick, found, slack) for pick in self.picks()]
        invented = [not self._explains(found, row, slack) for row in range(len(found.scores))]
        return Agreement(np.array(missed, bool), np.array(invented, bool))

    def _is_found_or_excused(self, pick: int, found: Found, slack: Slack) -> bool:
        """Return whether the file has this box or one that suppresses it, or else its score is at a limit."""
        box, scores = self.boxes[pick], self.scores[pick]
        least = scores.max() - slack.of(scores.max())
        is_full = len(found.scores) == self.limits.max_detections
        if least <= (found.scores.min() if is_full else self.limits.min_score):
            return True
        if (box[2:] - box[:2]).min() <= slack.absolute:  # Rounding may leave it no area.
            return True
        suppresses = _overlaps(found.boxes, box) > self.limits.max_overlap - slack.of(self.limits.max_overlap)
        may_be_best = np.isin(found.classes, np.flatnonzero(scores >= least))
        return bool(((suppresses | _are_near(found.boxes, box, slack)) & may_be_best & (found.scores >= least)).any())

    def _explains(self, found: Found, row: int, slack: Slack) -> bool:
        """Return whether the source has a box like this row, and the rows before it leave it standing."""
        box, label, score = (column[row] for column in found)
        if label not in range(self.scores.shape[1]) or score < self.limits.min_score - slack.absolute:
            return False
        rivals = found.boxes[:row][found.classes[:row] == label]
        if (_overlaps(rivals, box) > self.limits.max_overlap + slack.absolute).any():
            return False
        scores = self.scores[_are_near(self.boxes, box, slack)]
        own, best = scores[:, int(label)], scores.max(1)
        is_alike = np.abs(own - score) <= slack.of(np.maximum(own, score))
        return bool((is_alike & (own >= best - slack.of(best))).any())


def _are_near(boxes: Array, box: Array, slack: Slack) -> Array:
    return np.asarray(np.abs(boxes - box).max(1) <= slack.of(np.abs(box[2:] - box[:2]).max()))


def _overlaps(boxes: Array, box: Array) -> Array:
    """Return the intersection over union of each of `boxes` with `box`."""
    boxes, box = boxes.clip(-BOX_REACH, BOX_REACH), box.clip(-BOX_REACH, BOX_REACH)
    shared = _areas(np.maximum(boxes[:, :2], box[:2]), np.minimum(boxes[:, 2:], box[2:]))
    union = _areas(boxes[:, :2], boxes[:, 2:]) + _areas(box[:2], box[2:]) - shared
    return np.asarray(shared / np.where(union > 0, union, 1))


def _areas(low: Array, high: Array) -> Array:
    return np.asarray(np.maximum(high - low, 0).prod(-1))
