"""Constant contents. Large ones are recipes, so that only the weight being written is in memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable

import numpy as np

from encircle.ir.dtypes import Array, DType

SMALL_BYTES = 16384
"""Up to this size contents are kept once loaded, and compared by value."""


class Constant:
    """`cost` counts the steps that a load takes. `symbolic` contents are an object array of dimensions."""

    __slots__ = ("_array", "_key", "_make", "cost", "dtype", "nbytes", "shape", "symbolic", "transposes")

    def __init__(
        self, dtype: DType, shape: tuple[int, ...], make: Callable[[], Array], *, cost: int = 1, key: Hashable = None
    ) -> None:
        self.dtype, self.shape, self.cost = dtype, shape, cost
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.symbolic = False
        self.transposes: tuple[Constant, tuple[int, ...]] | None = None
        """The constant that this one is a transpose of, and the permutation."""
        self._make, self._key = make, key
        self._array: Array | None = None

    @classmethod
    def of(cls, array: Array, dtype: DType | None = None) -> Constant:
        """Contents that are in memory. An object array needs the `dtype` that its dimensions stand for."""
        symbolic = array.dtype == object and not all(isinstance(item, int | np.generic) for item in array.flat)
        if dtype is not None and not symbolic:
            array = array.astype(dtype, copy=False)
        constant = cls(array.dtype if dtype is None else dtype, array.shape, lambda: array, cost=0)
        constant.symbolic = symbolic
        return constant

    @property
    def small(self) -> bool:
        return self.nbytes <= SMALL_BYTES

    def load(self) -> Array:
        """The contents, which the caller must not change."""
        if self._array is not None:
            return self._array
        array = self._make()
        if self.small:
            self._array = array
        return array

    @property
    def key(self) -> Hashable:
        """Equal keys mean equal contents: by value if small, else by the recipe."""
        if self.small:
            array = self.load()
            return self.dtype, self.shape, tuple(array.flat) if self.symbolic else array.tobytes()
        return self._key or self
