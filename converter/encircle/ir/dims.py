"""Does arithmetic on dimensions, which are ints or canonical polynomials over sizes known only at run time.

Equal expressions are equal sizes. Unequal expressions may be equal sizes too, so use `differ`, not `!=`, as a proof.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

INT32_MAX = 2**31 - 1
_PROOF_DEPTH = 4
_LARGEST_PRODUCT = 256
"""A product that would hold more atoms is not multiplied out, so that expressions cannot grow exponentially."""
_LARGEST_BROADCAST = 64
"""A broadcast of more sizes is nested, not listed flat, so that a sum of many inputs takes linear time."""
_FUNCTIONS: dict[str, Callable[..., int]] = {
    "broadcast": lambda *sizes: max(sizes) if min(sizes) else 0,
    "floordiv": lambda a, b: a // b if b else 0,
    "if_negative": lambda test, then, otherwise: then if test < 0 else otherwise,
    "max": max,
    "min": min,
    "mul": lambda a, b: a * b,
}
_ages = itertools.count()


class Atom:
    """Stands for a symbol, or for a call of `function` on `arguments`. Equal atoms are the same object."""

    __slots__ = ("age", "arguments", "derived", "function", "high", "low", "name", "stored")

    def __init__(self, function: str, arguments: Shape, low: int, high: int) -> None:
        self.function, self.arguments, self.low, self.high = function, arguments, low, high
        self.age = next(_ages)
        self.derived: dict[tuple[str, Shape], Atom] = {}
        self.name = ""
        """The ONNX model calls it so. The name is only for people, as equal names prove nothing."""
        self.stored: int | None = None
        """The file states this size for it, once that is chosen."""

    def __lt__(self, other: Atom) -> bool:
        return self.age < other.age

    def __repr__(self) -> str:
        return f"{self.function}{self.arguments or self.age}"


class Expr:
    """Holds a sum of products of atoms, leading term first. It is never constant, as arithmetic gives an int then."""

    __slots__ = ("terms",)

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms

    @property
    def atom(self) -> Atom | None:
        """This is the atom, if the expression is a single atom and nothing else."""
        (monomial, factor), *rest = self.terms
        return monomial[0] if len(monomial) == 1 and factor == 1 and not rest else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.terms)

    def __add__(self, other: Dim) -> Dim:
        if isinstance(other, Expr):
            return _sum(self.terms + other.terms)
        monomial, factor = self.terms[-1]  # A constant term comes last.
        rest, number = (self.terms, int(other)) if monomial else (self.terms[:-1], factor + int(other))
        return Expr((*rest, ((), number)) if number else rest)

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, Expr):  # A number keeps the order of the terms.
            if (number := int(other)) == 1:
                return self
            return Expr(tuple([(monomial, factor * number) for monomial, factor in self.terms])) if number else 0
        if len(atoms(self)) * len(atoms(other)) > _LARGEST_PRODUCT:
            low = 0 if at_least(self, 0) and at_least(other, 0) else -INT32_MAX
            return _call("mul", _unordered([self, other]), low, INT32_MAX)
        return _sum((tuple(sorted(m + n)), a * b) for m, a in self.terms for n, b in other.terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __repr__(self) -> str:
        return "?"


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]
Monomial: TypeAlias = tuple[Atom, ...]


def terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    return dim.terms if isinstance(dim, Expr) else (((), int(dim)),)


class Moment:
    """Marks a point in time. It knows the symbols made before it, and not later ones such as those of a loop's body."""

    def __init__(self) -> None:
        self._age = next(_ages)

    def knows(self, dim: Dim) -> bool:
        return all(atom.age < self._age for atom in symbols(dim))


def symbol(name: str = "", *, signed: bool = False, high: int = INT32_MAX) -> Expr:
    """Return a new unknown, which is a size, or any int32 if it is `signed`."""
    atom = Atom("symbol", (), -INT32_MAX if signed else 0, high)
    atom.name = name
    return of(atom)


def is_static(dims: Iterable[Dim]) -> bool:
    return Expr not in map(type, dims)


def total(dims: Iterable[Dim]) -> Dim:
    """Return the sum. The builtin `sum` would sort the terms again after each addition."""
    return _sum(term for dim in dims for term in terms(dim))


def product(dims: Iterable[Dim]) -> Dim:
    number, dynamic = 1, []
    for dim in dims:
        if isinstance(dim, Expr):
            dynamic.append(dim)
        else:
            number *= dim
    return math.prod(dynamic, start=number)


def bounds(dim: Dim) -> tuple[int, int]:
    """Return the least and the greatest value that `dim` can have."""
    if not isinstance(dim, Expr):
        return dim, dim
    low = high = 0
    for monomial, factor in terms(dim):
        corners = [factor]
        for atom in monomial:
            corners = [corner * end for corner in (min(corners), max(corners)) for end in (atom.low, atom.high)]
        low, high = low + min(corners), high + max(corners)
    return low, high


def at_least(a: Dim, b: Dim) -> bool:
    """Return whether a >= b is proven for all sizes."""
    return a == b or _never_negative(a - b, _PROOF_DEPTH)


def differ(a: Dim, b: Dim) -> bool:
    """Return whether a != b is proven for all sizes."""
    return a != b and (at_least(a, b + 1) or at_least(b, a + 1))


def maximum(a: Dim, b: Dim) -> Dim:
    for larger, smaller in ((a, b), (b, a)):
        if at_least(larger, smaller):
            return larger
    return _call("max", _unordered([a, b]), *map(max, bounds(a), bounds(b)))


def minimum(a: Dim, b: Dim) -> Dim:
    for larger, smaller in ((a, b), (b, a)):
        # Dynamic dimensions are int32, so a bound beyond that only means "to the end".
        if at_least(larger, smaller) or (isinstance(smaller, Expr) and at_least(larger, INT32_MAX)):
            return smaller
    return _call("min", _unordered([a, b]), *map(min, bounds(a), bounds(b)))


def if_negative(test: Dim, then: Dim, otherwise: Dim) -> Dim:
    """Return the dimension that is `then` where `test` is below zero, and else `otherwise`."""
    if then == otherwise or at_least(test, 0):
        return otherwise
    if at_least(-1, test):
        return then
    ends = (*bounds(then), *bounds(otherwise))
    return _call("if_negative", (test, then, otherwise), min(ends), max(ends))


def if_equal(a: Dim, b: Dim, then: Dim, otherwise: Dim) -> Dim:
    return otherwise if differ(a, b) else if_negative(minimum(a - b, b - a), otherwise, then)


def slice_bound(index: Dim, size: Dim) -> Dim:
    """Return where a slice begins or ends. As in Python, a negative index counts from the end, and all are clamped."""
    if index == 0 or at_least(-INT32_MAX, index):
        return 0
    return if_negative(index, maximum(index + size, 0), minimum(index, size))


def ceil_divide(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def broadcast(a: Dim, b: Dim) -> Dim:
    """Return the size that two axes broadcast to, given that they do."""
    if a == b or b == 1:
        return a
    if a == 1 or isinstance(b, int):
        return b
    if isinstance(a, int):
        return a
    of_a, of_b = (set(parts(dim, "broadcast") or [dim]) for dim in (a, b))
    if a in of_b or b in of_a:
        return b if a in of_b else a
    sizes = of_a | of_b
    return _call("broadcast", _unordered(sizes if len(sizes) <= _LARGEST_BROADCAST else (a, b)), 0, INT32_MAX)


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """Return a / b if b is a factor of a as a polynomial, and else None."""
    if b == 0:
        return None
    lead, lead_factor = terms(b)[0]
    quotient: Dim = 0
    while a != 0:
        monomial, factor = terms(a)[0]
        if factor % lead_factor or Counter(lead) - Counter(monomial):
            return None
        step = _sum([(tuple((Counter(monomial) - Counter(lead)).elements()), factor // lead_factor)])
        quotient, a = quotient + step, a - step * b
    return quotient


def atoms(dim: Dim) -> list[Atom]:
    return [atom for monomial, _ in terms(dim) for atom in monomial]


def symbols(dim: Dim) -> set[Atom]:
    """Return the symbols that `dim` depends on, at any depth."""
    seen: set[Atom] = set()
    pending = atoms(dim)
    while pending:
        if (atom := pending.pop()) not in seen:
            seen.add(atom)
            pending += [inner for argument in atom.arguments for inner in atoms(argument)]
    return {atom for atom in seen if not atom.arguments}


def symbols_in(item: object) -> set[Atom]:
    """Return the symbols of a dimension, or of those in tuples at any depth."""
    if isinstance(item, tuple):
        return {atom for part in item for atom in symbols_in(part)}
    return symbols(item) if isinstance(item, Expr) else set()


def is_data(dim: Dim) -> bool:
    """Return whether `dim` depends on the elements of a tensor, rather than on sizes alone."""
    return any(atom.low < 0 for atom in symbols(dim))


def parts(dim: Dim, function: str) -> Shape:
    """Return the arguments if `dim` is a call of `function`, and else nothing."""
    atom = dim.atom if isinstance(dim, Expr) else None
    return atom.arguments if atom and atom.function == function else ()


def _never_negative(dim: Dim, depth: int) -> bool:
    """Try to prove dim >= 0 from its bounds. If that fails, replace the newest call by its arguments and try again."""
    low, high = bounds(dim)
    if low >= 0 or high < 0 or depth == 0:
        return low >= 0
    calls = [(monomial[0], factor) for monomial, factor in terms(dim) if len(monomial) == 1 and monomial[0].arguments]
    if not calls:
        return False
    atom, factor = max(calls)
    rest = dim - of(atom) * factor
    match atom.function, atom.arguments:
        case "floordiv", (dividend, int(divisor)):
            return _never_negative(rest * divisor + factor * (dividend - (divisor - 1 if factor > 0 else 0)), depth - 1)
        case "max" | "min" | "if_negative", (*_, one, other):
            one_is_enough = atom.function == ("max" if factor > 0 else "min")
            proofs = (_never_negative(rest + factor * part, depth - 1) for part in (one, other))
            return any(proofs) if one_is_enough else all(proofs)
    return False


def of(atom: Atom) -> Expr:
    return Expr((((atom,), 1),))


def _sum(parts: Iterable[tuple[Monomial, int]]) -> Dim:
    factors: dict[Monomial, int] = {}
    for monomial, factor in parts:
        factors[monomial] = factors.get(monomial, 0) + factor
    return _polynomial(factors)


def _polynomial(factors: Mapping[Monomial, int]) -> Dim:
    kept = [term for term in factors.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: (-len(term[0]), term[0]))
    return Expr(tuple(kept)) if kept and kept[0][0] else factors.get((), 0)


def _unordered(dims: Iterable[Dim]) -> Shape:
    return tuple(sorted(dims, key=terms))


def _call(function: str, arguments: Shape, low: int, high: int) -> Expr:
    # Calls are cached on their newest atom, not globally, so the cache is freed with the conversion's symbols.
    table = max(atom for argument in arguments for atom in atoms(argument)).derived
    if (function, arguments) not in table:
        table[function, arguments] = Atom(function, arguments, low, high)
    return of(table[function, arguments])


def _floor_divide(a: Dim, b: Dim) -> Dim:
    if isinstance(b, Expr):
        content = math.gcd(*(factor for _, factor in b.terms))
        if (quotient := exact_quotient(a, b // content)) is not None:
            return quotient // content
        reach = max(map(abs, bounds(a)))
        return _call("floordiv", (a, b), 0 if at_least(a, 0) and at_least(b, 0) else -reach, reach)
    if b < 0:
        return -a // -b
    whole = _polynomial({monomial: factor // b for monomial, factor in terms(a) if not (monomial and factor % b)})
    rest = a - whole * b
    if isinstance(rest, int):
        return whole
    offset = dict(rest.terms).get((), 0)
    match parts(rest - offset, "floordiv"):
        case (inner, int(divisor)):
            return whole + (inner + offset * divisor) // (divisor * b)
    common = math.gcd(b, *(factor for monomial, factor in rest.terms if monomial))
    rest, b = _polynomial({monomial: factor // common for monomial, factor in rest.terms}), b // common
    low, high = bounds(rest)
    return whole + (low // b if low // b == high // b else _call("floordiv", (rest, b), low // b, high // b))


def evaluate(dim: Dim, known: dict[Atom, int | None]) -> int | None:
    """Return the value of `dim`, or None if it depends on a symbol that is not `known`.

    The atoms that are worked out on the way are added to `known`.
    """
    if (size := _total(dim, known.get)) is not None:
        return size
    pending = [atom for atom in atoms(dim) if atom not in known]
    while pending:  # A deep network nests its sizes too deeply for recursion.
        atom = pending[-1]
        if missing := [inner for part in atom.arguments for inner in atoms(part) if inner not in known]:
            pending += missing
            continue
        arguments = [_total(part, known.get) for part in pending.pop().arguments]
        known[atom] = _FUNCTIONS[atom.function](*arguments) if arguments and None not in arguments else None
    return _total(dim, known.get)


def stored_size(dim: Dim) -> int:
    """Return what a file states for `dim`. A dynamic dimension is 1 unless a larger size was chosen."""
    if isinstance(dim, int):
        return dim
    size = _total(dim, lambda atom: atom.stored)
    return size if size and 0 < size <= INT32_MAX else 1


def _total(dim: Dim, size_of: Callable[[Atom], int | None]) -> int | None:
    total = 0
    for monomial, factor in terms(dim):
        for atom in monomial:
            if (size := size_of(atom)) is None:
                return None
            factor *= size
        total += factor
    return total
