"""Finds the large numbers with which a mask hides elements, and takes the masked tensor apart.

A masked tensor is exactly the sum of ordinary scores and of fills. Each fill gets a small *height* in its place, and
the operators that combine the masks combine the heights.

Fills of different sizes must keep their order whatever the scores are. Only the smallest may be so small that a score
can make up for it; `refill.py` lets such a score through.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from encircle.analysis.intervals import Intervals, interval_of
from encircle.analysis.masks import INFINITE, LARGEST_BIAS, SMALLEST_FILL
from encircle.analysis.patterns import with_scalar
from encircle.analysis.reach import looking_through
from encircle.ir import BOOL, FLOAT32, Array, Builder, Op, Value
from encircle.ir.operators import MOVES

STEP = 8
"""The heights of two fills differ by this factor, so that a sum of the lesser ones stays far below the greater."""
_MOST_SIZES = 4
_HORIZON = 24
"""A mask is looked for this many operators back, which keeps the work linear."""


class Parts(NamedTuple):
    """Holds a masked tensor's scores and the heights of its fills. Either may be smaller, and broadcast to it."""

    scores: Value
    heights: Value


class Mask:
    """Describes the fills that reach `value`."""

    def __init__(self, b: Builder, value: Value) -> None:
        self._b, self.value = b, value
        self.sizes: set[float] = set()
        """These are the magnitudes of the fills, as the constants hold them."""
        self.is_plain = True
        """Elements are only ever chosen, so that each holds one negative fill or none."""
        self._scales: dict[Value, float | None] = {}
        """Temperatures have changed a tensor's fills by this factor, which is None if it has no fills."""
        self._switches: dict[Op, tuple[Value, Value]] = {}
        """This maps a product to its masked operand, and the one that turns its fills on and off."""
        self._extremes: list[Op] = []
        self._parts: dict[Value, Parts] = {}
        self.scale = self._search(value, _HORIZON) or 0.0

    @classmethod
    def of(cls, b: Builder, value: Value) -> "Mask | None":
        """Return the mask of `value`, if it has one whose heights order the elements as its fills do."""
        mask = cls(b, value)
        sizes = sorted(mask.sizes)
        if not mask.scale or len(sizes) > _MOST_SIZES:
            return None
        if any(low * STEP > high for low, high in itertools.pairwise(sizes)):
            return None
        return mask if mask._outweighs_scores(sizes[1:]) and all(map(mask._follows_heights, mask._extremes)) else None

    @property
    def smallest(self) -> float:
        """Return what a height of 1 adds to a score, or infinity for a number that stands for it."""
        size = min(self.sizes) * self.scale
        return size if size < INFINITE else math.inf

    def height(self, size: float) -> float:
        lesser = [other for other in self.sizes if other < size]
        if lesser and 2 * max(lesser) > float(np.finfo(FLOAT32).max):  # Two lowest floats add up to infinity.
            return 2 * self.height(max(lesser))
        return float(STEP ** len(lesser))

    @property
    def floor(self) -> float:
        """Heights below this stand for -inf."""
        return 0.5 - self.height(math.inf)

    def parts(self) -> Parts:
        return self._split(self.value)

    def _outweighs_scores(self, sizes: list[float]) -> bool:
        """Return whether no score can make up for a fill of these sizes."""
        least = min(sizes, default=math.inf) * self.scale
        return least >= INFINITE or STEP * Intervals(reads_weights=True).of(self.parts().scores).magnitude < least

    def _follows_heights(self, extreme: Op) -> bool:
        """Return whether a MAXIMUM or MINIMUM takes the operand of the greater or lesser height, whatever its score."""
        size = min(self.sizes) * (self._scales[extreme.output] or 0)
        if size >= INFINITE or _bound_by_infinity(extreme):
            return True
        return all(STEP * interval_of(self._split(x).scores).magnitude < size for x in extreme.inputs)

    def _search(self, value: Value, horizon: int) -> float | None:
        if value not in self._scales:
            op = value.producer
            if value.dtype != FLOAT32:
                self._scales[value] = None
            elif value.is_constant:
                self._scales[value] = 1.0 if self._holds_fills(value.array) else None
            else:
                self._scales[value] = self._scale_of_result(op, horizon - 1) if op and horizon else None
        return self._scales[value]

    def _holds_fills(self, array: Array) -> bool:
        fills = _fills(array)
        sizes = np.unique(np.abs(fills[fills != 0])).tolist()
        if not 0 < len(sizes) <= _MOST_SIZES or not (np.abs(array[fills == 0]) <= LARGEST_BIAS).all():
            return False
        if fills.min() < 0 < fills.max():  # These are the large biases of a classifier.
            return False
        self.sizes.update(sizes)
        self.is_plain &= bool((fills <= 0).all())
        return True

    def _scale_of_result(self, op: Op, horizon: int) -> float | None:
        if op.activation or len(op.outputs) > 1:
            return None
        if op.kind in ("MUL", "DIV"):
            return self._scale_of_product(op, horizon)
        if op.kind not in ("ADD", "SUB", "MAXIMUM", "MINIMUM", *MOVES):
            return None
        scales = [self._search(value, horizon) for value in op.inputs]
        found = {scale for scale in scales if scale}
        if len(found) != 1:
            return None
        if op.kind in ("MAXIMUM", "MINIMUM"):
            if not all(scales):
                return None
            self._extremes.append(op)
        if op.kind in ("ADD", "SUB") and scales[1] and (scales[0] or op.kind == "SUB"):
            self.is_plain = False
        return found.pop()

    def _scale_of_product(self, op: Op, horizon: int) -> float | None:
        if (found := with_scalar(op)) and 0 < found[1] < SMALLEST_FILL:
            x, temperature = found
            scale = self._search(x, horizon)
            return scale and (scale * temperature if op.kind == "MUL" else scale / temperature)
        if op.kind != "MUL":
            return None
        for x, switch in (op.inputs, op.inputs[::-1]):
            hides = INFINITE <= abs(x.scalar or 0) < math.inf or _is_switch(switch, horizon)
            if hides and switch.scalar is None and (scale := self._search(x, horizon)):
                cast = switch.made_by("CAST")
                self.is_plain &= cast is not None and cast.inputs[0].dtype == BOOL
                self._switches[op] = x, switch
                return scale
        return None

    def _split(self, value: Value) -> Parts:
        if value not in self._parts:
            if not self._scales[value]:
                self._parts[value] = Parts(value, self._b.constant(0, FLOAT32))
            elif value.producer:
                self._parts[value] = self._split_result(value.producer)
            else:
                self._parts[value] = self._split_constant(value.array)
        return self._parts[value]

    def _split_constant(self, array: Array) -> Parts:
        fills = _fills(array)
        heights = sum(np.where(np.abs(fills) == size, np.sign(fills) * self.height(size), 0) for size in self.sizes)
        scores = np.subtract(array, fills, out=np.zeros_like(array), where=array != fills)
        return Parts(self._b.constant(scores if scores.any() else 0, FLOAT32), self._b.constant(heights, FLOAT32))

    def _split_result(self, op: Op) -> Parts:
        b, zero = self._b, self._b.constant(0, FLOAT32)
        if op in self._switches:
            x, switch = self._switches[op]
            return Parts(*(zero if part.scalar == 0 else b.mul(part, switch) for part in self._split(x)))
        if op.kind in ("MUL", "DIV"):
            x, factor = op.inputs
            return Parts(b.binary(op.kind, self._split(x).scores, factor), self._split(x).heights)
        if op.kind == "SELECT_V2":
            condition, *choices = op.inputs
            pairs = zip(*map(self._split, choices), strict=True)
            return Parts(*(zero if x.scalar == y.scalar == 0 else b.select(condition, x, y) for x, y in pairs))
        scores, heights = zip(*(self._split(x) for x in op.inputs if x.dtype == FLOAT32), strict=True)
        if op.kind in ("ADD", "SUB"):
            return Parts(_summed(b, op.kind, *scores), _summed(b, op.kind, *heights))
        if op.kind in ("MAXIMUM", "MINIMUM"):
            return Parts(_extreme_scores(b, op.kind, scores, heights), b.binary(op.kind, *heights))
        return Parts(_redone(b, op, scores), _redone(b, op, heights))


def _fills(array: Array) -> Array:
    """Return the fills, and zero where there is none. A bias that was folded into the smallest fill is left over."""
    fills = np.where(np.abs(array + SMALLEST_FILL) <= LARGEST_BIAS, np.float32(-SMALLEST_FILL), array)
    return np.where(np.abs(fills) >= SMALLEST_FILL, fills, np.float32(0))


def _bound_by_infinity(extreme: Op) -> bool:
    return any(abs(x.scalar or 0) >= INFINITE for x in extreme.inputs)


def _is_switch(x: Value, horizon: int) -> bool:
    """Return whether `x` holds whole numbers, or is `1 - mask` for an input. No other factor is worth the rewrite."""
    op = x.producer
    if x.is_constant:
        return bool((x.array == np.round(np.clip(x.array, -LARGEST_BIAS, LARGEST_BIAS))).all())
    if x.dtype != FLOAT32 or op is None or horizon <= 0:
        return x.dtype != FLOAT32
    if op.kind == "SUB" and op.inputs[0].scalar == 1 and _is_input(op.inputs[1]):
        return True
    keeps_whole = op.kind in ("CAST", "ADD", "SUB", "MUL", "NEG", *MOVES)
    return keeps_whole and all(_is_switch(value, horizon // len(op.inputs) - 1) for value in op.inputs)


def _is_input(x: Value) -> bool:
    return looking_through(x, "RESHAPE", "BROADCAST_TO").producer is None


def _summed(b: Builder, kind: str, x: Value, y: Value) -> Value:
    if y.scalar == 0:
        return x
    return y if x.scalar == 0 and kind == "ADD" else b.binary(kind, x, y)


def _extreme_scores(b: Builder, kind: str, scores: tuple[Value, ...], heights: tuple[Value, ...]) -> Value:
    """Return the scores of a MAXIMUM or MINIMUM. The heights decide, and the scores do where those are equal."""
    if all(each.scalar == 0 for each in scores):
        return scores[0]
    first_wins = b.less(*(heights if kind == "MINIMUM" else heights[::-1]))
    return b.select(b.equal(*heights), b.binary(kind, *scores), b.select(first_wins, *scores))


def _redone(b: Builder, op: Op, parts: tuple[Value, ...]) -> Value:
    if all(part.scalar == 0 for part in parts):
        return b.constant(0, FLOAT32)
    pending = iter(parts)
    return b.redo(op, *(b.broadcast_to(next(pending), x.shape) if x.dtype == FLOAT32 else x for x in op.inputs))[0]
