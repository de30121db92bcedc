"""Turns the dynamic dimensions in attributes and constants into operators that compute them at run time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from encircle.errors import needs_fixed_sizes
from encircle.ir import INT32, Array, Builder, Dim, DType, Graph, Op, Shape, Value, dims
from encircle.ir.control_flow import add_input
from encircle.ir.dims import INT32_MAX, Atom, Expr
from encircle.ir.folding import holds_symbols
from encircle.ir.operands import spelled_attributes
from encircle.ir.operators import OPERATORS

_KINDS = {"floordiv": "FLOOR_DIV", "min": "MINIMUM", "mul": "MUL"}


def drop_unused_sizes(graph: Graph) -> None:
    """Drop the operators that only give a size which nothing needs any more, such as the count of a NonZero."""
    if all(op.outputs for op in graph.ops):
        return
    needed = set(_symbols_of(graph.sink))
    for op in reversed(graph.ops):
        if not op.outputs and not op.erased and needed.isdisjoint(_symbols_in(op.attrs["names"])):
            op.erase()
        if not op.erased:
            needed.update(_symbols_of(op))
    graph.prune()


def _symbols_of(op: Op) -> Iterator[Atom]:
    yield from _symbols_in(tuple(op.attrs.values()))
    for x in (*op.inputs, *op.outputs):
        yield from _symbols_in(tuple(x.array.flat) if x.constant and x.constant.symbolic else x.shape)
    for inner in (inner for graph in op.graphs for inner in (*graph.ops, graph.sink)):
        yield from _symbols_of(inner)


def _symbols_in(attribute: object) -> Iterator[Atom]:
    if isinstance(attribute, Expr):
        yield from dims.symbols(attribute)
    elif isinstance(attribute, tuple):
        for item in attribute:
            yield from _symbols_in(item)


def compute_sizes(graph: Graph) -> None:
    """Emit the operators that compute the dynamic dimensions in attributes and constants.

    This runs after the graph is fitted to its target, so it keeps to int32 operators that every target with dynamic
    dimensions has: SHAPE, STRIDED_SLICE, GATHER, CONCATENATION, RESHAPE, CAST, ADD, SUB, MUL, FLOOR_DIV and MINIMUM.
    """
    _Sizes(graph).run()


class _Source(NamedTuple):
    """Says that the shape of a tensor, or else its elements, are the dimensions `names`."""

    value: Value
    names: Shape
    is_shape: bool


class _Sizes:
    """Emits sizes as int32 vectors. Each is read from the first tensor that has it, and computed only if none has.

    A subgraph gets the symbols that it cannot read as further inputs.
    """

    def __init__(self, graph: Graph, outer: tuple[_Sizes, Op] | None = None) -> None:
        self.b, self.outer = Builder(graph), outer
        self.positions: dict[Dim, tuple[_Source, int]] = {}
        self.wholes: dict[Shape, _Source] = {}
        self.known: dict[Hashable, Value] = {}
        self.measures: dict[Op | None, list[Op]] = {}
        """Each SHAPE goes right after the producer of its input, so that it keeps no tensor in memory."""
        # A loop's condition reads as few inputs as it can, since each may be copied at every step.
        if not (outer and outer[1].kind == "WHILE" and graph is outer[1].graphs[0]):
            for value in graph.inputs:
                self._learn(_Source(value, value.shape, True))

    def run(self) -> None:
        graph = self.b.graph
        ops, graph.ops = graph.ops, []
        for op in ops:
            if not op.outputs:
                self._learn(_Source(op.inputs[0], op.attrs["names"], op.kind == "NAME_SHAPE"))
                continue
            self.b.origin = op.origin
            self._settle(op)
            for inner in op.graphs:
                _Sizes(inner, (self, op)).run()
            graph.ops.append(op)
            for value in op.outputs:
                self._learn(_Source(value, value.shape, True))
        self._compute_inputs(graph.sink)
        graph.ops[:0] = self.measures.get(None, ())
        for op in graph.sweep():
            graph.ops += self.measures.get(op, ())
        for op in ops:
            if not op.outputs:
                op.erase()
        graph.prune()

    def _learn(self, source: _Source) -> None:
        if not dims.is_static(source.names):
            self.wholes.setdefault(source.names, source)
            for position, name in enumerate(source.names):
                if isinstance(name, Expr):
                    self.positions.setdefault(name, (source, position))

    def _settle(self, op: Op) -> None:
        self._compute_inputs(op)
        if not holds_symbols(tuple(op.attrs.values())):
            return
        attrs = spelled_attributes(op)
        names = [name for name in OPERATORS[op.kind].operands if isinstance(name, str)]
        op.computed = tuple(name for name in names if holds_symbols(attrs[name]))
        op.set_inputs([*op.inputs, *(self._tensor(np.array(attrs[name], object), INT32) for name in op.computed)])

    def _compute_inputs(self, op: Op) -> None:
        inputs, taken = {value: value for value in op.inputs}, set(op.inputs)
        for value in inputs:
            if value.constant and value.constant.symbolic:
                computed = self._tensor(value.array, value.dtype)
                if op.kind == "RETURN" and (computed in taken or not computed.producer):
                    computed = self.b.emit("RESHAPE", computed, shape=computed.shape)  # Each output has its own tensor.
                inputs[value] = computed
                taken.add(computed)
        op.set_inputs([inputs[value] for value in op.inputs])

    def _tensor(self, sizes: Array, dtype: DType) -> Value:
        flat = tuple(sizes.flat)
        key = flat, sizes.shape, dtype
        if key not in self.known:
            self.known[key] = self.b.cast(self._shaped(flat, sizes.shape), dtype)
        return self.known[key]

    def _shaped(self, sizes: Shape, shape: Shape) -> Value:
        if (source := self.wholes.get(sizes)) and not source.is_shape and source.value.shape == shape:
            return source.value
        if shape:
            return self.b.reshape(self._vector(sizes), shape)
        # One GATHER gives a scalar, where a slice would need a RESHAPE too.
        if sizes[0] in self.positions:
            source, position = self.positions[sizes[0]]
            return self.b.gather(self._read(source), position, 0)
        return self.b.gather(self._vector(sizes), 0, 0)

    def _vector(self, sizes: Shape) -> Value:
        if sizes not in self.known:
            self.known[sizes] = self._assemble(sizes)
        return self.known[sizes]

    def _assemble(self, sizes: Shape) -> Value:
        if dims.is_static(sizes):
            if max(map(abs, np.array(sizes, object))) > INT32_MAX:
                raise needs_fixed_sizes("arithmetic on sizes leaves int32", self.b.origin)
            return self.b.sizes(sizes)
        if len(sizes) > 1 and sizes in self.wholes:
            return self._read(self.wholes[sizes])
        runs, start = [], 0
        while start < len(sizes):
            runs.append(sizes[start : start + self._run_length(sizes, start)])
            start += len(runs[-1])
        if len(runs) > 1:
            return self.b.concat([self._vector(run) for run in runs], 0)
        if sizes[0] in self.positions:
            source, position = self.positions[sizes[0]]
            return self.b.slice(self._read(source), 0, position, position + len(sizes))
        [dim] = sizes
        if isinstance(dim, Expr) and dim.atom and not dim.atom.arguments:
            return self._from_outside(dim)
        return emit_dim(self.b, dim, self._size)

    def _run_length(self, sizes: Shape, start: int) -> int:
        """Count the `sizes` from `start` on that are all static, or are dynamic and lie side by side in one source."""
        end = start + 1
        if not isinstance(sizes[start], Expr):
            while end < len(sizes) and not isinstance(sizes[end], Expr):
                end += 1
        elif sizes[start] in self.positions:
            source, position = self.positions[sizes[start]]
            for name in source.names[position + 1 :]:
                if not isinstance(name, Expr) or sizes[end : end + 1] != (name,):
                    break
                end += 1
        return end - start

    def _read(self, source: _Source) -> Value:
        if source not in self.known:
            if source.is_shape:
                self.known[source] = self.b.emit("SHAPE", source.value)
                if self.known[source].producer:
                    self.measures.setdefault(source.value.producer, []).append(self.b.graph.ops.pop())
            else:
                self.known[source] = self.b.reshape(source.value, [len(source.names)])
        return self.known[source]

    def _size(self, dim: Dim) -> Value:
        return self._vector((dim,))

    def _from_outside(self, symbol: Expr) -> Value:
        assert self.outer, "every symbol is named before it is used"
        sizes, op = self.outer
        add_input(op, sizes._size(symbol))
        return self.b.graph.inputs[-1]


def emit_dim(b: Builder, dim: Dim, tensor_of: Callable[[Dim], Value], *, may_compare: bool = False) -> Value:
    """Emit the outermost operation of `dim`, on the int32 vectors that `tensor_of` gives for its parts.

    Unless it `may_compare`, it does without MAXIMUM, comparisons and SELECT_V2, which a target may lack for int32.
    """
    atom = dim.atom if isinstance(dim, Expr) else None
    if atom is None:
        return _emit_polynomial(b, dim, tensor_of)
    arguments = [tensor_of(argument) for argument in atom.arguments]
    if atom.function != "if_negative":
        return functools.reduce(functools.partial(_emit_pair, b, atom.function, may_compare), arguments)
    test, then, otherwise = arguments
    if may_compare:
        return b.select(b.less(test, 0), then, otherwise)
    is_negative = b.minimum(b.sub(0, b.minimum(test, 0)), 1)
    return b.add(otherwise, b.mul(is_negative, b.sub(then, otherwise)))


def _emit_polynomial(b: Builder, dim: Dim, tensor_of: Callable[[Dim], Value]) -> Value:
    """Emit a sum of products. Positive terms come first, so that the negative ones can be subtracted."""
    total = None
    for monomial, factor in sorted(dims.terms(dim), key=lambda term: term[1] < 0):
        scale = factor if total is None else abs(factor)
        factors: list[Dim] = list(map(dims.of, monomial))
        if scale != 1 or not factors:
            factors.append(scale)
        term = functools.reduce(b.mul, map(tensor_of, factors))
        total = term if total is None else b.binary("SUB" if factor < 0 else "ADD", total, term)
    assert total
    return total


def _emit_pair(b: Builder, function: str, may_compare: bool, one: Value, other: Value) -> Value:
    if function in _KINDS:
        return b.binary(_KINDS[function], one, other)
    if may_compare:
        return b.maximum(one, other) if function == "max" else b.select(b.equal(one, 1), other, one)
    least = b.minimum(one, other)
    most = b.sub(other if one.scalar == 0 else b.add(one, other), least)
    # Sizes broadcast to the larger, unless one is zero.
    return b.mul(most, b.minimum(least, 1)) if function == "broadcast" else most
