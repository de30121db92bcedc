"""Tells the lengths that depend on the data from those that do not, and gives each of the former a bound."""

from __future__ import annotations

from collections.abc import Collection

from encircle.analysis.intervals import Span, Spans
from encircle.errors import Cure, UnsupportedError
from encircle.ir import Builder, Dim, Graph, Value, dims
from encircle.ir.dims import INT32_MAX, Atom, symbols_in
from encircle.ir.operators import OPERATORS
from encircle.passes.dynamic_dimensions import emit_dim

NAMING = ("NAME_SHAPE", "NAME_VALUES")
_EXAMPLE_LENGTH = 100
"""`check` tries its advice with this bound, and says that it is an example."""
MAX_LENGTH_HINT = Cure("give it one with --max-length", max_length=_EXAMPLE_LENGTH)
_LONGEST = 1 << 27
"""A bound above this only says that sizes are int32."""


def known_symbols(graph: Graph) -> set[Atom]:
    """Return the symbols that follow from the sizes of the inputs, even through floats as in a Resize."""
    known = symbols_in(tuple(x.shape for x in graph.inputs))
    from_sizes: set[Value] = set()
    for op in graph.ops:
        is_opaque = op.graphs or op.kind == "WHERE" or OPERATORS[op.kind].random
        if is_opaque or not all(x.constant or x in from_sizes for x in op.inputs):
            continue
        named = symbols_in(tuple(op.attrs.values()))
        read = symbols_in(tuple(tuple(x.array.flat) for x in op.inputs if x.constant and x.constant.symbolic))
        if op.kind in NAMING and read <= known:
            known |= named
        elif read | named <= known:
            from_sizes.update(op.outputs)
    return known


def _root_of(dim: Dim) -> tuple[Dim, int, int]:
    """Write `dim` as `root * factor + offset`, with a positive factor."""
    varying = [(monomial, factor) for monomial, factor in dims.terms(dim) if monomial]
    if len(varying) != 1 or len(varying[0][0]) != 1 or varying[0][1] < 0:
        return dim, 1, 0
    [((atom,), factor)] = varying
    return dims.of(atom), factor, dict(dims.terms(dim)).get((), 0)


class Lengths(Spans):
    """Knows the bounds of the counted lengths, and the tensors that hold them at run time.

    A length that the model does not bound gets `max_length`. Its tensor still holds the true length, and one above
    the bound is a failure of the builder.
    """

    def __init__(self, b: Builder, max_length: int | None, outer: Lengths | None = None) -> None:
        super().__init__(outer)
        self.b, self.max_length = b, max_length
        self._tensors: dict[Dim, Value] = dict(outer._tensors) if outer else {}
        self._overflows: dict[Dim, tuple[int, Value]] = {}
        """This maps what `max_length` has bounded to its bound, and to the failure if it passes that."""

    def define(self, symbol: Dim, tensor: Value, span: Span) -> None:
        self._tensors[symbol] = self.b.reshape(tensor, [1])
        self.assume(symbol, span)

    def longest(self, dim: Dim) -> Dim:
        """Return the largest size that `dim` can have, which is its size in a padded tensor."""
        if not self.is_counted(dim):
            return dim
        if dims.at_least(self.span(dim)[1], _LONGEST):
            self._apply_max_length(dim)
        return dims.maximum(self.span(dim)[1], 0)

    def _apply_max_length(self, dim: Dim) -> None:
        if self.max_length is None:
            cause = "the length of its result has no known bound for --pad-outputs"
            raise UnsupportedError(cause, hint=MAX_LENGTH_HINT)
        root, factor, offset = _root_of(dim)
        most = (self.max_length - offset) // factor
        self._overflows[root] = most, self.fail_above(root, most)
        self.assume(root, (-(offset // factor), most))

    def fail_above(self, dim: Dim, most: Dim) -> Value:
        """Make the run fail if `dim` is greater than `most`, and return that condition."""
        condition = self.b.reshape(self.b.less(self.tensor(most), self.tensor(dim)), ())
        self.b.failures[condition] = self.b.origin
        return condition

    def leave_overflows_to(self, counts: Collection[Dim]) -> set[Dim]:
        """Drop each failure that one of `counts` always shows by passing its own bound, and return those counts."""
        telling = set()
        for root, (most, condition) in self._overflows.items():
            beyond = Spans(self)
            beyond.assume(root, (most + 1, INT32_MAX))
            if shown := {count for count in counts if dims.at_least(beyond.span(count)[0], self.longest(count) + 1)}:
                del self.b.failures[condition]
                telling |= shown
        return telling

    def tensor(self, dim: Dim) -> Value:
        """Return `dim` as an int32 vector of one element."""
        if not self.is_counted(dim):
            return self.b.sizes([dim])
        if dim not in self._tensors:
            self._tensors[dim] = emit_dim(self.b, dim, self.tensor, may_compare=True)
        return self._tensors[dim]

    def elements(self, x: Value) -> Value:
        """Compute at run time a constant that holds counted lengths."""
        sizes = x.array.ravel().tolist()
        return self.b.cast(self.b.reshape(self.b.concat([*map(self.tensor, sizes)], 0), x.shape), x.dtype)
