"""Chooses the sizes that a file stores for its dynamic dimensions: the smallest at which every operator fits.

An app may allocate a model before it resizes it, and that fails if a window is larger than the stored image. Sizes
start at 1, and those of an operator that does not fit are raised until its shape rule accepts them.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from encircle.errors import ConversionError
from encircle.ir import Dim, Graph, Op, Value, dims
from encircle.ir.dims import Atom, Expr, evaluate
from encircle.ir.operators import OPERATORS

Sizes = dict[Atom, int]
_ROUNDS = 8
"""Raising a size for one operator may break an earlier one, so there are several rounds."""
_TRIALS = 20_000
"""After this many trials, a model that fits at no small size keeps the sizes that it has reached."""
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
    """Yield the operators that must fit. Branches are left out, since each may be meant for other sizes."""
    for op in graph.ops:
        yield op
        if op.kind == "WHILE":
            yield from _prepared_ops(op.graphs[1])


class _Search:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes, self.trials = sizes, _TRIALS
        self.known: dict[Atom, int | None] = dict(sizes)
        """This also holds the sizes that have been computed from the chosen ones."""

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
        """Find the lowest size of `atom` that fits, by bisection between the one that it had and that in `sizes`."""
        low, high = self.sizes[atom], sizes[atom]
        if low == high or self._tries(op, sizes | {atom: low}):
            return low
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self._tries(op, sizes | {atom: middle}) else (middle, high)
        return high


def _candidates(start: Sizes, seen: Sequence[int]) -> Iterator[Sizes]:
    """Yield the sizes that the operator's tensors have, since one must often equal another, and then larger ones."""
    choices = [[size, *(other for other in seen if other > size)] for size in start.values()]
    for choice in itertools.islice(itertools.product(*choices), 256):
        yield dict(zip(start, choice, strict=True))
    for rise in _RISES:
        yield from (start | {atom: size + rise} for atom, size in start.items())
        yield {atom: size + rise for atom, size in start.items()}


def _fits(op: Op, known: dict[Atom, int | None]) -> bool:
    """Return whether `op` accepts the `known` sizes. Sizes that depend on the data fit, as they are allocated later."""

    def number(attribute: Any) -> Any:
        if isinstance(attribute, tuple):
            return tuple([part if isinstance(part, int) else number(part) for part in attribute])
        if isinstance(attribute, Expr) and (attribute := evaluate(attribute, known)) is None:
            raise LookupError
        return attribute

    if all(value.is_static for value in (*op.inputs, *op.outputs)):
        return True
    try:
        inputs = [Value(value.dtype, number(value.shape)) for value in op.inputs]
        attrs = {name: number(attribute) for name, attribute in op.attrs.items()}
        sizes = [size for value in op.outputs for size in number(value.shape)]
    except LookupError:
        return True
    try:
        OPERATORS[op.kind].infer(*inputs, **attrs)
    except (ConversionError, ZeroDivisionError):
        return False
    return min(sizes, default=0) >= 0
