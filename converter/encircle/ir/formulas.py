"""Writes a dynamic dimension as a formula for people, in Python's notation."""

from collections.abc import Mapping

from encircle.ir import dims
from encircle.ir.dims import Atom, Dim

_MOST_PARTS = 40


class _UnwritableError(Exception):
    """The formula has a symbol without a name, or is too long to read."""


def formula(dim: Dim, names: Mapping[Atom, str]) -> str | None:
    """Return `dim` in terms of the named symbols, or None if it depends on others or is too long to read."""
    try:
        return _Writer(names).polynomial(dim)
    except _UnwritableError:
        return None


class _Writer:
    def __init__(self, names: Mapping[Atom, str]) -> None:
        self._names, self._parts = names, 0

    def polynomial(self, dim: Dim) -> str:
        text = ""
        for monomial, factor in sorted(dims.terms(dim), key=lambda term: term[1] < 0):
            factors = [str(abs(factor))] if abs(factor) != 1 or not monomial else []
            is_alone = len(factors) + len(monomial) == 1 and factor > 0
            factors += [self._atom(atom) if is_alone else self._operand(dims.of(atom)) for atom in monomial]
            text += (" - " if factor < 0 else " + ") + " * ".join(factors)
        return text.removeprefix(" + ").strip()

    def _operand(self, dim: Dim) -> str:
        is_plain = isinstance(dim, int) or (dim.atom and dim.atom.function in ("symbol", "broadcast", "max", "min"))
        return self.polynomial(dim) if is_plain else f"({self.polynomial(dim)})"

    def _atom(self, atom: Atom) -> str:
        self._parts += 1
        if atom in self._names:
            return self._names[atom]
        if not atom.arguments or self._parts > _MOST_PARTS:
            raise _UnwritableError
        match atom.function:
            case "floordiv":
                return " // ".join(map(self._operand, atom.arguments))
            case "mul":
                return " * ".join(map(self._operand, atom.arguments))
            case "if_negative":
                test, then, otherwise = map(self.polynomial, atom.arguments)
                return f"({then} if {test} < 0 else {otherwise})"
        function = "min" if atom.function == "min" else "max"  # Sizes broadcast to the larger, unless one is 0.
        return f"{function}({', '.join(map(self.polynomial, atom.arguments))})"
