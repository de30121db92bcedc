"""Lowers the two branches of a condition that is known only at run time, and joins their results.

An IF needs results of one rank. Where the branches do not give that, each path takes in the nodes that follow, until
their results agree or one path is proven impossible. That path is dropped, and the file fails where it would be taken.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from encircle.errors import Caution, ImpossibleNodeError, InvalidModelError, UnsupportedError, needs_fixed_sizes
from encircle.ir import Builder, Origin, Value, control_flow

Item: TypeAlias = Value | list[Value] | None
"""An ONNX value is lowered to a tensor, a list for a sequence, or None for an empty optional."""
_BRANCHES = ("then", "else")


class Fork:
    """Holds two paths whose results differ in rank, in the length of a sequence, or in whether an optional is empty."""

    def __init__(self, condition: Value, paths: Sequence[Path], origin: Origin) -> None:
        self.condition, self.paths, self.origin = condition, paths, origin

    def extended(self, b: Builder, rest: Rest) -> Outcome:
        b.origin = self.origin
        return choose(b, self.condition, [functools.partial(_chain, path, rest) for path in self.paths])


Outcome: TypeAlias = list[Item] | Fork
Path: TypeAlias = Callable[[Builder], Outcome]
Rest: TypeAlias = Callable[[Builder, list[Item]], Outcome]


def choose(b: Builder, condition: Value, paths: Sequence[Path]) -> Outcome:
    """Return the results of the first path if `condition` holds and else of the second, or a `Fork` if they differ."""
    origin, arms = b.origin, [b.nested(), b.nested()]
    outcomes: dict[int, list[Item]] = {}
    faults: list[ImpossibleNodeError] = []
    for index, path in enumerate(paths):
        try:
            outcomes[index] = settled(path(arms[index]))
        except ImpossibleNodeError as fault:
            control_flow.discard(arms[index])
            faults.append(fault)
        except InvalidModelError as fault:
            raise UnsupportedError(
                f"the {_BRANCHES[index]} branch has no exact form, and is not proven to fail: {fault}"
            ) from fault
    if not outcomes:
        raise faults[0]
    if faults:
        ((index, items),) = outcomes.items()
        b.note(Caution(f"{origin} cannot take its {_BRANCHES[1 - index]} branch, and fails if asked to: {faults[0]}"))
        control_flow.inline(b, arms[index])
        b.failures[b.reshape(condition if index else b.emit("LOGICAL_NOT", condition), ())] = origin
        return items
    if list(map(_form, outcomes[0])) != list(map(_form, outcomes[1])):
        for arm in arms:
            control_flow.discard(arm)
        return Fork(condition, paths, origin)
    return _regroup(
        control_flow.join(b, condition, arms, [_tensors(items) for items in outcomes.values()]), outcomes[0]
    )


def settled(outcome: Outcome) -> list[Item]:
    if isinstance(outcome, Fork):
        raise needs_fixed_sizes(
            f"the branches of {outcome.origin} differ in rank or length, so its condition must be known"
        )
    return outcome


def _chain(path: Path, rest: Rest, b: Builder) -> Outcome:
    return rest(b, settled(path(b)))


def _form(item: Item) -> object:
    return [value.rank for value in item] if isinstance(item, list) else item and item.rank


def _tensors(items: Sequence[Item]) -> list[Value]:
    return [value for item in items if item for value in (item if isinstance(item, list) else [item])]


def _regroup(tensors: Sequence[Value], like: Sequence[Item]) -> list[Item]:
    rest = iter(tensors)
    return [[next(rest) for _ in item] if isinstance(item, list) else item and next(rest) for item in like]
