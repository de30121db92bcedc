"""Estimates from the weights how large each float tensor is, as a root mean square. When in doubt it says 1."""

import math

import numpy as np

from encircle.ir.compact import compact_of
from encircle.ir.dtypes import FLOAT32
from encircle.ir.graph import Graph, Op, Value
from encircle.ir.operators import Effect, Scales, kinds_with
from encircle.passes.patterns import is_weight

SMALL = 2.0**-8
"""Below this, the lesser elements of a tensor leave the normal numbers of float16."""
LAYERS = kinds_with(Scales.WEIGHTED)
PRODUCTS = ("BATCH_MATMUL", "MUL")
POWERS = {"RSQRT": -0.5, "SQRT": 0.5, "SQUARE": 2.0}
PROPORTIONAL = (
    *kinds_with(Effect.MOVES),
    *("ADD", "SUB", "MAXIMUM", "MINIMUM", "ABS", "NEG", "RELU", "LEAKY_RELU", "PRELU"),
    *("MEAN", "SUM", "CUMSUM", "REDUCE_MAX", "REDUCE_MIN", "AVERAGE_POOL_2D", "MAX_POOL_2D", "RESIZE_BILINEAR"),
)
"""Doubling their `terms` doubles their results."""


def terms(op: Op) -> list[Value]:
    return op.inputs[:1] if op.kind == "PRELU" else [x for x in op.inputs if x.dtype == FLOAT32]


def is_changeable(x: Value) -> bool:
    """Whether it is a constant that can be scaled without being stored twice, or in more bits."""
    return bool(x.constant and not compact_of(x) and x.dtype == FLOAT32 and (x.constant.small or len(x.users) == 1))


class Magnitudes:
    """Learns of the operators in their order."""

    def __init__(self, graph: Graph) -> None:
        self._known: dict[Value, float] = {}
        self._raw = set(graph.inputs)
        """Inputs may be pixels or samples of any size. A model has brought them near 1 once they pass a layer."""

    def __getitem__(self, x: Value) -> float:
        if x not in self._known:
            self._known[x] = _root_mean_square(x) if is_changeable(x) else 1.0
        return self._known[x]

    def is_small(self, x: Value) -> bool:
        return 0 < self[x] < SMALL

    def inherit(self, new: Value, old: Value) -> None:
        self._known[new] = self[old]

    def gain(self, layer: Op) -> float:
        weights = layer.inputs[1]
        if not is_changeable(weights) or not weights.size:
            return 1.0
        return self[weights] * _root(weights.size // layer.output.shape[-1])

    def learn(self, op: Op) -> None:
        if not op.outputs or op.output.dtype != FLOAT32:
            return
        if all(x in self._raw for x in op.inputs if x.dtype == FLOAT32 and not is_weight(x)):
            self._raw.update(() if op.kind in LAYERS else op.outputs)
        else:
            self._known |= dict.fromkeys(op.outputs, self._of_result(op))

    def _of_result(self, op: Op) -> float:
        if op.kind in LAYERS:
            bias = max((self[x] for x in op.inputs[2:]), default=0)
            if bias >= SMALL and not self.is_small(op.inputs[0]):  # as in most trained layers, which spares the weights
                return max(bias, 1)
            return max(bias, self[op.inputs[0]] * self.gain(op))
        if op.kind in PROPORTIONAL:
            size = max(self[x] for x in terms(op) if not _is_far_limit(op, x))
            return size * _root(op.inputs[0].size // (op.output.size or 1)) if op.kind == "SUM" else size
        if op.kind in POWERS or (op.kind == "POW" and op.inputs[1].scalar):
            with np.errstate(all="ignore"):
                return float(np.power(self[op.inputs[0]], POWERS.get(op.kind) or op.inputs[1].scalar or 1))
        match op.kind, [self[x] for x in op.inputs]:
            case "MUL", [x, y]:
                return x * y
            case "BATCH_MATMUL", [x, y]:
                return x * y * _root(op.inputs[0].shape[-2 if op.attrs.get("adj_x") else -1])
            case "DIV", [x, y] if y:
                return x / y if op.inputs[1].constant else max(x / y, min(x, 1))
            case "ELU" | "ERF" | "SIN" | "TANH", [x]:
                return min(x, 1)
            case "SOFTMAX", _:  # so that a product with it is as large as the values that it weighs
                return 1 / _root(op.output.shape[-1])
            case "LOGISTIC", _:
                return 0.5
        return 1.0


def _is_far_limit(op: Op, x: Value) -> bool:
    """A limit on the far side of zero makes nothing larger."""
    return {"MINIMUM": 1, "MAXIMUM": -1}.get(op.kind, 0) * (x.scalar or 0) > 0


def _root(count: object) -> float:
    return math.sqrt(count) if isinstance(count, int) and count else 1.0


def _root_mean_square(x: Value) -> float:
    numbers = x.array.ravel("K")
    with np.errstate(all="ignore"):
        size = float(np.sqrt(np.dot(numbers, numbers) / numbers.size))
    return size if math.isfinite(size) else math.inf
