"""Gathers the moments of the rows that a matrix multiplies. This runs in the child process, so it imports little."""

import numpy as np

from encircle.quantization.heuristics import GPTQ_INT4_ROWS_PER_SAMPLE, MAX_ROW_NORM_RATIO
from encircle.runtimes.runner import Array

_ROWS_PER_UPDATE = 256
"""To add to a large matrix takes longer than the product of a few rows, so rows wait until there are this many."""


class RowMoments:
    """Tracks the sums of each channel and of its square, and on request the sums of all products of two channels.

    Rows that are far longer than most are shortened first. A decoder's first token has such a row, which would
    otherwise outweigh the whole text. Call `flush` before the sums are read.
    """

    def __init__(self, *, with_products: bool) -> None:
        self.with_products, self.count = with_products, 0
        self.sums = self.squares = self.products = np.zeros((), np.float64)
        self._waiting: list[Array] = []

    def add(self, array: Array) -> None:
        if not array.size:
            return
        rows = array.reshape(-1, array.shape[-1])
        self._waiting.append(rows[np.random.default_rng(self.count).permutation(len(rows))[:GPTQ_INT4_ROWS_PER_SAMPLE]])
        if sum(map(len, self._waiting)) >= (_ROWS_PER_UPDATE if self.with_products else 1):
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        rows, self._waiting = np.concatenate(self._waiting), []
        with np.errstate(all="ignore"):
            norms = np.linalg.norm(rows, axis=1, keepdims=True)
            if (norms > 0).any():
                rows *= np.minimum(1, MAX_ROW_NORM_RATIO * np.median(norms[norms > 0]) / norms)
            self.count += len(rows)
            self.sums = self.sums + rows.sum(0, np.float64)
            self.squares = self.squares + np.square(rows, dtype=np.float64).sum(0)
            if self.with_products:
                products = rows.T @ rows
                self.products = np.add(products, self.products, out=products, casting="same_kind")

    @property
    def is_usable(self) -> bool:
        """This is false if the rows were missing, all zero or not finite."""
        return bool(self.squares.any() and np.isfinite(self.squares).all() and np.isfinite(self.products).all())
