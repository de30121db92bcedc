"""Pairs the rows that TopK or suppression picks, so that neither their order nor a row at the threshold counts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from encircle.ir import Array

MAX_ROWS = 4096
"""Longer lists are not paired, since that takes the square of their length."""
_SCORE_MARGIN = 0.1
"""A score is at the threshold if it exceeds the lowest one by less than this fraction of the highest."""
_SLACK = 0.1
"""This share of the other rows may come or go too, since suppression has a threshold that no output shows."""

Table = Sequence[Array]
"""It holds one list of detections: an array for each output, with the rows on its first axis."""


class Pairs(NamedTuple):
    """Lists rows of both sides that belong together. -1 stands for a row that one side lacks."""

    got: Array
    want: Array
    distances: Array

    def only(self, kept: Array) -> "Pairs":
        return Pairs(self.got[kept], self.want[kept], self.distances[kept])


def pair_rows(results: Sequence[Table], references: Sequence[Table]) -> list[Pairs]:
    """Return the pairs of rows that count, for each pair of tables."""
    got, want = ([_columns(table) for table in side] for side in (results, references))
    sizes = np.sqrt(np.square(np.concatenate(want)).sum(0) / max(sum(map(len, want)), 1))
    sizes[sizes == 0] = 1
    is_integer = np.concatenate([np.full(math.prod(each.shape[1:]), each.dtype.kind != "f") for each in references[0]])
    found = [_nearest(_distances(a / sizes, b / sizes, is_integer)) for a, b in zip(got, want, strict=True)]
    slack = _SLACK
    if (column := _score_column(want, is_integer)) is not None:
        scores = np.concatenate([each[:, column] for each in want])
        clear = scores.min() + _SCORE_MARGIN * np.abs(scores).max()
        if scores.max() > clear:
            for index, pairs in enumerate(found):
                ours, theirs = (np.append(side[index][:, column], -np.inf) for side in (got, want))
                found[index] = pairs.only(np.maximum(ours[pairs.got], theirs[pairs.want]) > clear)
        else:
            slack = 0.5  # All rows are at the threshold, and yet some of them must be judged.
    return _without_farthest(found, slack)


def take_rows(array: Array, rows: Array) -> Array:
    """Return these rows. For -1 that is a row of zeros, or of -1 among integers."""
    missing = np.full((1, *array.shape[1:]), 0 if array.dtype.kind == "f" else -1)
    taken: Array = np.concatenate([array, missing])[rows]
    return taken


def _columns(table: Table) -> Array:
    flat = [each.reshape(len(each), math.prod(each.shape[1:])) for each in table]
    return np.nan_to_num(np.concatenate(flat, 1, dtype=np.float64), posinf=0, neginf=0)


def _distances(got: Array, want: Array, is_integer: Array) -> Array:
    """Return the squared distance of each row of `got` from each of `want`. Unequal integers add 1."""
    a, b = got[:, ~is_integer], want[:, ~is_integer]
    distances: Array = np.square(a).sum(1)[:, None] + np.square(b).sum(1) - 2 * a @ b.T
    if is_integer.any():
        kinds = np.unique(np.concatenate([got, want])[:, is_integer], axis=0, return_inverse=True)[1].ravel()
        distances += kinds[: len(got), None] != kinds[len(got) :]
    return distances


def _nearest(distances: Array) -> Pairs:
    """Pair the rows that are nearest to each other, until one side has none left."""
    partners = np.full(distances.shape[1], -1)
    found = np.full(distances.shape[1], np.inf)
    got, want = map(np.arange, distances.shape)
    distances = distances + 1e-12 * np.abs(got[:, None] - want)  # Equal rows then pair up at once, in order.
    while len(got) and len(want):
        left = distances[np.ix_(got, want)]
        best = left.argmin(0)
        is_mutual = left.argmin(1)[best] == np.arange(len(want))
        rows, columns = got[best[is_mutual]], want[is_mutual]
        partners[columns], found[columns] = rows, distances[rows, columns]
        got, want = np.setdiff1d(got, rows), want[~is_mutual]
    return Pairs(
        np.concatenate([partners, got]),
        np.concatenate([np.arange(len(partners)), np.full(len(got), -1)]),
        np.concatenate([found, np.full(len(got), np.inf)]),
    )


def _score_column(tables: Sequence[Array], is_integer: Array) -> int | None:
    """Return the column of floats by which all tables are sorted, if just one is."""
    steps = np.concatenate([np.diff(table, axis=0) for table in tables])
    falling = np.flatnonzero((steps <= 0).all(0) & (steps < 0).any(0) & ~is_integer)
    return int(falling[0]) if len(falling) == 1 else None


def _without_farthest(found: list[Pairs], share: float) -> list[Pairs]:
    distances = np.concatenate([pairs.distances for pairs in found])
    kept = np.ones(len(distances), bool)
    kept[np.argsort(-distances, kind="stable")[: int(share * len(distances))]] = False
    ends = np.cumsum([len(pairs.distances) for pairs in found])
    return [pairs.only(each) for pairs, each in zip(found, np.split(kept, ends[:-1]), strict=True)]
