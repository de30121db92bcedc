"""Chooses the sizes that a file stores for its open dimensions: the smallest at which every operator fits.

An app may allocate a model before it resizes it, and that fails if a window is larger than the stored image. Sizes
start at 1, and those of an operator that does not fit are raised until its shape rule accepts them.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from encircle.errors import ConversionError
from encircle.ir import dims
from encircle.ir.dims import Atom, Dim, Expr, evaluate
from encircle.ir.graph import Graph, Op, Value
from encircle.ir.operators import OPERATORS

Sizes = dict[Atom, int]
_ROUNDS = 8
"""To raise a size for one operator may unsettle an earlier one."""
_TRIALS = 20_000
"""Beyond this many, a model that fits at no small size keeps those that it has reached."""
_RISES = sorted({step * 4**power for power in range(8) for step in range(1, 17)})


def choose_stored_sizes(graph: Graph) -> None:
    sizes = {atom: 1 for value in graph.inputs for size in value.shape for atom in dims.symbols(size)}
    if not sizes:
        return
    search = _Search(sizes)
    ops = [op for op in _prepared_ops(graph) if op.outputs and not op.graphs]
    for _ in range(_ROUNDS):
        if not sum(map(search.settle, ops)):
            break
    for value in itertools.chain(graph.inputs, *(op.outputs for op in graph.all_ops())):
        for size in value.shape:
            if isinstance(size, Expr) and search.evaluate(size) is not None:
                for atom in dims.atoms(size):
                    atom.stored = search.known[atom]


def _prepared_ops(graph: Graph) -> Iterator[Op]:
    """A branch is left out, since it may be meant for other sizes than its twin."""
    for op in graph.ops:
        yield op
        if op.kind == "WHILE":
            yield from _prepared_ops(op.graphs[1])


class _Search:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes, self.trials = sizes, _TRIALS
        self.known: dict[Atom, int | None] = dict(sizes)
        """Also the sizes that have been computed from those."""

    def evaluate(self, size: Dim) -> int | None:
        return evaluate(size, self.known)

    def settle(self, op: Op) -> bool:
        """Raise the sizes that `op` needs, and say whether any has changed."""
        if _fits(op, self.known) or self.trials <= 0:
            return False
        shapes = [size for value in (*op.inputs, *op.outputs) for size in value.shape]
        start = {
            atom: self.sizes[atom] for atom in sorted(set().union(*map(dims.symbols, shapes))) if atom in self.sizes
        }
        seen = sorted({size for size in map(self.evaluate, shapes) if size})
        found = next(filter(functools.partial(self._tries, op), _candidates(start, seen)), None)
        if found is None:
            return False
        for atom in start:
            found[atom] = self._lowest(op, found, atom)
        self.sizes |= found
        self.known = dict(self.sizes)
        return True

    def _tries(self, op: Op, sizes: Sizes) -> bool:
        self.trials -= 1
        return self.trials > 0 and _fits(op, dict(sizes))

    def _lowest(self, op: Op, sizes: Sizes, atom: Atom) -> int:
        """By bisection between the size that it had and one that fits."""
        low, high = self.sizes[atom], sizes[atom]
        if low == high or self._tries(op, sizes | {atom: low}):
            return low
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self._tries(op, sizes | {atom: middle}) else (middle, high)
        return high


def _candidates(start: Sizes, seen: Sequence[int]) -> Iterator[Sizes]:
    """Sizes that the operator's tensors have, since one must often equal another, then ever larger ones."""
    choices = [[size, *(other for other in seen if other > size)] for size in start.values()]
    for choice in itertools.islice(itertools.product(*choices), 256):
        yield dict(zip(start, choice, strict=True))
    for rise in _RISES:
        yield from (start | {atom: size + rise} for atom, size in start.items())
        yield {atom: size + rise for atom, size in start.items()}


def _fits(op: Op, known: dict[Atom, int | None]) -> bool:
    """True also if the sizes depend on the data, since nothing is allocated for those in advance."""

    def number(setting: Any) -> Any:
        if isinstance(setting, tuple):
            return tuple([part if isinstance(part, int) else number(part) for part in setting])
        if isinstance(setting, Expr) and (setting := evaluate(setting, known)) is None:
            raise LookupError
        return setting

    if all(value.is_static for value in (*op.inputs, *op.outputs)):
        return True
    try:
        inputs = [Value(value.dtype, number(value.shape)) for value in op.inputs]
        settings = {name: number(setting) for name, setting in op.attrs.items()}
        sizes = [size for value in op.outputs for size in number(value.shape)]
    except LookupError:
        return True
    try:
        OPERATORS[op.kind].infer(*inputs, **settings)
    except (ConversionError, ZeroDivisionError):
        return False
    return min(sizes, default=0) >= 0
