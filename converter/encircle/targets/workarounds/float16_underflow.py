"""Scales up the tensors that would vanish in float16."""

import math
from typing import NamedTuple

import numpy as np

from encircle.analysis.patterns import is_weight
from encircle.ir import FLOAT32, Builder, Graph, Op, Value
from encircle.ir.compact_weights import compact_of
from encircle.ir.operators import LAYERS, MOVES
from encircle.passes.rewriting import Replacement, reemitted, rewrite
from encircle.targets.decompositions import decompositions_of
from encircle.targets.decompositions.registry import unfused
from encircle.targets.spec.gpu_forms import HALF_EXPONENT
from encircle.targets.spec.target import Target
from encircle.targets.workarounds.float16 import times_power_of_two

SMALL = 2.0**-8
"""Below this, the lesser elements of a tensor leave the normal numbers of float16."""
PRODUCTS = ("BATCH_MATMUL", "MUL")
POWERS = {"RSQRT": -0.5, "SQRT": 0.5, "SQUARE": 2.0}
PROPORTIONAL = (
    *MOVES,
    *("ADD", "SUB", "MAXIMUM", "MINIMUM", "ABS", "NEG", "RELU", "LEAKY_RELU", "PRELU"),
    *("MEAN", "SUM", "CUMSUM", "REDUCE_MAX", "REDUCE_MIN", "AVERAGE_POOL_2D", "MAX_POOL_2D", "RESIZE_BILINEAR"),
)
"""Doubling the `terms` of these operators doubles their results."""
_GATES = ("GELU", "HARD_SWISH", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1")
"""These activations pass small values on, and their decompositions show by which factor."""
_AMPLIFYING = (*LAYERS, *PRODUCTS, *POWERS, "DIV")
_HIGHEST = 64
"""With such an exponent float32 still has room if the estimate is wrong."""


def terms(op: Op) -> list[Value]:
    return op.inputs[:1] if op.kind == "PRELU" else [x for x in op.inputs if x.dtype == FLOAT32]


def is_changeable(x: Value) -> bool:
    """Return whether `x` is a constant that can be scaled without being stored twice, or in more bits."""
    return bool(x.constant and not compact_of(x) and x.dtype == FLOAT32 and (x.constant.small or len(x.users) == 1))


class Magnitudes:
    """Estimates the root mean square of each float tensor from the weights, and says 1 when in doubt.

    It must `learn` the operators in the order in which they run.
    """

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
        """Return the factor by which the weights of a layer change the magnitude of its input."""
        weights = layer.inputs[1]
        if not is_changeable(weights) or not weights.size:
            return 1.0
        return self[weights] * _root(weights.size // layer.output.shape[-1])

    def learn(self, op: Op) -> None:
        if not op.outputs or op.output.dtype != FLOAT32:
            return
        if all(x in self._raw for x in op.inputs if x.dtype == FLOAT32 and not is_weight(x)):
            if op.kind not in LAYERS:
                self._raw.update(op.outputs)
        else:
            self._known |= dict.fromkeys(op.outputs, self._of_result(op))

    def _of_result(self, op: Op) -> float:
        if op.kind in LAYERS:
            bias = max((self[x] for x in op.inputs[2:]), default=0)
            if bias >= SMALL and not self.is_small(op.inputs[0]):  # This spares reading most trained weights.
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
            case "SOFTMAX", _:  # A product with it is then as large as the values that it weighs.
                return 1 / _root(op.output.shape[-1])
            case "LOGISTIC", _:
                return 0.5
        return 1.0


def _is_far_limit(op: Op, x: Value) -> bool:
    """Return whether `x` is a limit on the far side of zero, which makes nothing larger."""
    return {"MINIMUM": 1, "MAXIMUM": -1}.get(op.kind, 0) * (x.scalar or 0) > 0


def _root(count: object) -> float:
    return math.sqrt(count) if isinstance(count, int) and count else 1.0


def _root_mean_square(x: Value) -> float:
    numbers = x.array.ravel("K")
    with np.errstate(all="ignore"):
        size = float(np.sqrt(np.dot(numbers, numbers) / numbers.size))
    return size if math.isfinite(size) else math.inf


class _Held(NamedTuple):
    """Represents a tensor by `value`, which is that tensor times 2 ** `exponent`."""

    value: Value
    exponent: int


def float16_underflow(graph: Graph, target: Target) -> None:
    """Hold each tensor that the weights say is tiny times a power of two, which goes into those weights.

    In float16 a tensor vanishes behind a few layers with small weights, although a norm may bring it back later. The
    factor changes no digit in float32. An operator that needs the true values gets them by a multiplication. Subgraphs
    are left as they are.
    """
    if not target.tensors.half_precision:
        return
    sizes = Magnitudes(graph)
    rewrite(graph, lambda b, op: _measured(b, op, sizes) if b.graph is graph else None)
    wanted, scaler = _wanted(graph, sizes), _Scaler(sizes)
    for op in reemitted(graph):
        if op in wanted:
            scaler.redo(Builder(graph, op.origin), op)
    graph.sink.set_inputs([scaler.leaving(graph, x) for x in graph.outputs])
    graph.prune()


def _measured(b: Builder, op: Op, sizes: Magnitudes) -> Replacement:
    sizes.learn(op)
    if op.activation in _GATES and sizes.is_small(op.output):
        return unfused(b, op)
    return next(decompositions_of(op))(b, op) if op.kind in _GATES and sizes.is_small(op.inputs[0]) else None


def _passes_scale(op: Op) -> bool:
    return op.kind in (*PROPORTIONAL, *_AMPLIFYING) and op.output.dtype == FLOAT32 and op.activation not in _GATES


def _wanted(graph: Graph, sizes: Magnitudes) -> set[Op]:
    """Return the operators by which small tensors reach an output or grow again, and are not lost in a sum."""
    wanted = {graph.sink}
    for op in filter(_passes_scale, reversed(graph.ops)):
        is_read = any(not wanted.isdisjoint(x.users) for x in op.outputs)
        is_small = sizes.is_small(op.output)
        if (is_small and is_read) or (not is_small and op.kind in _AMPLIFYING):
            wanted.add(op)
    return wanted


class _Scaler:
    """Emits operators again on scaled tensors. The true values stay only for readers that need them."""

    def __init__(self, sizes: Magnitudes) -> None:
        self.sizes = sizes
        self.held: dict[Value, _Held] = {}

    def redo(self, b: Builder, op: Op) -> None:
        starts = self.sizes.is_small(op.output) and op.kind in _AMPLIFYING and any(map(is_changeable, op.inputs))
        if not starts and self.held.keys().isdisjoint(op.inputs):
            return
        exponent, asked = self._exponents(op)
        pairs = list(zip(op.inputs, asked, strict=True))
        operands = {pair: self._at(b, *pair) for pair in dict.fromkeys(pairs)}  # A square stays a square.
        results = b.redo(op, *(operands[pair] for pair in pairs))
        for old, new in zip(op.outputs, results, strict=True):
            true = times_power_of_two(b, new, -exponent)
            self.sizes.inherit(true, old)
            old.replace_with(true)
            if exponent:
                self.held[true] = _Held(new, exponent)

    def leaving(self, graph: Graph, x: Value) -> Value:
        """Return the output `x`. One that float16 cannot hold gets a factor so small that it is applied on the CPU."""
        if x not in self.held or not x.producer or self.sizes[x] >= 2.0**-HALF_EXPONENT:
            return x
        b, exponent = Builder(graph, x.producer.origin), max(self._exponent_of(x), HALF_EXPONENT + 1)
        true = b.mul(self._at(b, x, exponent), 2.0**-exponent)
        true.name, true.order, x.name, x.order = x.name, x.order, None, None
        return true

    def _exponents(self, op: Op) -> tuple[int, list[int]]:
        """Return the exponent with which the result is held, and those that this needs of the operands."""
        exponent, x = self._fitting(op.output), op.inputs[0]
        if op.kind in PROPORTIONAL:
            return exponent, [exponent if each in terms(op) else 0 for each in op.inputs]
        y = op.inputs[:2][-1]
        if op.kind in ("SQRT", "RSQRT"):
            return int(self._fitting(x) * POWERS[op.kind]), [self._fitting(x)]
        if op.kind == "DIV":
            return exponent, [exponent + self._exponent_of(y), self._exponent_of(y)]
        if x is y:  # This is a square.
            return exponent, [exponent // 2] * len(op.inputs)
        if is_changeable(y):  # The constant must not become small in its turn.
            gain = self.sizes.gain(op) if op.kind in LAYERS else self.sizes[y]
            share = max(exponent - self._exponent_of(x), min(1 - math.frexp(gain)[1], 0))
        elif op.kind in PRODUCTS and self.sizes[y] < self.sizes[x]:
            share = exponent - self._exponent_of(x)
        else:
            share = self._exponent_of(y)
        return exponent, [exponent - share, share, exponent][: len(op.inputs)]

    def _fitting(self, x: Value) -> int:
        """Return the exponent that brings a small tensor to between 2 ** -6 and 2 ** -2.

        It is a multiple of 4, so that neighbours mostly agree.
        """
        return min((-math.frexp(self.sizes[x])[1] - 2) // 4 * 4, _HIGHEST) if self.sizes.is_small(x) else 0

    def _exponent_of(self, x: Value) -> int:
        return self.held[x].exponent if x in self.held else 0

    def _at(self, b: Builder, x: Value, exponent: int) -> Value:
        held = self.held.get(x, _Held(x, 0))
        return times_power_of_two(b, held.value, exponent - held.exponent) if exponent else x
