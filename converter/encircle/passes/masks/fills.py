"""Finds the huge numbers with which a tensor's elements are hidden, and takes the tensor apart.

A masked tensor is the sum of ordinary scores and of fills. Only the order of the fills matters, so each gets a small
*height* in its place, and the operators that combine the masks combine the heights.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from encircle.ir.builder import Builder
from encircle.ir.dtypes import BOOL, FLOAT32, Array
from encircle.ir.graph import Op, Value
from encircle.ir.operators import Effect
from encircle.ir.operators.table import kinds_with
from encircle.passes.patterns import with_scalar

SMALLEST_FILL = 1e4
_LARGEST_BIAS = 1e3
"""A constant with numbers between this and a fill is a slope, not a mask."""
_ANY_FACTOR = 1e30
"""From here on, a product with whatever number hides an element."""
_STEP = 4
"""The heights of two fills differ by this factor, so that a sum of the lesser ones stays below the greater."""
_HORIZON = 24
"""How many operators back a mask is looked for, which keeps the work linear."""
_MOVING = kinds_with(Effect.MOVES)


class Parts(NamedTuple):
    """Either may be smaller than the tensor, and broadcast to it."""

    scores: Value
    heights: Value


class Mask:
    """What is known of the fills that reach `value`. Those below `least` count as ordinary numbers."""

    def __init__(self, b: Builder, value: Value, least: float) -> None:
        self.b, self.value, self.least = b, value, least
        self.sizes: set[float] = set()
        """The magnitudes of the fills."""
        self.is_plain = True
        """Whether elements are only ever chosen, so that each holds one negative fill or none."""
        self.is_scaled = False
        """Whether a temperature has changed the fills."""
        self._switches: dict[Op, tuple[Value, Value]] = {}
        """For a product: the masked operand, and the one that turns its fills on and off."""
        self._masked: dict[Value, bool] = {}
        self._parts: dict[Value, Parts] = {}
        found = self._search(value, _HORIZON)
        apart = all(low * _STEP <= high for low, high in itertools.pairwise(sorted(self.sizes)))
        self.found = found and apart and len(self.sizes) <= _STEP

    def height(self, size: float) -> float:
        lesser = [other for other in self.sizes if other < size]
        if lesser and 2 * max(lesser) > float(np.finfo(FLOAT32).max):  # two lowest floats add up to infinity
            return 2 * self.height(max(lesser))
        return float(_STEP ** len(lesser))

    @property
    def floor(self) -> float:
        """Heights below this stand for -inf."""
        return 0.5 - self.height(math.inf)

    def parts(self) -> Parts:
        return self._split(self.value)

    def _search(self, value: Value, horizon: int) -> bool:
        if value not in self._masked:
            op = value.producer
            if value.dtype != FLOAT32:
                self._masked[value] = False
            elif value.is_constant:
                self._masked[value] = self._holds_fills(value.array)
            else:
                self._masked[value] = bool(op and horizon and self._passes_fills(op, horizon - 1))
        return self._masked[value]

    def _holds_fills(self, array: Array) -> bool:
        fills = _fills(array, self.least)
        sizes = np.unique(np.abs(fills[fills != 0])).tolist()
        if not 0 < len(sizes) <= _STEP or not (np.abs(array[fills == 0]) <= _LARGEST_BIAS).all():
            return False
        self.sizes.update(sizes)
        self.is_plain &= bool((fills <= 0).all())
        return True

    def _passes_fills(self, op: Op, horizon: int) -> bool:
        if op.attrs.get("activation") or len(op.outputs) > 1:
            return False
        if op.kind in ("MUL", "DIV"):
            return self._scales_fills(op, horizon)
        if op.kind not in ("ADD", "SUB", "MAXIMUM", "MINIMUM", *_MOVING):
            return False
        masked = [self._search(value, horizon) for value in op.inputs]
        self.is_plain &= not (op.kind in ("ADD", "SUB") and masked[1] and (masked[0] or op.kind == "SUB"))
        if op.kind in ("MAXIMUM", "MINIMUM"):
            return all(masked)
        return any(masked)

    def _scales_fills(self, op: Op, horizon: int) -> bool:
        if (found := with_scalar(op)) and 1 / 32 <= found[1] <= 32:  # a temperature
            self.is_scaled |= self._search(found[0], horizon)
            return self._masked[found[0]]
        for x, switch in (op.inputs, op.inputs[::-1]) if op.kind == "MUL" else ():
            hides = _ANY_FACTOR <= abs(x.scalar or 0) < math.inf or _is_switch(switch, horizon)
            if hides and switch.scalar is None and self._search(x, horizon):
                cast = switch.made_by("CAST")
                self.is_plain &= cast is not None and cast.inputs[0].dtype == BOOL
                self._switches[op] = x, switch
                return True
        return False

    def _split(self, value: Value) -> Parts:
        if value not in self._parts:
            if not self._masked[value]:
                self._parts[value] = Parts(value, self.b.constant(0, FLOAT32))
            elif value.producer:
                self._parts[value] = self._split_result(value.producer)
            else:
                self._parts[value] = self._split_constant(value.array)
        return self._parts[value]

    def _split_constant(self, array: Array) -> Parts:
        fills = _fills(array, self.least)
        heights = sum(np.where(np.abs(fills) == size, np.sign(fills) * self.height(size), 0) for size in self.sizes)
        scores = np.subtract(array, fills, out=np.zeros_like(array), where=array != fills)
        return Parts(self.b.constant(scores if scores.any() else 0, FLOAT32), self.b.constant(heights, FLOAT32))

    def _split_result(self, op: Op) -> Parts:
        b, zero = self.b, self.b.constant(0, FLOAT32)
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


def _fills(array: Array, least: float) -> Array:
    """Zero where there is none. A bias that was folded into the smallest fill is told from it."""
    fills = np.where(np.abs(array + SMALLEST_FILL) <= _LARGEST_BIAS, np.float32(-SMALLEST_FILL), array)
    return np.where(np.abs(fills) >= least, fills, np.float32(0))


def _is_switch(x: Value, horizon: int) -> bool:
    """Whether it holds whole numbers, or is `1 - mask` for an input of the model."""
    op = x.producer
    if x.is_constant:
        return bool((x.array == np.round(np.clip(x.array, -_LARGEST_BIAS, _LARGEST_BIAS))).all())
    if x.dtype != FLOAT32 or op is None or horizon <= 0:
        return x.dtype != FLOAT32
    if op.kind == "SUB" and op.inputs[0].scalar == 1 and _is_input(op.inputs[1]):
        return True
    keeps_whole = op.kind in ("CAST", "ADD", "SUB", "MUL", "NEG", *_MOVING)
    return keeps_whole and all(_is_switch(value, horizon // len(op.inputs) - 1) for value in op.inputs)


def _is_input(x: Value) -> bool:
    while moved := x.made_by("RESHAPE", "BROADCAST_TO"):
        x = moved.inputs[0]
    return x.producer is None


def _summed(b: Builder, kind: str, x: Value, y: Value) -> Value:
    return x if y.scalar == 0 else y if x.scalar == 0 and kind == "ADD" else b.binary(kind, x, y)


def _extreme_scores(b: Builder, kind: str, scores: tuple[Value, ...], heights: tuple[Value, ...]) -> Value:
    """The heights decide, and the scores where those are equal."""
    if all(each.scalar == 0 for each in scores):
        return scores[0]
    first_wins = b.less(*(heights if kind == "MINIMUM" else heights[::-1]))
    return b.select(b.equal(*heights), b.binary(kind, *scores), b.select(first_wins, *scores))


def _redone(b: Builder, op: Op, parts: tuple[Value, ...]) -> Value:
    if all(part.scalar == 0 for part in parts):
        return b.constant(0, FLOAT32)
    pending = iter(parts)
    return b.redo(op, *(b.broadcast_to(next(pending), x.shape) if x.dtype == FLOAT32 else x for x in op.inputs))[0]
