"""Finds the channels that can take a positive factor for free, because weights before and after them make up for it."""

import numpy as np

from encircle.ir.dtypes import FLOAT32, Array
from encircle.ir.graph import Graph, Op, Value
from encircle.passes.patterns import is_per_channel
from encircle.quantization.accuracy.layers import is_editable
from encircle.quantization.accuracy.rows import moves_rows
from encircle.quantization.calibrated.job import Job
from encircle.quantization.native.grids import reals
from encircle.quantization.native.layers import channels_of

_HOMOGENEOUS = ("RELU", "LEAKY_RELU", "ABS", "MAX_POOL_2D")
"""f(s * x) = s * f(x), for a positive s."""
_OF_EQUALS = ("ADD", "SUB", "MAXIMUM", "MINIMUM")
"""The same, if both operands have the factor."""


class Channels:
    """`ties` gives each channel of a tensor a number below `count`. Equal numbers need equal factors, and 0 takes none.

    The factors go into the `layers`, and into the `constants`, which get those of their operator's result.
    """

    def __init__(self, graph: Graph, job: Job) -> None:
        self.ties: dict[Value, Array] = {}
        self.layers: list[Op] = []
        self.constants: list[tuple[Op, Value]] = []
        self._roots = [0]
        for op in (*graph.ops, graph.sink):
            if is_editable(op, job):
                self.layers.append(op)
                if op.attrs.get("activation") in (None, "RELU"):
                    self._start(op.output)
            elif op.origin in job.kept or not self._follow(op):
                for x in op.inputs:
                    self._fix(x)
        self.count = len(self._roots)
        roots = np.array([self._root(tie) for tie in range(self.count)])
        self.ties = {x: roots[ties] for x, ties in self.ties.items()}

    def of(self, x: Value) -> Array:
        return self.ties.get(x, np.zeros(channels_of(x), int))

    def _follow(self, op: Op) -> bool:
        """Hands the ties of the operands on to the results, if the operator allows that."""
        is_float = op.outputs and all(y.dtype == FLOAT32 and channels_of(y) for y in op.outputs)
        if not is_float or op.attrs.get("activation") not in (None, "RELU"):
            return False
        if op.kind == "MUL":
            return self._follow_product(op)
        if op.kind in ("CONCATENATION", "SPLIT", "SPLIT_V") and op.attrs["axis"] == op.output.rank - 1:
            ends = np.cumsum([channels_of(y) for y in op.outputs])
            parts = np.split(np.concatenate([self.of(x) for x in op.inputs]), ends[:-1])
            self.ties |= dict(zip(op.outputs, parts, strict=True))
            return True
        if op.kind not in (*_HOMOGENEOUS, *_OF_EQUALS) and not moves_rows(op):
            return False
        tensors, constants = [x for x in reals(op) if not x.constant], [x for x in reals(op) if x.constant]
        if not tensors or any(channels_of(x) != channels_of(op.output) for x in tensors):
            return False
        if constants and op.kind not in ("ADD", "SUB"):  # others need their constants on the tensor's own grid
            return False
        for other in tensors[1:]:
            self._tie(self.of(tensors[0]), self.of(other))
        self.ties |= dict.fromkeys(op.outputs, self.of(tensors[0]))
        self.constants += [(op, constant) for constant in constants]
        return True

    def _follow_product(self, op: Op) -> bool:
        """One operand hands its factors on. Where none can, a scale for each channel takes new ones."""
        for x, other in (op.inputs, op.inputs[::-1]):
            if x is not other and channels_of(x) == channels_of(op.output) and any(map(self._root, self.of(x))):
                self.ties[op.output] = self.ties[x]
                self._fix(other)
                return True
        scale = op.inputs[1]
        if scale.is_constant and is_per_channel(scale) and channels_of(scale) > 1:
            self._start(op.output)
            self.constants.append((op, scale))
        return False

    def _start(self, y: Value) -> None:
        self.ties[y] = np.arange(channels_of(y)) + len(self._roots)
        self._roots += self.ties[y].tolist()

    def _fix(self, x: Value) -> None:
        if x in self.ties:
            self._tie(self.ties[x], np.zeros_like(self.ties[x]))

    def _tie(self, these: Array, those: Array) -> None:
        for pair in zip(these.tolist(), those.tolist(), strict=True):
            low, high = sorted(map(self._root, pair))
            self._roots[high] = low

    def _root(self, tie: int) -> int:
        while (above := self._roots[tie]) != tie:
            self._roots[tie] = self._roots[above]
            tie = above
        return tie
