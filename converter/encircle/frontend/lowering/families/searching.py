"""Lowers the operators that pick or count elements by their values."""

import itertools

import numpy as np

from encircle.errors import invalid_unless
from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.families.casts import convert
from encircle.frontend.lowering.helpers.arguments import one_size, shaped
from encircle.frontend.lowering.helpers.sorting import ascending_order, mirrored, positions, true_indices
from encircle.frontend.onnx.work_limits import limit_table
from encircle.ir import BOOL, FLOAT32, INT32, INT64, Array, Builder, Value, control_flow, dims
from encircle.ir.builder import axis_of
from encircle.ir.operators.table import replaced


@lowering("TopK")
def top_k(
    b: Builder, x: Value, k: Value | int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Value, Value]:
    """Lower TopK. The result is always sorted, and ties go to the lower index."""
    axis, count = axis_of(axis, x.rank), one_size(b, k, "k") if isinstance(k, Value) else k
    impossible = dims.at_least(count, x.shape[axis] + 1) or dims.at_least(-1, count)
    invalid_unless(not impossible, "cannot take {} of {} elements", count, x.shape[axis])
    if 0 in (shape := replaced(x.shape, axis, count)):
        return b.full(shape, 0, x.dtype), b.full(shape, 0, INT64)
    rows = b.move_axis(x, axis, -1)
    values, indices = b.emit_all("TOPK_V2", rows if largest else mirrored(b, rows), k=count)
    values = values if largest else mirrored(b, values)
    return b.move_axis(values, -1, axis), b.cast(b.move_axis(indices, -1, axis), INT64)


@lowering("NonZero")
def non_zero(b: Builder, x: Value) -> Value:
    """Lower NonZero. A scalar counts as a vector, as in onnxruntime."""
    return b.transpose(true_indices(b, convert(b, b.with_rank(x, max(x.rank, 1)), BOOL)), (1, 0))


@lowering("Compress")
def compress(b: Builder, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    condition = shaped(b, condition, "the condition", None)
    if axis is None:
        x, axis = b.reshape(x, [x.size]), 0
    within = b.slice(condition, 0, 0, dims.minimum(condition.shape[0], x.shape[axis_of(axis, x.rank)]))
    return b.gather(x, b.squeeze(true_indices(b, within), 1), axis)


@lowering("Unique")
def unique(b: Builder, x: Value, *, axis: int | None = None, sorted: int = 1) -> tuple[Value, ...]:
    """Lower Unique by sorting, which puts equal items in runs.

    Each run gives one item, its first index and its count.
    """
    if axis is None:
        x, axis = b.reshape(x, [x.size]), 0
    items = b.move_axis(x, axis, 0)
    count = items.shape[0]
    items = b.reshape(items, (count, dims.product(items.shape[1:])))
    order = _lexical_order(b, items)

    ranks = b.arange(count)
    previous = b.gather(order, b.maximum(b.sub(ranks, 1), 0), 0)
    differs = b.binary("NOT_EQUAL", b.gather(items, order, 0), b.gather(items, previous, 0))
    is_start = b.binary("LOGICAL_OR", b.reduce("REDUCE_ANY", differs, [1], keep_dims=False), b.equal(ranks, 0))
    starts = b.cast(b.squeeze(true_indices(b, is_start), 1), INT32)
    ends = b.slice(b.concat([starts, b.sizes([count])], 0), 0, 1, starts.size + 1)
    runs = b.sub(b.emit("CUMSUM", b.cast(is_start, INT32), axis=0, exclusive=False, reverse=False), 1)

    first, inverse, counts = (
        b.gather(order, starts, 0),
        b.gather(runs, ascending_order(b, order), 0),
        b.sub(ends, starts),
    )
    if not sorted:
        arrival = ascending_order(b, first)
        first, counts = b.gather(first, arrival, 0), b.gather(counts, arrival, 0)
        inverse = b.gather(ascending_order(b, arrival), inverse, 0)
    return b.gather(x, first, axis), *(b.cast(result, INT64) for result in (first, inverse, counts))


def _lexical_order(b: Builder, rows: Value) -> Value:
    """Return the indices that sort `rows`, by a stable sort on each column in turn from the last to the first."""
    count, width = rows.shape
    if width == 1:
        return ascending_order(b, b.squeeze(rows, 1))

    def sort_by(b: Builder, order: Value, column: Value) -> list[Value]:
        keys = b.gather(b.gather(rows, column, 1), order, 0)
        return [b.gather(order, ascending_order(b, keys), 0), b.sub(column, 1)]

    state = [b.arange(count), b.constant(width - 1, INT32)]
    return b.reshape(control_flow.loop(b, state, lambda b, _, column: b.less(-1, column), sort_by)[0], [count])


@lowering("TfIdfVectorizer", limits="integer tokens; every n-gram is compared with every position in the text")
def tf_idf(
    b: Builder,
    tokens: Value,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: tuple[int, ...],
    ngram_indexes: tuple[int, ...],
    pool_int64s: tuple[int, ...],
    weights: tuple[float, ...] = (),
) -> Value:
    invalid_unless(mode in ("TF", "IDF", "TFIDF"), "'{}' is no mode", mode)
    limit_table(max(ngram_indexes))
    texts = b.cast(b.with_rank(tokens, 2), INT64)
    columns = []
    for length, (begin, end) in enumerate(itertools.pairwise([*ngram_counts, len(pool_int64s)]), start=1):
        grams = np.reshape(pool_int64s[begin:end], (-1, length))
        counts = b.full((texts.shape[0], len(grams)), 0, FLOAT32)
        if min_gram_length <= length <= max_gram_length and len(grams):
            for skip in range(max_skip_count + 1 if length > 1 else 1):
                counts = b.add(counts, _occurrences(b, texts, grams, skip + 1))
        columns.append(counts)
    scores = b.concat(columns, 1)
    if mode == "IDF":
        scores = b.minimum(scores, 1)
    if mode != "TF" and weights:
        scores = b.mul(scores, np.array(weights))
    # An output that no n-gram names reads a last column of zeros.
    sources = np.full(max(ngram_indexes) + 1, len(ngram_indexes))
    sources[list(ngram_indexes)] = range(len(ngram_indexes))
    return b.reshape(b.gather(b.pad(scores, [(0, 0), (0, 1)]), sources, 1), (*tokens.shape[:-1], len(sources)))


def _occurrences(b: Builder, texts: Value, grams: Array, stride: int) -> Value:
    length = grams.shape[1]
    count = dims.maximum(texts.shape[1] - (length - 1) * stride, 0)
    if count == 0:
        return b.constant(0, FLOAT32)
    windows = b.gather(texts, b.add(positions(b, count, 0, 3), np.arange(length) * stride), 1)
    matches = b.reduce("REDUCE_ALL", b.equal(windows, grams), [3], keep_dims=False)
    return b.reduce("SUM", b.cast(matches, FLOAT32), [1], keep_dims=False)
