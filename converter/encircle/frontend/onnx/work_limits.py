"""Limits the work that lowering or unrolling can make of a small file. docs/limits.md states the limits."""

import contextlib
from collections.abc import Iterator

from encircle.errors import unsupported_unless

MAX_UNROLLED_STEPS = 10_000
MAX_NESTING = 48
"""Subgraphs may nest this deep. An If whose branches differ in rank nests the rest of its graph."""
MAX_SUBGRAPH_NODES = 300_000
"""This limits the nodes of subgraphs and of unrolled layers, each counted as often as it is lowered."""
MAX_TABLE = 4 << 20
"""This limits the elements of a constant that a lowering builds in NumPy, where the limits on folding do not reach."""


class Budget:
    """Counts how much of `MAX_SUBGRAPH_NODES` one conversion has used."""

    def __init__(self) -> None:
        self.spent = 0
        self._repeats = 1

    def spend(self, nodes: int) -> None:
        self.spent += nodes
        self.foresee(nodes)

    def foresee(self, nodes: int) -> None:
        """Refuse now if `nodes`, at each step of the loops that are being unrolled, will be too many."""
        complaint = f"unrolled and nested control flow passes the limit of {MAX_SUBGRAPH_NODES} nodes"
        unsupported_unless(max(self.spent, nodes * self._repeats) <= MAX_SUBGRAPH_NODES, complaint)

    @contextlib.contextmanager
    def repeating(self, steps: int) -> Iterator[None]:
        self._repeats *= steps
        try:
            yield
        finally:
            self._repeats //= steps


def limit_table(elements: int) -> None:
    unsupported_unless(
        elements <= MAX_TABLE, f"it needs a table of {elements:,} elements, and the limit is {MAX_TABLE:,}"
    )


def limit_steps(steps: int) -> None:
    unsupported_unless(
        steps <= MAX_UNROLLED_STEPS, f"it takes more than {MAX_UNROLLED_STEPS} steps, the limit for unrolling"
    )
