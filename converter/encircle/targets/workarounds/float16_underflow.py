"""In float16 a tensor vanishes behind a few layers with small weights, although a norm may bring it back later.

So a tensor that the weights say is small is held times a power of two, which goes into those weights and changes no
digit in float32. An operator that needs the true values gets them by a multiplication.
"""

import math
from typing import NamedTuple

from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32
from encircle.ir.graph import Graph, Op, Value
from encircle.passes.rewriting import Replacement, reemitted, rewrite
from encircle.targets.decompositions import decompositions_of
from encircle.targets.gpu_forms import HALF_EXPONENT
from encircle.targets.target import Target
from encircle.targets.workarounds._magnitudes import (
    LAYERS,
    POWERS,
    PRODUCTS,
    PROPORTIONAL,
    Magnitudes,
    is_changeable,
    terms,
)
from encircle.targets.workarounds._powers import times_power_of_two

_GATES = ("GELU", "HARD_SWISH", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1")
"""They pass small values on, and their decompositions show how."""
_AMPLIFYING = (*LAYERS, *PRODUCTS, *POWERS, "DIV")
_HIGHEST = 64
"""With such an exponent float32 still has room if the estimate is wrong."""


class _Held(NamedTuple):
    """`value` is the tensor times 2 ** `exponent`."""

    value: Value
    exponent: int


def apply(graph: Graph, target: Target) -> None:
    """Subgraphs are left as they are."""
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
    if op.attrs.get("activation") in _GATES and sizes.is_small(op.output):
        return b.emit(op.attrs["activation"], b.emit(op.kind, *op.inputs, **_without_activation(op)))
    return next(decompositions_of(op))(b, op) if op.kind in _GATES and sizes.is_small(op.inputs[0]) else None


def _without_activation(op: Op) -> dict[str, object]:
    return {name: setting for name, setting in op.attrs.items() if name != "activation"}


def _passes_scale(op: Op) -> bool:
    return (
        op.kind in (*PROPORTIONAL, *_AMPLIFYING)
        and op.output.dtype == FLOAT32
        and op.attrs.get("activation") not in _GATES
    )


def _wanted(graph: Graph, sizes: Magnitudes) -> set[Op]:
    """The operators by which small tensors reach an output or grow again. Most others are added to larger ones."""
    wanted = {graph.sink}
    for op in filter(_passes_scale, reversed(graph.ops)):
        is_read = any(not wanted.isdisjoint(x.users) for x in op.outputs)
        if is_read if sizes.is_small(op.output) else op.kind in _AMPLIFYING:
            wanted.add(op)
    return wanted


class _Scaler:
    """Each result is replaced by its true values, which stay only if a reader does not know of the held ones."""

    def __init__(self, sizes: Magnitudes) -> None:
        self.sizes = sizes
        self.held: dict[Value, _Held] = {}

    def redo(self, b: Builder, op: Op) -> None:
        starts = self.sizes.is_small(op.output) and op.kind in _AMPLIFYING and any(map(is_changeable, op.inputs))
        if not starts and self.held.keys().isdisjoint(op.inputs):
            return
        exponent, asked = self._exponents(op)
        pairs = list(zip(op.inputs, asked, strict=True))
        operands = {pair: self._at(b, *pair) for pair in dict.fromkeys(pairs)}  # a square stays a square
        results = b.redo(op, *(operands[pair] for pair in pairs))
        for old, new in zip(op.outputs, results, strict=True):
            true = times_power_of_two(b, new, -exponent)
            self.sizes.inherit(true, old)
            old.replace_with(true)
            if exponent:
                self.held[true] = _Held(new, exponent)

    def leaving(self, graph: Graph, x: Value) -> Value:
        """An output that float16 cannot hold gets a factor so small that the multiplication is left to the CPU."""
        if x not in self.held or not x.producer or self.sizes[x] >= 2.0**-HALF_EXPONENT:
            return x
        b, exponent = Builder(graph, x.producer.origin), max(self._exponent_of(x), HALF_EXPONENT + 1)
        true = b.mul(self._at(b, x, exponent), 2.0**-exponent)
        true.name, true.order, x.name, x.order = x.name, x.order, None, None
        return true

    def _exponents(self, op: Op) -> tuple[int, list[int]]:
        """That of the result, and those that it needs of the operands."""
        exponent, x = self._fitting(op.output), op.inputs[0]
        if op.kind in PROPORTIONAL:
            return exponent, [exponent * (each in terms(op)) for each in op.inputs]
        y = op.inputs[:2][-1]
        if op.kind in ("SQRT", "RSQRT"):
            return int(self._fitting(x) * POWERS[op.kind]), [self._fitting(x)]
        if op.kind == "DIV":
            return exponent, [exponent + self._exponent_of(y), self._exponent_of(y)]
        if x is y:  # a square
            return exponent, [exponent // 2] * len(op.inputs)
        if is_changeable(y):  # which is not made small in its turn
            gain = self.sizes.gain(op) if op.kind in LAYERS else self.sizes[y]
            share = max(exponent - self._exponent_of(x), min(1 - math.frexp(gain)[1], 0))
        elif op.kind in PRODUCTS and self.sizes[y] < self.sizes[x]:
            share = exponent - self._exponent_of(x)
        else:
            share = self._exponent_of(y)
        return exponent, [exponent - share, share, exponent][: len(op.inputs)]

    def _fitting(self, x: Value) -> int:
        """Brings a small tensor to between 2 ** -6 and 2 ** -2. In steps of 4, so that neighbours mostly agree."""
        return min((-math.frexp(self.sizes[x])[1] - 2) // 4 * 4, _HIGHEST) if self.sizes.is_small(x) else 0

    def _exponent_of(self, x: Value) -> int:
        return self.held[x].exponent if x in self.held else 0

    def _at(self, b: Builder, x: Value, exponent: int) -> Value:
        held = self.held.get(x, _Held(x, 0))
        return times_power_of_two(b, held.value, exponent - held.exponent) if exponent else x
