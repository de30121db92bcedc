"""Registers the decompositions. They may emit each other's operators, since the search notices a cycle."""

import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

from encircle.ir import Builder, Op, Value
from encircle.ir.roles import data_types
from encircle.passes.rewriting import Replacement, Rule

Decomposition = Callable[..., Replacement]
"""It takes a builder, the operator's inputs, and its attributes as keywords. It returns None if it does not apply."""
SomeDecomposition = TypeVar("SomeDecomposition", bound=Decomposition)

FLOATS, INTEGERS, SIGNED, BOOLS = "f", "iu", "i", "b"
"""These are NumPy's letters for kinds of type."""
_DECOMPOSITIONS: dict[str, list[tuple[str, Decomposition]]] = {}


def decomposes(kind: str, of: str = FLOATS + INTEGERS + BOOLS) -> Callable[[SomeDecomposition], SomeDecomposition]:
    """Register a decomposition of the operator `kind`, for the kinds of type in `of`."""

    def declare(decomposition: SomeDecomposition) -> SomeDecomposition:
        _DECOMPOSITIONS.setdefault(kind, []).append((of, decomposition))
        return decomposition

    return declare


def has_decomposition(kind: str) -> bool:
    return kind in _DECOMPOSITIONS


def decompositions_of(op: Op) -> Iterator[Rule]:
    """Yield the decompositions of `op` as rules, in the order of registration. They ignore a fused activation."""
    for kinds_of_type, decomposition in _DECOMPOSITIONS.get(op.kind, ()):
        if data_types(op)[0].kind in kinds_of_type:
            yield functools.partial(_apply, decomposition)


def unfused(b: Builder, op: Op) -> Value:
    """Emit the fused activation of `op` as an operator of its own."""
    return b.emit(op.attrs["activation"], b.emit(op.kind, *op.inputs, **_without_activation(op)))


def _without_activation(op: Op) -> dict[str, object]:
    return {name: attribute for name, attribute in op.attrs.items() if name != "activation"}


def _apply(decomposition: Decomposition, b: Builder, op: Op) -> Replacement:
    results = decomposition(b, *op.inputs, **_without_activation(op))
    if isinstance(results, Value) and results.rank != op.output.rank:
        return b.reshape(results, op.output.shape)
    return results
