"""Reads the features and makes the scores and labels for all models of `ai.onnx.ml`.

ONNX says little about models of two classes that compute one score. There, onnxruntime's kernels decide.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from encircle.errors import invalid_unless, unsupported_unless
from encircle.ir import FLOAT32, INT32, INT64, Builder, Value

Floats: TypeAlias = tuple[float, ...]
Texts: TypeAlias = tuple[str, ...]
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
"""TreeEnsemble numbers the transforms in this order."""
INTEGER_LABELS = "the labels are integers"
_WINITZKI = 0.147  # ONNX's reference and onnxruntime both use this constant to approximate the inverse of erf.
_ZERO = 1e-7


def rows_of(b: Builder, x: Value) -> Value:
    """Return `x` as floats of shape [samples, features]. A vector is one sample."""
    invalid_unless(x.rank in (1, 2), "{} must have one or two axes", x)
    return b.with_rank(b.cast(x, FLOAT32), 2)


def matrix(b: Builder, numbers: Floats, rows: int, what: str) -> Value:
    invalid_unless(numbers and rows > 0 and len(numbers) % rows == 0, "{} do not make {} rows", what, rows)
    return b.constant(np.reshape(numbers, (rows, -1)), FLOAT32)


def integer_labels(labels: Sequence[int], texts: Texts) -> Sequence[int]:
    unsupported_unless(not texts, "its labels are text, which no builtin operator gives; train it on class numbers")
    invalid_unless(labels, "it has no labels")
    return labels


def label_at(b: Builder, labels: Sequence[int], indices: Value) -> Value:
    """Return the labels at `indices`, which are a column or a vector of integers or booleans."""
    indices = b.reshape(indices, indices.shape[:1])
    if list(labels) == list(range(len(labels))):
        return b.cast(indices, INT64)
    return b.gather(b.constant(labels, INT64), b.cast(indices, INT32), 0)


def best_label(b: Builder, labels: Sequence[int], scores: Value) -> Value:
    invalid_unless(scores.shape[1] == len(labels), "it has {} labels for {} scores", len(labels), scores.shape[1])
    return label_at(b, labels, b.emit("ARG_MAX", scores, axis=1))


def transformed(b: Builder, scores: Value, transform: str) -> Value:
    invalid_unless(transform in TRANSFORMS, "'{}' is no post_transform", transform)
    if transform == "PROBIT":
        return _probit(b, scores)
    if transform == "SOFTMAX_ZERO":
        powers = b.emit("EXP", b.sub(scores, b.reduce("REDUCE_MAX", scores, [1])))
        kept = b.select(b.less(_ZERO, b.emit("ABS", scores)), powers, 0)
        return b.div(kept, b.reduce("SUM", kept, [1]))
    return scores if transform == "NONE" else b.emit(transform, scores)


def regressed(b: Builder, scores: Value, transform: str) -> Value:
    is_disputed = scores.shape[1] == 1 and transform in TRANSFORMS[1:4]
    unsupported_unless(not is_disputed, f"onnxruntime and ONNX disagree on {transform} for a single target")
    return transformed(b, scores, transform)


def both_classes(b: Builder, score: Value, transform: str, *, is_probability: bool) -> Value:
    """Return the scores of two classes from that of the second. Under LOGISTIC, the score is always a margin."""
    unsupported_unless(transform in ("NONE", "LOGISTIC"), f"{transform} is not defined for one score of two classes")
    if is_probability and transform == "NONE":
        return b.concat([b.sub(1, score), score], 1)
    return transformed(b, b.concat([b.emit("NEG", score), score], 1), transform)


def _probit(b: Builder, p: Value) -> Value:
    x = b.sub(b.mul(p, 2), 1)
    log = b.emit("LOG", b.mul(b.sub(1, x), b.add(x, 1)))
    middle = b.add(b.mul(log, 0.5), 2 / (math.pi * _WINITZKI))
    root = b.emit("SQRT", b.sub(b.mul(middle, middle), b.div(log, _WINITZKI)))
    size = b.emit("SQRT", b.mul(b.sub(root, middle), 2))
    return b.select(b.less(x, 0), b.emit("NEG", size), size)
