"""Lengths that depend on the data: how large each can be, and the tensor that holds it at run time."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import numpy as np

from encircle.errors import unsupported_unless
from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.dims import INT32_MAX, Atom, Dim, Expr
from encircle.ir.dtypes import BOOL, INT32, is_integer
from encircle.ir.graph import Value

Span = tuple[Dim, Dim]
"""The least and the greatest value. They may depend on the sizes of inputs, but never on the data."""
_ANY: Span = (-INT32_MAX, INT32_MAX)
_LONGEST = 1 << 27
"""A bound above this only says that sizes are int32."""
_SEARCH_DEPTH = 8
_KEEPS_VALUES = ("RESHAPE", "STRIDED_SLICE", "GATHER", "REDUCE_MAX")
_PAIRWISE = {"max": "MAXIMUM", "min": "MINIMUM", "floordiv": "FLOOR_DIV", "mul": "MUL"}


class Lengths:
    """A length is counted if it depends on a symbol that was given to `define`. A subgraph starts from its `outer`."""

    def __init__(self, b: Builder, outer: Lengths | None = None) -> None:
        self.b = b
        self._tensors: dict[Dim, Value] = dict(outer._tensors) if outer else {}
        self._spans: dict[Dim, Span] = dict(outer._spans) if outer else {}

    def define(self, symbol: Dim, tensor: Value, span: Span) -> None:
        self._tensors[symbol], self._spans[symbol] = self.b.reshape(tensor, [1]), span

    def limit(self, dim: Dim, most: Dim) -> None:
        """The model fails where `dim` is negative or above `most`, so from here on it is not."""
        if self.is_counted(dim):
            self._spans[dim] = 0, dims.minimum(self.span(dim)[1], most)

    def is_counted(self, setting: object) -> bool:
        """For a dimension, or tuples of them at any depth."""
        if isinstance(setting, tuple):
            return any(map(self.is_counted, setting))
        return isinstance(setting, Expr) and any(dims.of(atom) in self._spans for atom in dims.symbols(setting))

    # Bounds

    def longest(self, dim: Dim) -> Dim:
        if not self.is_counted(dim):
            return dim
        most = dims.maximum(self.span(dim)[1], 0)
        unsupported_unless(not dims.at_least(most, _LONGEST), "the length of its result has no known bound")
        return most

    def span(self, dim: Dim) -> Span:
        if not self.is_counted(dim):
            return dim, dim
        if dim not in self._spans:
            products = [
                functools.reduce(_times, [self.span(factor), *map(self._span_of_atom, monomial)])
                for monomial, factor in dims.terms(dim)
            ]
            return sum(low for low, _ in products), sum(high for _, high in products)
        return self._spans[dim]

    def _span_of_atom(self, atom: Atom) -> Span:
        if (whole := dims.of(atom)) in self._spans or not self.is_counted(whole):
            return self.span(whole)
        spans = [self.span(argument) for argument in atom.arguments]
        match atom.function, atom.arguments:
            case "min", _:
                return _least(spans)
            case "max", _:
                return _greatest(spans)
            case "broadcast", _:
                return _hull(spans)
            case "if_negative", _:
                return _hull(spans[1:])
            case "floordiv", (_, int(divisor)):
                return spans[0][0] // divisor, spans[0][1] // divisor
        return atom.low, atom.high

    def span_of_elements(self, x: Value) -> Span:
        """As far as the last few operators that lead to the integers `x` prove it."""
        return _hull(self._spans_of_parts(x, _SEARCH_DEPTH))

    def _spans_of_parts(self, x: Value, depth: int) -> list[Span]:
        """Each element lies in one of these spans, and each span holds an element."""
        if x.constant and x.constant.small and x.size != 0 and is_integer(x.dtype):
            return [self.span(element) for element in x.array.ravel().tolist()]
        op = x.producer
        if not (op and depth and is_integer(x.dtype) and x.dtype.itemsize >= INT32.itemsize):
            return [(0, 1) if x.dtype == BOOL else _ANY]
        operands = [self._spans_of_parts(value, depth - 1) for value in op.inputs]
        hulls = [_hull(parts) for parts in operands]
        match op.kind:
            case "CONCATENATION" if all(value.is_static for value in op.inputs):
                return [span for parts in operands for span in parts]
            case "CAST":
                return operands[0]
            case "REDUCE_MIN" if x.size == 1:
                return [_least(operands[0])]
            case "MINIMUM" | "MAXIMUM":
                return [(_least if op.kind == "MINIMUM" else _greatest)(hulls)]
            case "SUM":
                return [_times(hulls[0], (0, self.span(op.inputs[0].size)[1]))]
            case "NON_MAX_SUPPRESSION_V4" if x is op.outputs[1]:
                return [(0, self.span(op.attrs["limit"])[1])]
        return [hulls[0] if op.kind in _KEEPS_VALUES else _ANY]

    # At run time

    def tensor(self, dim: Dim) -> Value:
        """`dim` as an int32 vector of one element."""
        if not self.is_counted(dim):
            return self.b.sizes([dim])
        if dim not in self._tensors:
            self._tensors[dim] = self._compute(dim)
        return self._tensors[dim]

    def elements(self, x: Value) -> Value:
        """A constant that holds counted lengths, as a tensor that is computed."""
        sizes = np.ravel(x.array).tolist()
        return self.b.cast(self.b.reshape(self.b.concat([*map(self.tensor, sizes)], 0), x.shape), x.dtype)

    def _compute(self, dim: Dim) -> Value:
        b = self.b
        if not (isinstance(dim, Expr) and dim.atom):
            terms = []
            for monomial, factor in dims.terms(dim):
                parts: list[Dim] = [*map(dims.of, monomial), *([] if factor == 1 and monomial else [factor])]
                terms.append(functools.reduce(b.mul, map(self.tensor, parts)))
            return functools.reduce(b.add, terms)
        arguments = [self.tensor(argument) for argument in dim.atom.arguments]
        if dim.atom.function == "if_negative":
            return b.select(b.less(arguments[0], 0), *arguments[1:])
        if dim.atom.function == "broadcast":
            return functools.reduce(lambda one, other: b.select(b.equal(one, 1), other, one), arguments)
        return functools.reduce(functools.partial(b.binary, _PAIRWISE[dim.atom.function]), arguments)


def _least(spans: Iterable[Span]) -> Span:
    lows, highs = zip(*spans, strict=True)
    return functools.reduce(dims.minimum, lows), functools.reduce(dims.minimum, highs)


def _greatest(spans: Iterable[Span]) -> Span:
    lows, highs = zip(*spans, strict=True)
    return functools.reduce(dims.maximum, lows), functools.reduce(dims.maximum, highs)


def _hull(spans: list[Span]) -> Span:
    return _least(spans)[0], _greatest(spans)[1]


def _times(one: Span, other: Span) -> Span:
    return _hull([(x * y, x * y) for x in one for y in other])
