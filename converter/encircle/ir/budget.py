"""Limits what one model may ask for, so that a small file cannot take hours or fill a disk. See docs/limits.md."""

from collections.abc import Hashable

from encircle.errors import UnsupportedError

FOLDED_BYTES = 256 << 20
"""In a model without weights, the results of all folds may take this many bytes together."""
FOLDED_PER_STORED_BYTE = 64
WORK_PER_FOLDED_BYTE = 8
"""Work is counted in bytes read and written."""
SPARE_OPERATORS = 50_000
OPERATORS_PER_NODE = 200
"""Most nodes become a few operators. The spare ones are for nodes that need some for each window tap or row."""


def folded_bytes_limit(stored_bytes: int) -> int:
    return FOLDED_BYTES + FOLDED_PER_STORED_BYTE * stored_bytes


class Allowance:
    """Tracks what a graph and its subgraphs may still use. `stored_bytes` is the size of the source's weights."""

    def __init__(self, stored_bytes: int = 0) -> None:
        self._bytes = folded_bytes_limit(stored_bytes)
        self._work = WORK_PER_FOLDED_BYTE * self._bytes
        self._paid: set[Hashable] = set()
        self._operators = SPARE_OPERATORS
        self.denied_a_fold = False

    def pay_for_fold(self, nbytes: int, work: int, recipe: Hashable = None) -> bool:
        """Charge for a fold, and return whether enough was left. A `recipe` is charged once, as it is written once."""
        if recipe in self._paid:
            return True
        if nbytes > self._bytes or work > self._work:
            self.denied_a_fold = True
            return False
        self._bytes -= nbytes
        self._work -= work
        if recipe is not None:
            self._paid.add(recipe)
        return True

    def admit_nodes(self, count: int) -> None:
        self._operators += count * OPERATORS_PER_NODE

    def pay_for_operator(self) -> None:
        self.require_operators(1)
        self._operators -= 1

    def require_operators(self, count: int) -> None:
        """Refuse the model unless it may have `count` more operators."""
        if count > self._operators:
            raise UnsupportedError(
                f"the model passes the limit of {SPARE_OPERATORS:,} operators and {OPERATORS_PER_NODE} for each node"
            )
