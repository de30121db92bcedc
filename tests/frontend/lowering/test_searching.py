"""Operators that pick elements by their values."""

import numpy as np
import pytest

from helpers.checks import Fed, check, check_op, floats, parse, refusal, single


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("k", [np.int64([3]), np.int64([0]), Fed(np.int64([2]))])
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_top_k_among_ties(largest, k, dtype):
    check_op("TopK", Fed(floats(2, 9, 3).round().astype(dtype), (0, 1)), k, axis=1, largest=largest, outputs=2)


def test_top_k_by_attribute():
    check_op("TopK", np.float32([1, -np.inf, np.inf, 1]), k=4, opset=9, outputs=2)


def test_top_k_of_too_many_is_refused():
    assert "cannot take 4 of 3" in refusal(single("TopK", floats(3), np.int64([4]), outputs=2)[0])


@pytest.mark.parametrize(
    "x", [floats(2, 3, 4).round(), np.zeros((2, 2), np.int64), np.float32(3), floats(5) > 0, floats(0, 2)]
)
def test_non_zero(x):
    check_op("NonZero", x)


def test_non_zero_of_a_constant_folds():
    model = parse("(int64[1] x) => (y) { indices = NonZero(mask) y = Add(x, indices) }", mask=[False, True, True])
    assert "WHERE" not in check(model)


@pytest.mark.parametrize("condition", [[True, False], [False] * 3, [False, True, True]])
@pytest.mark.parametrize("axis", [{}, {"axis": -2}])
def test_compress(condition, axis):
    check_op("Compress", floats(2, 3, 2), Fed(np.array(condition)), **axis)


@pytest.mark.parametrize("ordered", [0, 1])
@pytest.mark.parametrize("axis", [{}, {"axis": 0}, {"axis": -2}])
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_unique(ordered, axis, dtype):
    x = np.random.default_rng(0).integers(-1, 1, (3, 9, 1)).astype(dtype)
    model, feeds = single("Unique", Fed(x, (1,)), sorted=ordered, outputs=4, **axis)
    check(model, feeds, {"x0": x[:, :1]})


def scene(batches, classes, count):
    """Return boxes and scores on a coarse grid, so that scores tie and overlaps meet the threshold exactly."""
    rng = np.random.default_rng([batches, classes, count])
    boxes, scores = rng.integers(0, 4, (batches, count, 4)), rng.integers(0, 5, (batches, classes, count)) / 4
    return {"x0": boxes.astype(np.float32), "x1": scores.astype(np.float32)}


@pytest.mark.parametrize(
    ("most", "overlap", "least"), [(50, 0.5, 0.25), (2, 0.0, None), (2**62, 1.0, 0.5), (5, 0.25, 2.0), (0, 0.5, None)]
)
@pytest.mark.parametrize(("batches", "classes", "centered"), [(1, 1, 0), (2, 3, 1)])
def test_non_max_suppression(most, overlap, least, batches, classes, centered):
    boxes, scores = scene(batches, classes, 30).values()
    limits = np.int64([most]), np.float32([overlap]), least and np.float32([least])
    check_op("NonMaxSuppression", boxes, Fed(scores), *limits, center_point_box=centered)


def test_non_max_suppression_with_everything_dynamic():
    boxes, scores = scene(1, 2, 20).values()
    limits = Fed(np.int64([4])), Fed(np.float32([0.5])), Fed(np.float32([0.25]))
    model, feeds = single("NonMaxSuppression", Fed(boxes, (0, 1)), Fed(scores, (0, 1, 2)), *limits)
    check(model, feeds, feeds | scene(3, 1, 7), feeds | scene(1, 2, 0), feeds | {"x2": np.int64([0])})


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize("shape", [(12,), (3, 2), (2, 9)])
def test_tf_idf(mode, shape):
    check_op(
        "TfIdfVectorizer",
        np.random.default_rng(0).integers(0, 3, shape),
        mode=mode,
        min_gram_length=1,
        max_gram_length=3,
        max_skip_count=2,
        ngram_counts=[0, 2, 6],
        pool_int64s=[0, 2, 1, 1, 2, 0, 0, 0, 1],
        ngram_indexes=[4, 0, 1, 3, 2],
        weights=[0.5, 2.0, 3.0, 4.0, 5.0],
    )
