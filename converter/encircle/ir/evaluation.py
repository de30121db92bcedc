"""The number that a dimension is at given sizes of its symbols."""

from collections.abc import Callable

from encircle.ir import dims
from encircle.ir.dims import INT32_MAX, Atom, Dim

_FUNCTIONS: dict[str, Callable[..., int]] = {
    "broadcast": lambda *sizes: max(sizes) if min(sizes) else 0,
    "floordiv": lambda a, b: a // b if b else 0,
    "if_negative": lambda test, then, otherwise: then if test < 0 else otherwise,
    "max": max,
    "min": min,
    "mul": lambda a, b: a * b,
}


def evaluate(dim: Dim, known: dict[Atom, int | None]) -> int | None:
    """None if it depends on a symbol that is not `known`. The atoms that it works out are added to those."""
    if (size := _total(dim, known.get)) is not None:
        return size
    pending = [atom for atom in dims.atoms(dim) if atom not in known]
    while pending:  # not by recursion, since a deep network nests its sizes as deeply
        atom = pending[-1]
        if missing := [inner for part in atom.arguments for inner in dims.atoms(part) if inner not in known]:
            pending += missing
            continue
        arguments = [_total(part, known.get) for part in pending.pop().arguments]
        known[atom] = _FUNCTIONS[atom.function](*arguments) if arguments and None not in arguments else None
    return _total(dim, known.get)


def stored_size(dim: Dim) -> int:
    """What a file states for `dim`. An open size is 1 unless a larger one was chosen."""
    if isinstance(dim, int):
        return dim
    size = _total(dim, lambda atom: atom.stored)
    return size if size and 0 < size <= INT32_MAX else 1


def _total(dim: Dim, size_of: Callable[[Atom], int | None]) -> int | None:
    total = 0
    for monomial, factor in dims.terms(dim):
        for atom in monomial:
            if (size := size_of(atom)) is None:
                return None
            factor *= size
        total += factor
    return total
