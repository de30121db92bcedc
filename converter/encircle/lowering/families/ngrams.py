"""Counting n-grams of integer tokens."""

import itertools

import numpy as np

from encircle.errors import invalid_unless
from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32, INT64, Array
from encircle.ir.graph import Value
from encircle.lowering.limits import limit_table
from encircle.lowering.ordering import positions
from encircle.lowering.registry import lowering


@lowering("TfIdfVectorizer", limits="integer tokens; every n-gram is compared with every place in the text")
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
