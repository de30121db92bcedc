"""What the constants of one node say about the values that it expects."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import NodeProto

from encircle.ir.dtypes import Array
from encircle.verification.operands import Operands
from encircle.verification.regions import STANDARD, ZEROS, Kind, Region, around, region

_LIMITED = ("Clip", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min")
_LIMIT_ATTRIBUTES = {"Binarizer": ["threshold"], "Clip": ["min", "max"], "ThresholdedRelu": ["alpha"]}


def hints(node: NodeProto, place: int, operands: Operands) -> Iterator[Region]:
    """The regions that the node suggests for its input at `place`."""
    if node.op_type in _LIMITED:
        limits = (operands.constant(node, other) for other in range(len(node.input)))
        yield from (around(limit) for limit in limits if limit is not None)
    for name in _LIMIT_ATTRIBUTES.get(node.op_type, ()):
        yield around(np.array(operands.attributes(node).get(name, 0)))
    match node.op_type, place:
        case ("Div", 1) | ("Reciprocal", 0) if operands.is_float(node.input[place]):
            yield ZEROS
        case "Div" | "Mod", 0:
            yield from _dividends(node, operands.constant(node, 1))
        case "BatchNormalization", 0:
            yield from _normalized(node, operands)
        case "QuantizeLinear", 0:
            yield from _quantized(operands.constant(node, 1), operands.constant(node, 2))
        case "TreeEnsemble" | "TreeEnsembleClassifier" | "TreeEnsembleRegressor", 0:
            yield from _thresholds(operands.attributes(node), operands.shape(node.input[0]))
        case "LinearClassifier" | "LinearRegressor" | "SVMClassifier" | "SVMRegressor", 0:
            yield from _fitted_model(operands.attributes(node), operands.shape(node.input[0]))


def _dividends(node: NodeProto, divisor: Array | None) -> Iterator[Region]:
    """An integer is divided to split it into digits, as a time into hours, so the quotient may be as large again."""
    if divisor is not None and divisor.dtype.kind in "iu":
        largest = min(np.iinfo(divisor.dtype.name).max / 8, 1e17)
        yield region(0, np.minimum(np.square(divisor.astype(np.float64)), largest), Kind.LIMIT)
    elif divisor is not None and node.op_type == "Mod":
        yield region(0, divisor, Kind.LIMIT)


def _normalized(node: NodeProto, operands: Operands) -> Iterator[Region]:
    mean, variance = operands.constant(node, 3), operands.constant(node, 4)
    if mean is None or variance is None:
        return
    found = region(mean, np.sqrt(variance.astype(np.float64) + operands.attributes(node).get("epsilon", 1e-5)))
    shape = operands.shape(node.input[0]) if found.is_new else None
    yield found.reshaped([-1, *[1] * (len(shape) - 2)]) if shape else found.fitted([])


def _quantized(scale: Array | None, zero_point: Array | None) -> Iterator[Region]:
    zero_point = np.zeros((), np.uint8) if zero_point is None else zero_point
    if scale is not None and zero_point.dtype.kind in "iu":
        codes, step = np.iinfo(zero_point.dtype.name), scale.astype(np.float64)
        middle = (codes.min + codes.max) / 2 - zero_point.astype(np.float64)
        yield region(middle * step, (codes.max - codes.min) * step / 6).fitted([])


def _thresholds(attributes: dict[str, Any], shape: list[int] | None) -> Iterator[Region]:
    """A tree splits each feature where its training data lay."""
    thresholds = np.array(attributes.get("nodes_splits", attributes.get("nodes_values", [])), np.float64)
    features = np.array(attributes.get("nodes_featureids", []), np.int64)
    if not shape or thresholds.shape != features.shape:
        return
    splits = np.array([mode != b"LEAF" for mode in attributes["nodes_modes"]], bool) & np.isfinite(thresholds)
    centre, spread = np.zeros(shape[-1]), np.ones(shape[-1])
    for feature in np.unique(features[splits & (features < shape[-1])]):
        own = thresholds[splits & (features == feature)]
        centre[feature] = own.mean()
        spread[feature] = own.std() if np.ptp(own) else around(own[:1]).spread[0]
    yield region(centre, spread, Kind.LIMIT)


def _fitted_model(attributes: dict[str, Any], shape: list[int] | None) -> Iterator[Region]:
    """Support vectors are samples of the training data. A linear model decides where its scores are near zero."""
    features = shape[-1] if shape else 0
    vectors = np.array(attributes.get("support_vectors", []), np.float64)
    weights = np.array(attributes.get("coefficients", []), np.float64)
    if features and vectors.size and not vectors.size % features:
        rows = vectors.reshape(-1, features)
        yield region(rows.mean(axis=0), np.where(np.ptp(rows, axis=0), rows.std(axis=0), 1))
    elif features and weights.size and not (vectors.size or weights.size % features):
        matrix = weights.reshape(-1, features).T
        scores = STANDARD.before_scaling(1, attributes.get("intercepts", attributes.get("rho", 0)))
        if found := scores.before_layer(matrix, matrix):
            yield found
