"""The two paths from a condition that is known only at run time, and how they come together again.

An IF needs results of one rank. Where the branches do not give that, each path takes in the nodes that follow, until
their results agree or one path proves invalid. ONNX fails on such a path too, so only a check of the condition is left.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from encircle.errors import InvalidModelError, UnsupportedError
from encircle.ir import control
from encircle.ir.builder import Builder
from encircle.ir.dtypes import INT32
from encircle.ir.graph import Origin, Value

Item: TypeAlias = Value | list[Value] | None
"""A tensor, a sequence, or an optional that is empty."""


@dataclass(frozen=True)
class Fork:
    """Paths whose results differ in rank, in the length of a sequence, or in whether an optional is empty."""

    condition: Value
    paths: Sequence[Path]
    origin: Origin

    def extended(self, b: Builder, rest: Rest) -> Outcome:
        b.origin = self.origin
        return choose(b, self.condition, [functools.partial(_chain, path, rest) for path in self.paths])


Outcome: TypeAlias = list[Item] | Fork
Path: TypeAlias = Callable[[Builder], Outcome]
Rest: TypeAlias = Callable[[Builder, list[Item]], Outcome]


def choose(b: Builder, condition: Value, paths: Sequence[Path]) -> Outcome:
    """The results of the first path where `condition` holds, else of the second."""
    origin, arms = b.origin, [b.nested(), b.nested()]
    outcomes: dict[int, list[Item]] = {}
    faults: list[InvalidModelError] = []
    for place, path in enumerate(paths):
        try:
            outcomes[place] = settled(path(arms[place]))
        except InvalidModelError as fault:
            control.discard(arms[place])
            faults.append(fault)
    if not outcomes:
        raise faults[0]
    if faults:
        ((place, items),) = outcomes.items()
        b.note(f"{origin} cannot take its {('else', 'then')[place]} branch, and fails if asked to: {faults[0]}")
        control.inline(b, arms[place])
        return _guarded(b, items, condition if place else b.emit("LOGICAL_NOT", condition))
    if list(map(_form, outcomes[0])) != list(map(_form, outcomes[1])):
        for arm in arms:
            control.discard(arm)
        return Fork(condition, paths, origin)
    return _regroup(control.join(b, condition, arms, [_tensors(items) for items in outcomes.values()]), outcomes[0])


def settled(outcome: Outcome) -> list[Item]:
    if isinstance(outcome, Fork):
        raise UnsupportedError(
            f"the branches of {outcome.origin} lead to results of different rank or length;"
            " if its condition depends on sizes, fix them with --input-shape"
        )
    return outcome


def _chain(path: Path, rest: Rest, b: Builder) -> Outcome:
    return rest(b, settled(path(b)))


def _guarded(b: Builder, items: list[Item], forbidden: Value) -> list[Item]:
    """Where `forbidden` holds, the first computed result is read at an index that is out of range."""
    tensors = _tensors(items)
    for place, value in enumerate(tensors):
        if not value.constant:
            tensors[place] = b.gather(b.unsqueeze(value, 0), b.cast(b.reshape(forbidden, ()), INT32), 0)
            break
    return _regroup(tensors, items)


def _form(item: Item) -> object:
    return [value.rank for value in item] if isinstance(item, list) else item and item.rank


def _tensors(items: Sequence[Item]) -> list[Value]:
    return [value for item in items if item for value in (item if isinstance(item, list) else [item])]


def _regroup(tensors: Sequence[Value], like: Sequence[Item]) -> list[Item]:
    rest = iter(tensors)
    return [[next(rest) for _ in item] if isinstance(item, list) else item and next(rest) for item in like]
