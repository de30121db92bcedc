"""Axis orders. A tensor `x` that is stored in an order is stored as `x.transpose(order)`."""

import functools
from collections.abc import Sequence
from typing import TypeVar

from encircle.ir import dims
from encircle.ir.dims import Shape

Order = tuple[int, ...]
T = TypeVar("T")


@functools.cache
def identity(rank: int) -> Order:
    return tuple(range(rank))


def pick(items: Sequence[T], order: Sequence[int]) -> tuple[T, ...]:
    """`items`, one for each axis, in `order`."""
    return tuple([items[axis] for axis in order])


def essence(order: Order, shape: Shape) -> Order:
    """The order without its axes of size 1. If two orders agree in this, a reshape turns one into the other."""
    return tuple([axis for axis in order if shape[axis] != 1])


def completed(part: Sequence[int], rank: int) -> Order:
    """`part` with the missing axes, each at its own place."""
    rest = iter(part)
    return tuple(next(rest) if axis in part else axis for axis in range(rank))


@functools.lru_cache(256)
def without(order: Order, axes: Sequence[int]) -> Order:
    """The order of what is left when `axes` are removed."""
    return tuple(axis - sum(gone < axis for gone in axes) for axis in order if axis not in axes)


@functools.lru_cache(256)  # the layers of a model repeat their shapes
def across_reshape(order: Order, source: Shape, target: Shape) -> Order | None:
    """The order of the reshaped tensor, if no element has to move: axes that merge must be stored side by side."""
    groups = _groups(source, target)
    if groups is None:
        return None
    stored = essence(order, source)
    result: list[int] = []
    while stored:
        merged, made = groups.get(stored[0], ((), ()))
        if not merged or stored[: len(merged)] != merged:
            return None
        stored = stored[len(merged) :]
        result += made
    return completed(result, len(target))


def _groups(source: Shape, target: Shape) -> dict[int, tuple[Order, Order]] | None:
    """Runs of axes with equal products, by their first source axis."""
    left, right = (list(reversed(essence(identity(len(shape)), shape))) for shape in (source, target))
    groups = {}
    while left and right:
        merged, made = [left.pop()], [right.pop()]
        while (have := dims.product(pick(source, merged))) != (want := dims.product(pick(target, made))):
            short = have < want if isinstance(have, int) and isinstance(want, int) else dims.exact_quotient(want, have)
            run, rest = (merged, left) if (short and left) or not right else (made, right)
            if not rest:
                return None
            run.append(rest.pop())
        groups[merged[0]] = tuple(merged), tuple(made)
    return None if left or right else groups
