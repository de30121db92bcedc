"""Replaces a run of operators by a copy for each patch, between SLICE and CONCATENATION.

Each element is computed from the same numbers by the same kind of operator as before, so the result is the same to
the bit.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from encircle.ir import Builder, Graph, Op, Value
from encircle.ir.operators.network import same_padding
from encircle.ir.operators.windows import Border, Window
from encircle.passes.patches.spans import HEIGHT, IMAGE_AXES, WIDTH, Reading, Run, Span, readings, share_of

_Box = tuple[range, ...]
"""A box has the rows and the columns of a part of an image."""
_Paddings = Sequence[tuple[int, int]]


class Tiling(NamedTuple):
    """Asks for the operators from `start` to before `stop` to be computed in a grid of patches."""

    start: int
    stop: int
    rows: int
    columns: int


def compute_in_patches(graph: Graph, tilings: Sequence[Tiling]) -> None:
    """Apply tilings that do not overlap."""
    for tiling in sorted(tilings, reverse=True):
        ops = graph.ops[tiling.start : tiling.stop]
        run = Run.of(ops)
        with graph.inserting(before=ops[0]):
            joined = _in_patches(Builder(graph), run, tiling.rows, tiling.columns)
        for old, new in zip(run.exits, joined, strict=True):
            old.replace_with(new)
        for op in reversed(ops):
            op.erase()
    graph.prune()


def _in_patches(b: Builder, run: Run, rows: int, columns: int) -> list[Value]:
    """Emit the patches row by row, and return the exits."""
    grid = (rows, columns)
    along = [readings(run, axis, np.arange(count), count) for axis, count in zip(IMAGE_AXES, grid, strict=True)]
    bands = []
    for row in range(rows):
        patches = [_Patch(b, along, (row, column)).emit(run, grid) for column in range(columns)]
        bands.append(_joined(b, run, patches, WIDTH))
    return _joined(b, run, bands, HEIGHT)


def _joined(b: Builder, run: Run, parts: Sequence[Sequence[Value]], axis: int) -> list[Value]:
    joined = []
    for position, whole in enumerate(run.exits):
        assert whole.producer is not None
        b.origin = whole.producer.origin
        joined.append(b.concat([part[position] for part in parts], axis))
    return joined


class _Patch:
    def __init__(self, b: Builder, along: Sequence[Mapping[Op, Reading]], place: tuple[int, int]) -> None:
        self.b, self.along, self.place = b, along, place
        self.computed: dict[Value, tuple[Value, _Box]] = {}
        self.slices: dict[tuple[Value, _Box], Value] = {}

    def emit(self, run: Run, grid: tuple[int, int]) -> list[Value]:
        """Emit the operators of this patch, and return its share of each exit."""
        for op, window in run.windows.items():
            self._compute(op, window)
        axes = list(zip(IMAGE_AXES, grid, strict=True))
        shares = {y: [share_of(y, axis, np.arange(count), count) for axis, count in axes] for y in run.exits}
        return [self._part(y, self._box(spans)) for y, spans in shares.items()]

    def _compute(self, op: Op, window: Window) -> None:
        self.b.origin = op.origin
        own = [each[op] for each in self.along]
        parts = {x: self._part(x, self._box([each.operands[x] for each in own])) for x in own[0].operands}
        paddings = [
            (int(each.padding[0][at]), int(each.padding[1][at])) for each, at in zip(own, self.place, strict=True)
        ]
        results = _redone(self.b, op, window, [parts.get(x, x) for x in op.inputs], paddings)
        for old, new in zip(op.outputs, results, strict=True):
            new.quantization = old.quantization
            self.computed[old] = new, self._box([each.result for each in own])

    def _box(self, spans: Sequence[Span]) -> _Box:
        return tuple(range(span.begin[at], span.end[at]) for span, at in zip(spans, self.place, strict=True))

    def _part(self, value: Value, box: _Box) -> Value:
        """Return a part of a tensor: from what this patch has computed of it, or else from the whole."""
        held, held_box = self.computed.get(value, (value, (range(0), range(0))))
        size = (held.shape[0], *map(len, box), held.shape[3])
        if size == held.shape:
            return held
        if (value, box) not in self.slices:
            begin = (0, *(wanted.start - there.start for wanted, there in zip(box, held_box, strict=True)), 0)
            self.slices[value, box] = self.b.emit("SLICE", held, begin=begin, size=size)
        return self.slices[value, box]


def _redone(b: Builder, op: Op, window: Window, inputs: list[Value], paddings: _Paddings) -> list[Value]:
    """Emit `op` on parts of its inputs, with padding only where they touch the edge of the image."""
    x, *others = inputs
    if window.border is Border.FILLED:
        batch, *_, channels = op.attrs["paddings"]
        amounts = (batch, *paddings, channels)
        return b.redo(op, *inputs, paddings=amounts) if any(map(any, amounts)) else [x]
    if window.border is Border.SKIPPED or op.attrs.get("padding") != "SAME":
        return b.redo(op, *inputs)
    sizes = zip(x.shape[HEIGHT : WIDTH + 1], window.slides, strict=True)
    if [same_padding(size, slide.reach, slide.stride) for size, slide in sizes] == paddings:
        return b.redo(op, *inputs)
    return b.redo(op, b.pad(x, [(0, 0), *paddings, (0, 0)]), *others, padding="VALID")
