"""Declaring decompositions. They may emit each other's operators, since the search notices a circle."""

import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

from encircle.ir.builder import Builder
from encircle.ir.graph import Op, Value
from encircle.ir.roles import data_types
from encircle.passes.rewriting import Replacement, Rule

Decomposition = Callable[..., Replacement]
"""Takes a builder, the operator's inputs, and its attributes as keywords. Gives None where it does not apply."""
SomeDecomposition = TypeVar("SomeDecomposition", bound=Decomposition)

FLOATS, INTEGERS, SIGNED, BOOLS = "f", "iu", "i", "b"
"""NumPy's letters for kinds of type."""
_DECOMPOSITIONS: dict[str, list[tuple[str, Decomposition]]] = {}


def decomposes(kind: str, of: str = FLOATS + INTEGERS + BOOLS) -> Callable[[SomeDecomposition], SomeDecomposition]:
    def declare(decomposition: SomeDecomposition) -> SomeDecomposition:
        _DECOMPOSITIONS.setdefault(kind, []).append((of, decomposition))
        return decomposition

    return declare


def has_decomposition(kind: str) -> bool:
    return kind in _DECOMPOSITIONS


def decompositions_of(op: Op) -> Iterator[Rule]:
    for kinds_of_type, decomposition in _DECOMPOSITIONS.get(op.kind, ()):
        if data_types(op)[0].kind in kinds_of_type:
            yield functools.partial(_apply, decomposition)


def _apply(decomposition: Decomposition, b: Builder, op: Op) -> Replacement:
    attrs = {name: setting for name, setting in op.attrs.items() if name != "activation"}
    results = decomposition(b, *op.inputs, **attrs)
    if isinstance(results, Value) and results.rank != op.output.rank:
        return b.reshape(results, op.output.shape)
    return results
