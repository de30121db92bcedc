"""Holds the contents of constants. Large ones are recipes, so that only the weight being written is in memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from encircle.ir.dtypes import Array, DType

if TYPE_CHECKING:
    from encircle.ir.compact_weights import Codes, Halves

SMALL_BYTES = 16384
"""Up to this size contents are kept once loaded, and compared by value."""
_SLAB_BYTES = 256 * 1024
_TILE_COLUMNS = 128
"""Whole rows of a transposed matrix would push each other out of the cache, and take twice as long to gather."""


class Constant:
    """Makes an array on demand, in `cost` steps that touch `work` bytes. A `symbolic` one holds dimensions."""

    __slots__ = (
        "_array",
        "_key",
        "_make",
        "compact",
        "cost",
        "dtype",
        "ends",
        "is_table",
        "nbytes",
        "shape",
        "small",
        "symbolic",
        "transposes",
        "work",
    )

    def __init__(
        self,
        dtype: DType,
        shape: tuple[int, ...],
        make: Callable[[], Array],
        *,
        cost: int = 1,
        work: int = 0,
        key: Hashable = None,
    ) -> None:
        self.dtype, self.shape, self.cost = dtype, shape, cost
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.small = self.nbytes <= SMALL_BYTES
        self.work = work or self.nbytes
        self.symbolic = False
        self.ends: Callable[[], bytes] | None = None
        """This reads just the first and the last element, which no transpose changes, if that is cheap."""
        self.transposes: tuple[Constant, tuple[int, ...]] | None = None
        """If this constant is the transpose of another, these are that one and the permutation."""
        self.compact: Codes | Halves | None = None
        """These floats were widened from this form of fewer bits."""
        self.is_table = False
        """The converter made these numbers to stand for an operator. They are no weights, and are never rounded."""
        self._make, self._key = make, None if self.small else key
        self._array: Array | None = None

    @classmethod
    def of(cls, array: Array, dtype: DType | None = None) -> Constant:
        """Wrap an array that is in memory. An object array needs the `dtype` that its dimensions stand for."""
        symbolic = array.dtype == object and not all(isinstance(item, int | np.generic) for item in array.flat)
        if dtype is not None and not symbolic and dtype != array.dtype:
            with np.errstate(all="ignore"):
                array = array.astype(dtype)
        constant = cls(array.dtype if dtype is None else dtype, array.shape, lambda: array, cost=0)
        constant.symbolic = symbolic
        return constant

    @classmethod
    def derived(
        cls,
        dtype: DType,
        shape: tuple[int, ...],
        rule: Callable[..., Array],
        *arguments: Hashable,
        tag: Hashable = None,
    ) -> Constant:
        """Return the constant `rule(*arguments)`, for which constants among the arguments are loaded on demand.

        Equal recipes with equal tags have equal keys.
        """
        sources = [each for each in arguments if isinstance(each, Constant)]
        return cls(
            dtype,
            shape,
            lambda: rule(*(each.load() if isinstance(each, Constant) else each for each in arguments)),
            cost=1 + sum(each.cost for each in sources),
            work=math.prod(shape) * dtype.itemsize + sum(each.work for each in sources),
            key=(rule, tag, *(each.key if isinstance(each, Constant) else each for each in arguments)),
        )

    def load(self) -> Array:
        """Return the contents, which the caller must not change."""
        if self._array is not None:
            return self._array
        array = self._make()
        if self.small:
            self._array = array
        return array

    @property
    def key(self) -> Hashable:
        """Equal keys mean equal contents: by value if small or straight from the model, else by the recipe."""
        if self.small:
            if self._key is None:
                array = self.load()
                self._key = self.dtype, self.shape, tuple(array.flat) if self.symbolic else array.tobytes()
            return self._key
        if self._key is None and self.ends:
            self._key = _Contents(self, self.ends())
        return self._key or self


class _Contents:
    """Compares large constants by value, but reads them whole only if their ends agree."""

    def __init__(self, constant: Constant, ends: bytes) -> None:
        self.constant, self.outline = constant, (constant.dtype, constant.shape, ends)
        self.verdicts: dict[Constant, bool] = {}

    @functools.cached_property
    def digest(self) -> bytes:
        import hashlib

        return hashlib.blake2b(np.ascontiguousarray(self.constant.load()).view(np.uint8).data).digest()

    def __hash__(self) -> int:
        return hash(self.outline)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Contents) or self.outline != other.outline:
            return False
        if self.constant.transposes and self.constant.transposes == other.constant.transposes:
            return True
        if other.constant in self.verdicts:
            return self.verdicts[other.constant]
        if self.verdicts or other.verdicts:  # Among many candidates, digests spare reading each pair.
            return self.digest == other.digest
        pairs = zip(contiguous_slabs(self.constant.load()), contiguous_slabs(other.constant.load()), strict=True)
        same = all(own.tobytes() == theirs.tobytes() for own, theirs in pairs)
        self.verdicts[other.constant] = other.verdicts[self.constant] = same
        return same


def contiguous_slabs(array: Array) -> Iterator[Array]:
    """Yield contiguous runs of rows that fit the cache, so that a transposed array is never copied whole."""
    rows = max(1, _SLAB_BYTES * len(array) // array.nbytes)
    for start in range(0, len(array), rows):
        part = array[start : start + rows]
        if part.ndim != 2 or part.flags.c_contiguous:
            yield np.ascontiguousarray(part)
            continue
        slab = np.empty(part.shape, part.dtype)
        for column in range(0, part.shape[1], _TILE_COLUMNS):
            slab[:, column : column + _TILE_COLUMNS] = part[:, column : column + _TILE_COLUMNS]
        yield slab
