"""Applies rewrite rules in one sweep. The rules are indexed by the last operator of their pattern."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from encircle.errors import UNEXPECTED, bug
from encircle.ir import Builder, Graph, Op, Value

Replacement = Value | Sequence[Value] | None
Rule = Callable[[Builder, Op], Replacement]
"""A rule returns what replaces the operator's results, or None to leave it. What it emits meets the rules in turn."""
SomeRule = TypeVar("SomeRule", bound=Rule)


class Rules:
    """Holds a set of rules, and is itself a rule: the first one that returns a replacement wins."""

    def __init__(self, *others: "Rules") -> None:
        self._by_kind: dict[str, list[Rule]] = {}
        for other in others:
            for kind, rules in other._by_kind.items():
                self._by_kind.setdefault(kind, []).extend(rules)

    def on(self, *kinds: str) -> Callable[[SomeRule], SomeRule]:
        def add(rule: SomeRule) -> SomeRule:
            for kind in kinds:
                self._by_kind.setdefault(kind, []).append(rule)
            return rule

        return add

    def __call__(self, b: Builder, op: Op) -> Replacement:
        for rule in self._by_kind.get(op.kind, ()):
            if (replacement := rule(b, op)) is not None:
                return replacement
        return None


def rewrite(graph: Graph, rule: Rule) -> None:
    """Apply `rule` to every operator, in subgraphs too, until it replaces nothing more."""
    for each in graph.walk():
        _sweep(each, rule)


def reemitted(graph: Graph) -> Iterator[Op]:
    """Yield each operator in turn. What the caller emits meanwhile goes right before it, unlike in `Graph.sweep`."""
    ops, graph.ops = graph.ops, []
    for op in ops:
        yield op
        graph.ops.append(op)


def _sweep(graph: Graph, rule: Rule) -> None:
    b = Builder(graph)
    pending, kept = graph.ops[::-1], []
    emitted = graph.ops = []
    while pending:
        op = pending.pop()
        if op.erased:
            continue
        b.origin = op.origin
        try:
            replacement = None if op.computed else rule(b, op)
        except UNEXPECTED as error:
            raise bug(error, op.origin) from error
        if replacement is None:
            kept.append(op)
        else:
            results = [replacement] if isinstance(replacement, Value) else replacement
            for old, new in zip(op.outputs, results, strict=True):
                if old.users:  # A rule may give any value for an unused result, and that must not take its name.
                    old.replace_with(new)
            op.erase()
        for fresh in reversed(emitted):
            if fresh.is_unused:
                fresh.erase()
            else:
                pending.append(fresh)
        emitted.clear()
    graph.ops = [op for op in kept if not op.erased]
