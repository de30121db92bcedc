"""TOPK_V2, for consumers that lack it or need its `k` as a constant. Equal elements keep their order."""

from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.dims import Dim
from encircle.ir.dtypes import FLOAT32, INT32, is_float, lowest
from encircle.ir.graph import Value
from encircle.targets.decompositions.indexing import places_along
from encircle.targets.decompositions.registry import decomposes

_LONGEST_PADDING = 1 << 16
_LONGEST_RANKED = 256
"""Ranking compares each element with each, so it is for short rows, unless nothing else can sort."""


@decomposes("TOPK_V2")
def top_of_the_largest_count(b: Builder, x: Value, *, k: Dim) -> list[Value] | None:
    """Takes as many as `k` can be, from rows that are padded to that length, and cuts the rest off."""
    length = x.shape[-1]
    most = min(dims.bounds(k)[1], dims.bounds(length)[1])
    if isinstance(k, int) or not (isinstance(length, int) or most <= _LONGEST_PADDING):
        return None
    if not dims.at_least(length, int(most)):
        x = b.pad(x, [(0, 0)] * (x.rank - 1) + [(0, int(most))], lowest(x.dtype))
    return [b.slice(result, -1, 0, k) for result in b.emit_all("TOPK_V2", x, k=int(most))]


@decomposes("TOPK_V2")
def top_by_ranking(b: Builder, x: Value, *, k: Dim) -> list[Value] | None:
    """An element's place in the result is the number of elements that come before it."""
    count, length = dims.product(x.shape[:-1]), x.shape[-1]
    is_short = x.is_static and isinstance(length, int) and 0 < length <= _LONGEST_RANKED
    is_last_resort = not isinstance(k, int) and not isinstance(length, int)
    if not (is_short or is_last_resort):
        return None
    if is_last_resort:
        b.note(f"{b.origin} sorts a list of open length by comparing each pair, so its memory grows with the square")
    square = (count, length, length)
    own, other = b.reshape(x, (count, length, 1)), b.reshape(x, (count, 1, length))
    is_earlier = b.less(places_along(b, square, 2), places_along(b, square, 1))
    comes_before = b.binary("LOGICAL_OR", b.less(own, other), b.binary("LOGICAL_AND", b.equal(own, other), is_earlier))
    ranks = b.reshape(b.reduce("SUM", b.cast(comes_before, INT32), [2]), other.shape)
    is_there = b.equal(ranks, places_along(b, (count, k, length), 1))
    if is_short:
        places = b.emit("ARG_MAX", b.cast(is_there, FLOAT32), axis=2)
    else:  # the list may be empty, which ARG_MAX refuses
        places = b.reduce("SUM", b.mul(b.cast(is_there, INT32), places_along(b, square, 2)), [2], keep_dims=False)
    if is_float(x.dtype):
        starts = b.mul(places_along(b, (count, k), 0), length)
        values = b.gather(b.reshape(x, [x.size]), b.add(places, starts), 0)
    else:  # few kernels gather every integer type
        values = b.reduce("SUM", b.mul(b.cast(is_there, x.dtype), other), [2])
    return [b.reshape(result, (*x.shape[:-1], k)) for result in (values, places)]
