"""Lowers the linear models and support vector machines of `ai.onnx.ml`."""

import functools
import itertools

import numpy as np

from encircle.errors import invalid_unless, unsupported_unless
from encircle.frontend.lowering.domains.ml_scores import (
    INTEGER_LABELS,
    Floats,
    Texts,
    best_label,
    both_classes,
    integer_labels,
    label_at,
    matrix,
    regressed,
    rows_of,
    transformed,
)
from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.helpers.sliding_windows import Ints
from encircle.frontend.onnx.work_limits import limit_table
from encircle.ir import FLOAT32, FLOAT64, INT32, Array, Builder, Value, control_flow

# These are libsvm's bounds on a pair's probability, on the error at which its coupling stops, and on its rounds.
_LEAST_PROBABILITY, _COUPLING_ERROR, _MOST_ROUNDS = 1e-7, 0.005, 100


def _affine(b: Builder, x: Value, weights: Value, offsets: Floats) -> Value:
    invalid_unless(len(offsets) in (0, weights.shape[0]), "{} offsets do not fit {} weights", len(offsets), weights)
    product = b.matmul(rows_of(b, x), weights, adj_y=True)
    return b.add(product, np.array(offsets)) if offsets else product


@lowering("ai.onnx.ml::LinearRegressor", limits="a single target has no post_transform but PROBIT")
def linear_regressor(
    b: Builder,
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Value:
    return regressed(b, _affine(b, x, matrix(b, coefficients, targets, "the coefficients"), intercepts), post_transform)


@lowering("ai.onnx.ml::LinearClassifier", limits=INTEGER_LABELS)
def linear_classifier(
    b: Builder,
    x: Value,
    *,
    coefficients: Floats,
    classlabels_ints: Ints = (),
    classlabels_strings: Texts = (),
    intercepts: Floats = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Value, Value]:
    labels = integer_labels(classlabels_ints, classlabels_strings)
    scores = _affine(b, x, matrix(b, coefficients, len(intercepts or labels), "the coefficients"), intercepts)
    if scores.shape[1] == 1 and len(labels) == 2:
        return label_at(b, labels, b.less(0, scores)), both_classes(b, scores, post_transform, is_probability=True)
    unsupported_unless(len(labels) > 1, "a classifier of one class is not supported")
    return best_label(b, labels, scores), transformed(b, scores, post_transform)


def _kernels(b: Builder, x: Value, vectors: Value, kernel: str, parameters: Floats) -> Value:
    """Return the kernel function of each sample and support vector, as [samples, support vectors]."""
    invalid_unless(kernel in ("POLY", "RBF", "SIGMOID"), "'{}' is no kernel_type", kernel)
    invalid_unless(len(parameters) in (0, 3), "kernel_params must be three numbers")
    gamma, offset, degree = parameters or (0, 0, 0)
    if kernel == "RBF":
        # A matrix product would be faster, but features far from zero would cancel in it.
        apart = b.sub(b.unsqueeze(rows_of(b, x), 1), vectors)
        return b.emit("EXP", b.mul(b.reduce("SUM", b.mul(apart, apart), [2], keep_dims=False), -gamma))
    products = b.matmul(rows_of(b, x), vectors, adj_y=True)
    shifted = b.add(b.mul(products, gamma), offset)
    if kernel == "SIGMOID":
        return b.emit("TANH", shifted)
    return functools.reduce(b.mul, [shifted] * int(degree)) if degree in (1, 2, 3) else b.binary("POW", shifted, degree)


def _decisions(
    b: Builder, x: Value, vectors: Value, weights: Array, rho: Floats, kernel: str, parameters: Floats
) -> Value:
    invalid_unless(weights.shape[1] == vectors.shape[0], "the coefficients do not fit the support vectors")
    if kernel == "LINEAR":  # The support vectors fold into one matrix.
        return _affine(b, x, b.constant(weights.astype(FLOAT64) @ vectors.array, FLOAT32), rho)
    return _affine(b, _kernels(b, x, vectors, kernel, parameters), b.constant(weights, FLOAT32), rho)


@lowering("ai.onnx.ml::SVMRegressor", limits="no post_transform")
def svm_regressor(
    b: Builder,
    x: Value,
    *,
    coefficients: Floats,
    rho: Floats,
    kernel_params: Floats = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: Floats = (),
) -> Value:
    unsupported_unless(post_transform == "NONE", "post_transform is not supported: onnxruntime ignores it")
    weights = matrix(b, coefficients, 1, "the coefficients")
    if n_supports:
        vectors = matrix(b, support_vectors, n_supports, "the support vectors")
        score = _decisions(b, x, vectors, weights.array, rho, kernel_type, kernel_params)
    else:
        score = _affine(b, x, weights, rho)
    return b.select(b.less(0, score), b.constant(1, FLOAT32), -1) if one_class else score


@lowering("ai.onnx.ml::SVMClassifier", limits=f"{INTEGER_LABELS}; it has support vectors")
def svm_classifier(
    b: Builder,
    x: Value,
    *,
    coefficients: Floats,
    rho: Floats,
    classlabels_ints: Ints = (),
    classlabels_strings: Texts = (),
    kernel_params: Floats = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Floats = (),
    prob_b: Floats = (),
    support_vectors: Floats = (),
    vectors_per_class: Ints = (),
) -> tuple[Value, Value]:
    """Classify by votes: each pair of classes has a score, which votes for the first of them if it is positive."""
    labels = integer_labels(classlabels_ints, classlabels_strings)
    unsupported_unless(support_vectors, "without support vectors it is a LinearClassifier; export it as that")
    count = len(labels)
    fits = len(vectors_per_class) == count > 1 and min(vectors_per_class) >= 0 and len(rho) == count * (count - 1) // 2
    invalid_unless(fits and len(prob_a) == len(prob_b) in (0, len(rho)), "its attributes do not fit {} classes", count)
    vectors = matrix(b, support_vectors, sum(vectors_per_class), "the support vectors")
    limit_table(len(rho) * (sum(vectors_per_class) + count))
    duals = matrix(b, coefficients, count - 1, "the coefficients")
    invalid_unless(duals.shape[1] == vectors.shape[0], "the coefficients do not fit the support vectors")

    firsts, seconds = np.array(list(itertools.combinations(range(count), 2))).T
    owners = np.repeat(np.arange(count), vectors_per_class)
    weights = duals.array[seconds - 1] * (owners == firsts[:, None])
    weights += duals.array[firsts] * (owners == seconds[:, None])
    scores = _decisions(b, x, vectors, weights, rho, kernel_type, kernel_params)

    won, lost = np.eye(count)[firsts], np.eye(count)[seconds]
    gains = b.table(b.constant(won - lost, FLOAT32))
    votes = b.add(b.matmul(b.cast(b.less(0, scores), FLOAT32), gains), lost.sum(0))
    label = best_label(b, labels, votes)
    if prob_a:
        odds = b.emit("LOGISTIC", b.sub(-np.array(prob_b), b.mul(scores, np.array(prob_a))))
        scores = _coupled(b, b.clip(odds, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY), count)
    elif count == 2:
        return label, both_classes(b, scores, post_transform, is_probability=False)
    return label, transformed(b, scores, post_transform)


def _coupled(b: Builder, odds: Value, count: int) -> Value:
    """Return class probabilities from pairwise ones, by the second method of Wu, Lin and Weng (2004).

    libsvm stops the iteration early, at an error that shows, so each sample takes exactly as many rounds as it does
    there.
    """
    samples, pairs = odds.shape[0], count * (count - 1) // 2
    indices = np.full((count, count), 2 * pairs)
    indices[np.triu_indices(count, 1)] = np.arange(pairs)
    indices.T[np.triu_indices(count, 1)] = np.arange(pairs) + pairs
    beats = b.gather(b.pad(b.concat([odds, b.sub(1, odds)], 1), [(0, 0), (0, 1)]), indices, 1)
    loses, identity = b.transpose(beats, (0, 2, 1)), np.eye(count)
    diagonal = b.reduce("SUM", b.mul(loses, loses), [2], keep_dims=False)
    q = b.sub(b.mul(b.unsqueeze(diagonal, 2), identity), b.mul(beats, loses))

    def misses(b: Builder, p: Value) -> Value:
        qp = b.reduce("SUM", b.mul(q, b.unsqueeze(p, 1)), [2], keep_dims=False)
        return b.sub(b.reduce("SUM", b.mul(p, qp), [1]), qp)

    def is_off(b: Builder, p: Value, axes: list[int]) -> Value:
        return b.less(_COUPLING_ERROR / count, b.reduce("REDUCE_MAX", b.emit("ABS", misses(b, p)), axes))

    def goes_on(b: Builder, p: Value, rounds: Value) -> Value:
        return b.binary("LOGICAL_AND", b.reshape(is_off(b, p, [0, 1]), ()), b.less(rounds, _MOST_ROUNDS))

    def improve(b: Builder, p: Value, rounds: Value) -> list[Value]:
        better = p
        for one in identity:
            moved = b.add(better, b.mul(b.div(misses(b, better), diagonal), one))
            better = b.div(moved, b.reduce("SUM", moved, [1]))
        return [b.reshape(b.select(is_off(b, p, [1]), better, p), p.shape), b.add(rounds, 1)]

    even = b.full((samples, count), 1 / count, FLOAT32)
    return control_flow.loop(b, [even, b.constant(0, INT32)], goes_on, improve)[0]
