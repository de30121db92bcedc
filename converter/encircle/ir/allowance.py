"""How much folding one model may ask for, so that a small file cannot take hours or fill a disk."""

from collections.abc import Hashable

FOLDED_BYTES = 256 << 20
"""The results of all folds together, for a model without weights."""
FOLDED_PER_STORED_BYTE = 64
WORK_PER_FOLDED_BYTE = 8
"""Work is counted in bytes read and written."""
FREE_BYTES = 512
"""Folds as small as this are always made: they are the arithmetic of shapes."""


def folded_bytes_limit(stored_bytes: int) -> int:
    return FOLDED_BYTES + FOLDED_PER_STORED_BYTE * stored_bytes


class Allowance:
    """Shared by a graph and its subgraphs. `stored_bytes` is the size of the source's weights."""

    def __init__(self, stored_bytes: int = 0) -> None:
        self._bytes = folded_bytes_limit(stored_bytes)
        self._work = WORK_PER_FOLDED_BYTE * self._bytes
        self._paid: set[Hashable] = set()

    def spend(self, nbytes: int, work: int, recipe: Hashable = None) -> bool:
        """Whether there was enough left. A `recipe` is paid for once, as its result is written once."""
        if recipe in self._paid:
            return True
        if nbytes > self._bytes or work > self._work:
            return False
        self._bytes -= nbytes
        self._work -= work
        if recipe is not None:
            self._paid.add(recipe)
        return True
