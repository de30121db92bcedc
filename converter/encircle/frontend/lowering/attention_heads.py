import math
from typing import NamedTuple

from encircle.errors import invalid_unless
from encircle.frontend.lowering.resampling import as_float
from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.dims import Dim
from encircle.ir.dtypes import FLOAT32
from encircle.ir.graph import Value


class Attended(NamedTuple):
    """Holds the result of attention, and the stages of the scores that some operators give as outputs."""

    heads: Value
    products: Value
    capped: Value
    scores: Value
    weights: Value


class Buffer(NamedTuple):
    """Describes a cache of `before` rows, of which each batch has filled `kept`. Zeros pad the result to `after`."""

    kept: Value
    before: Dim
    after: Dim


def split_heads(b: Builder, x: Value, heads: Dim) -> Value:
    """Split [batch, sequence, heads * width] into heads, unless `x` has four axes already."""
    if x.rank == 4:
        return x
    invalid_unless(x.rank == 3, "{} must have three or four axes", x)
    invalid_unless(dims.bounds(heads)[1] > 0, "an input of three axes needs a number of heads")
    batch, length, hidden = x.shape
    return b.move_axis(b.reshape(x, (batch, length, heads, hidden // heads)), 2, 1)


def join_heads(b: Builder, x: Value) -> Value:
    batch, heads, length, width = x.shape
    return b.reshape(b.move_axis(x, 1, 2), (batch, length, heads * width))


def scaled(b: Builder, queries: Value, scale: float | None) -> Value:
    return b.mul(queries, b.emit("RSQRT", as_float(b, queries.shape[3])) if scale is None else scale)


def product_by_groups(b: Builder, x: Value, shared: Value, *, adj_y: bool = False) -> Value:
    """Multiply each head of `x` by its group's head of `shared`.

    A group's heads become rows, so nothing is repeated.
    """
    batch, heads, count, width = x.shape
    groups = shared.shape[1]
    invalid_unless(groups != 0, "there are no heads of keys and values")
    product = b.matmul(b.reshape(x, (batch, groups, heads // groups * count, width)), shared, adj_y=adj_y)
    return b.reshape(product, (batch, heads, count, product.shape[3]))


def attend(
    b: Builder,
    queries: Value,
    keys: Value,
    values: Value,
    bias: Value | None,
    *,
    scale: float | None,
    softcap: float = 0.0,
    sink: Value | None = None,
    may_hide_all: bool = False,
) -> Attended:
    """Compute scaled dot-product attention.

    `sink` is the score of one more key, whose value is zero. With `may_hide_all`, a query whose whole `bias` is minus
    infinity gets zeros, not NaN.
    """
    products = product_by_groups(b, scaled(b, queries, scale), keys, adj_y=True)
    capped = b.mul(b.emit("TANH", b.div(products, softcap)), softcap) if softcap > 0 else products
    scores = b.add(capped, bias) if bias else capped
    if bias and may_hide_all:
        alive = b.reduce("REDUCE_MAX", b.cast(b.less(-math.inf, bias), FLOAT32), [-1])
        weights = _softmax(b, b.add(capped, b.select(b.less(0, alive), bias, 0)), sink)
        heads = b.mul(product_by_groups(b, weights, values), alive)
        return Attended(heads, products, capped, scores, b.mul(weights, alive))
    weights = _softmax(b, scores, sink)
    return Attended(product_by_groups(b, weights, values), products, capped, scores, weights)


def _softmax(b: Builder, scores: Value, sink: Value | None) -> Value:
    if sink is None:
        return b.emit("SOFTMAX", scores)
    extended = b.concat([scores, b.broadcast_to(sink, (*scores.shape[:3], 1))], 3)
    return b.slice(b.emit("SOFTMAX", extended), 3, 0, scores.shape[3])


def grown(b: Builder, past: Value | None, new: Value, buffer: Buffer | None = None) -> Value:
    """Return the cache after this step: `past`, then `new`. Every attention operator's cache grows here."""
    if buffer is None:
        return b.concat([past, new], 2) if past else new
    batch, heads, count, width = new.shape
    rows = b.concat([b.full((batch, heads, 1, width), 0, new.dtype), new, *filter(None, [past])], 2)
    places = b.arange(buffer.after)
    beyond = b.sub(places, b.reshape(buffer.kept, (batch, 1, 1)))
    fresh = b.select(b.less(beyond, count), b.add(beyond, 1), 0)
    sources = b.select(b.less(beyond, 0), b.add(places, count + 1), fresh)
    if batch == 1:
        return b.gather(rows, b.reshape(sources, [buffer.after]), 2)
    each = 1 + count + buffer.before
    firsts = b.reshape(b.mul(b.arange(batch * heads), each), (batch, heads, 1))
    return b.gather(b.reshape(rows, (batch * heads * each, width)), b.add(sources, firsts), 0)


def rotated(b: Builder, heads: Value, cos: Value, sin: Value, *, interleaved: int, turned: Dim) -> Value:
    """Rotate the first `turned` elements of each head in pairs. The tables are [batch, sequence, pairs]."""
    *leading, width = heads.shape
    cos, sin = (b.unsqueeze(b.slice(table, -1, 0, turned // 2), 1) for table in (cos, sin))
    if interleaved:
        real, imaginary = (b.slice(heads, 3, start, turned, 2) for start in (0, 1))
    else:
        real, imaginary = b.split(b.slice(heads, 3, 0, turned), 3, [turned // 2] * 2)
    parts = [b.sub(b.mul(real, cos), b.mul(imaginary, sin)), b.add(b.mul(real, sin), b.mul(imaginary, cos))]
    if interleaved:
        parts = [b.reshape(b.stack(parts, -1), (*leading, turned))]
    return b.concat([*parts, b.slice(heads, 3, turned, width)], 3)
