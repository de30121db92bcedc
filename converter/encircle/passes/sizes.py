"""The last pass: open dimensions in settings and constants become operators that compute them at run time."""

import functools

import numpy as np

from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.dims import Atom, Dim, Expr
from encircle.ir.dtypes import INT32, Array
from encircle.ir.folding import holds_symbols
from encircle.ir.graph import Graph, Op, Value
from encircle.ir.operators import OPERATORS


def compute_sizes(graph: Graph) -> None:
    _Sizes(graph).run()


class _Sizes:
    """Sizes are int32 vectors of one element. A subgraph gets those that it cannot measure as further inputs."""

    def __init__(self, graph: Graph, outer: "tuple[_Sizes, Op] | None" = None) -> None:
        self.b, self.outer = Builder(graph), outer
        self.sources: dict[Atom, tuple[str, Value, int]] = {}
        self.known: dict[Dim | Atom, Value] = {}
        self.vectors: dict[tuple[str, Value], Value] = {}
        for value in graph.inputs:
            self._learn("NAME_SHAPE", value, value.shape)

    def run(self) -> None:
        graph = self.b.graph
        ops, graph.ops = graph.ops, []
        for op in ops:
            if op.kind in ("NAME_SHAPE", "NAME_VALUES"):
                self._learn(op.kind, op.inputs[0], op.attrs["names"])
                continue
            self.b.origin = op.origin
            self._settle(op)
            for inner in op.graphs:
                _Sizes(inner, (self, op)).run()
            graph.ops.append(op)
        self._compute_inputs(graph.sink)
        for op in ops:
            if not op.outputs:
                op.erase()
        graph.prune()

    def _learn(self, kind: str, value: Value, names: dims.Shape) -> None:
        for place, name in enumerate(names):
            if isinstance(name, Expr) and name.atom:
                self.sources.setdefault(name.atom, (kind, value, place))

    def _settle(self, op: Op) -> None:
        self._compute_inputs(op)
        if not holds_symbols(tuple(op.attrs.values())):
            return
        _spell_with_constants(op)
        names = [
            name for name in OPERATORS[op.kind].operands if isinstance(name, str) and holds_symbols(op.attrs[name])
        ]
        op.set_inputs([*op.inputs, *(self._tensor(np.array(op.attrs[name], object)) for name in names)])
        op.computed = tuple(names)

    def _compute_inputs(self, op: Op) -> None:
        for value in op.inputs:
            if value.constant and value.constant.symbolic:
                computed = self.b.cast(self._tensor(value.array), value.dtype)
                if op.kind == "RETURN" and computed in op.inputs:  # each output has a tensor of its own
                    computed = self.b.emit("RESHAPE", computed, shape=computed.shape)
                op.set_inputs([computed if other is value else other for other in op.inputs])

    def _tensor(self, sizes: Array) -> Value:
        return self.b.reshape(self.b.concat([self._size(dim) for dim in sizes.flat], 0), sizes.shape)

    def _size(self, dim: Dim) -> Value:
        if not isinstance(dim, Expr):
            return self.b.sizes([dim])
        if dim not in self.known:
            products = [
                [*map(self._atom, monomial), *([] if factor == 1 and monomial else [self._size(factor)])]
                for monomial, factor in dim.terms
            ]
            self.known[dim] = functools.reduce(self.b.add, [functools.reduce(self.b.mul, part) for part in products])
        return self.known[dim]

    def _atom(self, atom: Atom) -> Value:
        if atom not in self.known:
            if atom in self.sources:
                self.known[atom] = self._read(*self.sources[atom])
            elif atom.function == "if_negative":
                test, then, otherwise = map(self._size, atom.arguments)
                sign = self.b.minimum(self.b.maximum(test, -1), 0)
                self.known[atom] = self.b.add(otherwise, self.b.mul(sign, self.b.sub(otherwise, then)))
            elif atom.arguments:
                self.known[atom] = functools.reduce(self._function(atom.function), map(self._size, atom.arguments))
            else:
                self.known[atom] = self._from_outside(atom)
        return self.known[atom]

    def _function(self, name: str) -> "functools.partial[Value]":
        if name == "broadcast":
            return functools.partial(_broadcast, self.b)
        return functools.partial(self.b.binary, {"floordiv": "FLOOR_DIV", "max": "MAXIMUM", "min": "MINIMUM"}[name])

    def _read(self, kind: str, value: Value, place: int) -> Value:
        if (kind, value) not in self.vectors:
            vector = self.b.emit("SHAPE", value) if kind == "NAME_SHAPE" else self.b.reshape(value, [value.size])
            self.vectors[kind, value] = vector
        return self.b.slice(self.vectors[kind, value], 0, place, place + 1)

    def _from_outside(self, atom: Atom) -> Value:
        assert self.outer, "every symbol is named before it is used"
        sizes, op = self.outer
        op.set_inputs([*op.inputs, sizes._atom(atom)])
        for graph in op.graphs:
            graph.add_input(INT32, (1,))
        if op.kind == "WHILE":
            body = op.graphs[1]
            body.sink.set_inputs([*body.outputs, body.inputs[-1]])
            op.outputs.append(Value(INT32, (1,), sizes.b.graph, op))
        return self.b.graph.inputs[-1]


def _broadcast(b: Builder, one: Value, other: Value) -> Value:
    """The larger, unless one is zero."""
    return b.mul(b.maximum(one, other), b.minimum(b.minimum(one, other), 1))


def _spell_with_constants(op: Op) -> None:
    """Use TFLite's own ways to say "the rest" and "to the end", which need no operators."""
    if op.kind == "RESHAPE":
        shape = op.attrs["shape"]
        if sum(isinstance(size, Expr) for size in shape) == 1 and 0 not in shape:
            op.attrs["shape"] = tuple(-1 if isinstance(size, Expr) else size for size in shape)
    elif op.kind == "STRIDED_SLICE":
        ends = zip(op.attrs["end"], op.inputs[0].shape, strict=True)
        op.attrs["end"] = tuple(dims.INT32_MAX if isinstance(end, Expr) and end == size else end for end, size in ends)
