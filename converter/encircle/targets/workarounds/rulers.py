"""Computes dynamic dimensions in a way that LiteRT follows before a run.

LiteRT multiplies shapes while it prepares a graph, but it adds, compares and divides them only in a run. It does work
out the shape of a CONCATENATION or a slice early, though. So the arithmetic is done on rulers: tensors of shape [0, n],
which have a length but no elements. Joining them adds, a slice subtracts, and a stride divides.
"""

import functools
from collections.abc import Iterable, Iterator

import numpy as np

from encircle.ir import INT32, Builder, Dim, Graph, Op, Value, dims
from encircle.ir.control_flow import add_input
from encircle.ir.dims import INT32_MAX, Atom, Expr
from encircle.ir.folding import holds_symbols
from encircle.ir.operands import spelled_attributes
from encircle.ir.operators import OPERATORS
from encircle.passes.rewriting import reemitted
from encircle.targets.spec.target import Target
from encircle.targets.workarounds.micro import empty_tensors


def compiled_model_sizes(graph: Graph, target: Target) -> None:
    """Compute the sizes that follow from the inputs' sizes on the shapes of empty tensors, which are called rulers.

    LiteRT adds and divides sizes only during a run, but CompiledModel needs the outputs' sizes before it. A ruler
    stands before each operator that needs a size which no tensor has, and that size is read from the ruler's shape.
    """
    given = dims.symbols_in(tuple(x.shape for x in graph.inputs))
    if given and empty_tensors.__name__ not in target.workarounds:
        _Rulers(graph, given).run()


def _needed_sizes(op: Op) -> Iterator[Expr]:
    """Yield the dynamic dimensions that decide the shape of the results. None of them is negative."""
    sizes: list[Dim] = []
    if op.kind == "RANGE":
        sizes = [op.attrs["length"]] if _counts_from_zero(op) else []
    elif holds_symbols(tuple(op.attrs.values())) and "fails_on_purpose" not in op.tags:
        attrs = spelled_attributes(op)
        names = [name for name in OPERATORS[op.kind].operands if isinstance(name, str)]
        sizes = [size for name in names for size in np.array(attrs[name], object).flat]
    return (size for size in sizes if isinstance(size, Expr))


def _counts_from_zero(op: Op) -> bool:
    start, limit, delta = op.inputs
    return (start.scalar, delta.scalar) == (0, 1) and bool(limit.constant) and limit.array.item() == op.attrs["length"]


class _NoRulerError(Exception):
    """A size needs arithmetic that rulers cannot do, so it is left to the run."""


class _Rulers:
    """Emits the rulers of one graph. A dimension is readable if a tensor so far has it."""

    def __init__(self, graph: Graph, given: set[Atom], outer: "tuple[_Rulers, Op] | None" = None) -> None:
        self.b, self.given, self.outer = Builder(graph), given, outer
        self.readable: set[Dim] = set()
        self.rulers: dict[Dim, Value] = {}
        self.clamped: dict[Dim, Dim] = {}
        self.expanded: dict[Atom, Dim] = {}
        self._learn(graph.inputs)

    def run(self) -> None:
        for op in reemitted(self.b.graph):
            self.b.origin = op.origin
            for size in _needed_sizes(op):
                if dims.symbols(size) <= self.given:
                    self._provide(size)
            if op.kind == "WHILE":
                _Rulers(op.graphs[1], self.given, (self, op)).run()
            self._learn(op.outputs)

    def _learn(self, values: Iterable[Value]) -> None:
        self.readable.update(size for value in values for size in value.shape)

    def _provide(self, size: Expr) -> None:
        try:
            length = self._clamp(self._expand(size))
        except _NoRulerError:
            return
        if length != size:
            self.b.emit_all("NAME_SHAPE", self._ruler(length), names=(0, size))
            self.readable.add(size)

    def _expand(self, dim: Dim) -> Dim:
        """Return `dim` as a polynomial of readable dimensions."""
        if dim in self.readable:
            return dim
        return dims.total(dims.product([factor, *map(self._atom, atoms)]) for atoms, factor in dims.terms(dim))

    def _atom(self, atom: Atom) -> Dim:
        if dims.of(atom) in self.readable:
            return dims.of(atom)
        if atom not in self.expanded:
            polynomial = self._call(atom) if atom.arguments else self._from_outside(atom)
            self.expanded[atom] = self._clamp(polynomial) if atom.low >= 0 else polynomial
        return self.expanded[atom]

    def _call(self, atom: Atom) -> Dim:
        arguments = list(map(self._expand, atom.arguments))
        match atom.function:
            case "floordiv":
                return self._floor_divide(atom, *arguments)
            case "max":
                return functools.reduce(self._maximum, arguments)
            case "min":
                return functools.reduce(self._minimum, arguments)
            case "mul":
                return dims.product(arguments)
            case "broadcast":  # Sizes broadcast to the largest, unless one is zero.
                least = functools.reduce(self._minimum, (1, *arguments))
                return self._clamp(functools.reduce(self._maximum, arguments)) * self._clamp(least)
        test, then, otherwise = arguments
        return otherwise + self._clamp(self._minimum(self._clamp(-test), 1)) * (then - otherwise)

    def _maximum(self, one: Dim, other: Dim) -> Dim:
        return one + self._clamp(other - one)

    def _minimum(self, one: Dim, other: Dim) -> Dim:
        return other - self._clamp(other - one)

    def _floor_divide(self, atom: Atom, dividend: Dim, divisor: Dim) -> Dim:
        if not dims.at_least(atom.arguments[1], 0):
            raise _NoRulerError
        stride = self._clamp(self._maximum(1, divisor))  # The stored sizes must pass even where a run would fail.
        above = self._slice(self._clamp(dividend), self._clamp(divisor - 1), stride)
        return above if dims.at_least(atom.arguments[0], 0) else above - self._slice(self._clamp(-dividend), 0, stride)

    def _from_outside(self, symbol: Atom) -> Dim:
        """Hand a loop's body a ruler of one of the model's dimensions."""
        if not self.outer:
            raise _NoRulerError
        rulers, loop = self.outer
        add_input(loop, rulers._ruler(rulers._atom(symbol)))
        self._learn(self.b.graph.inputs[-1:])
        return self.b.graph.inputs[-1].shape[1]

    def _clamp(self, polynomial: Dim) -> Dim:
        """Return max(polynomial, 0) as a number, a readable dimension or a product of such."""
        terms = [dims.product([factor, *map(dims.of, atoms)]) for atoms, factor in dims.terms(polynomial)]
        factors = [factor for _, factor in dims.terms(polynomial)]
        if max(map(abs, factors)) > INT32_MAX:
            raise _NoRulerError
        if polynomial in self.readable or (len(terms) == 1 and factors[0] > 0):
            return polynomial
        if polynomial not in self.clamped:
            added = [term for term, factor in zip(terms, factors, strict=True) if factor > 0]
            taken = dims.total(added) - polynomial
            if added and taken == 0:
                length = self._length(self.b.concat(list(map(self._ruler, added)), 1))
            else:
                length = self._slice(self._clamp(dims.total(added)), self._clamp(taken), 1) if added else 0
            self.clamped[polynomial] = length
        return self.clamped[polynomial]

    def _slice(self, length: Dim, begin: Dim, stride: Dim) -> Dim:
        """Return len(range(begin, length, stride))."""
        if length == 0:
            return 0
        ruler = self._ruler(length)
        return self._length(self.b.emit("STRIDED_SLICE", ruler, begin=(0, begin), end=ruler.shape, strides=(1, stride)))

    def _ruler(self, length: Dim) -> Value:
        if length not in self.rulers:
            self.rulers[length] = self.b.reshape(self.b.constant([], INT32), (0, length))
        return self.rulers[length]

    def _length(self, ruler: Value) -> Dim:
        """Give the length of a new ruler a symbol of its own, since the kernel clamps what the IR would not."""
        ruler.shape = 0, dims.symbol()
        self.rulers[ruler.shape[1]] = ruler
        self._learn([ruler])
        return ruler.shape[1]
