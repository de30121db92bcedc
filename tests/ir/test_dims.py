"""Seeded random size expressions, held against the same arithmetic on plain integers."""

import math
import operator
import random
from typing import NamedTuple

import pytest

from encircle.ir import dims

SEEDS = range(60)
POINTS = 16
LARGEST = 10**6
"""Expressions are int32 at run time, so those that grow beyond this are left out."""


class Case(NamedTuple):
    """An expression, and what it should be at each point."""

    dim: dims.Dim
    values: list[int]


def if_negative(test, then, otherwise):
    return then if test < 0 else otherwise


RULES = [
    (2, operator.add, operator.add),
    (2, operator.sub, operator.sub),
    (2, operator.mul, operator.mul),
    *[(2, operator.floordiv, operator.floordiv)] * 3,
    (2, operator.mod, operator.mod),
    (2, dims.maximum, max),
    (2, dims.minimum, min),
    (3, dims.if_negative, if_negative),
    (4, dims.if_equal, lambda a, b, then, otherwise: then if a == b else otherwise),
    (2, dims.slice_bound, lambda index, size: slice(index, None).indices(size)[0]),
    (3, lambda *parts: dims.total(parts), lambda *parts: sum(parts)),
]
CALLS = {"floordiv": operator.floordiv, "mul": operator.mul, "max": max, "min": min, "if_negative": if_negative}


def evaluate(dim, known):
    """`known` holds the symbols, and gains the other atoms."""
    for atom in dims.atoms(dim):
        if atom not in known:
            known[atom] = CALLS[atom.function](*(evaluate(part, known) for part in atom.arguments))
    return sum(factor * math.prod(known[atom] for atom in monomial) for monomial, factor in dims.terms(dim))


def grow(seed):
    """Expressions that build on one another, and the symbols' values at each point."""
    rng = random.Random(seed)
    ranges = {dims.symbol(): (0, 9), dims.symbol(): (1, 40), dims.symbol(high=5): (0, 5)}
    ranges[dims.symbol(signed=True)] = (-9, 9)
    cases = [Case(symbol, [rng.randint(*ends) for _ in range(POINTS)]) for symbol, ends in ranges.items()]
    points = [{case.dim.atom: case.values[index] for case in cases} for index in range(POINTS)]
    numbers = [Case(number, [number] * POINTS) for number in (-3, -1, 0, 1, 2, 2, 3, 4, 6)]
    for _ in range(60):
        count, symbolic, plain = rng.choice(RULES)
        operands = [rng.choice(cases), *(rng.choice(rng.choice([cases, numbers])) for _ in range(count - 1))]
        if rng.random() < 0.2:
            operands.reverse()
        try:
            values = list(map(plain, *(case.values for case in operands)))
        except (ZeroDivisionError, ValueError):  # a divisor of zero, or a slice of a negative size
            continue
        if max(map(abs, values)) < LARGEST:
            cases.append(Case(symbolic(*(case.dim for case in operands)), values))
    return rng, cases, points


@pytest.mark.parametrize("seed", SEEDS)
def test_expressions_keep_their_values_and_bounds(seed):
    _, cases, points = grow(seed)
    for dim, values in cases:
        assert [evaluate(dim, point) for point in points] == values
        low, high = dims.bounds(dim)
        assert low <= min(values) <= max(values) <= high


@pytest.mark.parametrize("seed", SEEDS)
def test_what_is_proven_is_true(seed):
    rng, cases, _ = grow(seed)
    for _ in range(60):
        (a, of_a), (b, of_b) = rng.sample(cases, 2)
        assert not dims.at_least(a, b) or all(map(operator.ge, of_a, of_b))
        assert not dims.differ(a, b) or all(map(operator.ne, of_a, of_b))
        assert not dims.at_least(a, min(of_a) + 1)
        assert not dims.at_least(max(of_a) - 1, a)


@pytest.mark.parametrize("seed", SEEDS)
def test_polynomials_are_canonical(seed):
    rng, cases, _ = grow(seed)
    short = [dim for dim, _ in cases if len([*dims.atoms(dim)]) <= 4]
    for _ in range(10):
        a, b, c = rng.sample(short, 3)
        assert (a + b) - b == a
        assert hash(a * b) == hash(b * a)
        assert a * (b + c) == c * a + b * a
        assert dims.maximum(a, a) == a
        assert b == 0 or dims.exact_quotient(a * b, b) == a


def test_broadcast_ignores_order_and_repeats():
    a, b, c = (dims.symbol() for _ in range(3))
    whole = dims.broadcast(dims.broadcast(a, b), c)
    assert whole == dims.broadcast(b, dims.broadcast(c, a)) == dims.broadcast(whole, b)
    assert (dims.broadcast(a, 1), dims.broadcast(3, a)) == (a, 3)


def test_broadcast_of_many_sizes_stays_short():
    sizes = [dims.symbol() for _ in range(300)]
    whole = 1
    for size in sizes:
        whole = dims.broadcast(whole, size)
        assert len(dims.parts(whole, "broadcast")) <= 64
    assert dims.symbols(whole) == {size.atom for size in sizes}
