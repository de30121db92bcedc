"""Says what one node implies for its inputs: the regions that its constants hint at, and those behind a result."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import NodeProto, TensorProto, TypeProto, helper

from encircle.frontend.onnx.editing import constants
from encircle.frontend.onnx.shape_inference import dims_of
from encircle.ir import Array
from encircle.verification.regions import STANDARD, ZEROS, Kind, Region, around, region
from encircle.verification.source_model import Source

_MOST_VALUES = 2**22
_MOST_STEPS = 6
_CONSTANT_STEPS = (
    *("Add", "Cast", "Concat", "DequantizeLinear", "Div", "Identity", "Mul", "Neg", "Reciprocal", "Reshape", "Sqrt"),
    *("Squeeze", "Sub", "Transpose", "Unsqueeze"),
)
_LIMITED = ("Clip", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min")
_LIMIT_ATTRIBUTES = {"Binarizer": ["threshold"], "Clip": ["min", "max"], "ThresholdedRelu": ["alpha"]}
WayBack = Callable[[Region], list[Region]]

LAYERS = ("Conv", "Gemm", "MatMul")
_IN_PLACE = (
    *("AveragePool", "Cast", "CastLike", "Dropout", "Expand", "GlobalAveragePool", "GlobalMaxPool", "Identity"),
    *("Imputer", "MaxPool", "Pad", "Resize", "Tile"),
)
"""The results of these operators have the magnitude and the axes of their first input."""
_RESHAPING = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
_MOVING = ("ArrayFeatureExtractor", "Gather", "Slice", "Split", "Transpose")
_MOST_MOVED = 2**22


class Operands:
    """What is known of a source's tensors without running it: constant values, types and shapes."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._stored = dict(constants(source.model.proto.graph))
        self._makers = {name: node for node in source.nodes for name in node.output}

    def constant(self, node: NodeProto, position: int) -> Array | None:
        """Return a node's input if it is stored or follows from stored ones in a few steps, and is not huge."""
        return self._value(node.input[position], _MOST_STEPS) if position < len(node.input) else None

    def shape(self, name: str) -> list[int] | None:
        """Return a tensor's shape, with 1 for a dynamic dimension, since no constant can vary along it."""
        dims = dims_of(self.source.types.get(name, TypeProto()))
        return None if dims is None else [dim if isinstance(dim, int) else 1 for dim in dims]

    def is_float(self, name: str) -> bool:
        code = self.source.types.get(name, TypeProto()).tensor_type.elem_type
        return code in (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)

    def evaluate(self, node: NodeProto, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Return the node's results by ONNX's reference implementation, or none if that fails."""
        from onnx.reference import ReferenceEvaluator

        opsets = {entry.domain: entry.version for entry in self.source.model.proto.opset_import}
        inputs, outputs = (map(helper.make_empty_tensor_value_info, names) for names in (arrays, node.output))
        graph = helper.make_graph([node], "step", list(inputs), list(outputs))
        try:
            results = ReferenceEvaluator(graph, opsets=opsets).run(None, dict(arrays))
        except Exception:  # Its operators raise errors of any class.
            return {}
        return dict(zip(node.output, map(np.asarray, results), strict=False))

    def _value(self, name: str, steps: int) -> Array | None:
        if isinstance(stored := self._stored.get(name), TensorProto):
            is_wanted = 0 < math.prod(stored.dims) <= _MOST_VALUES and stored.data_type != TensorProto.STRING
            return self.source.model.array(stored) if is_wanted else None
        node = self._makers.get(name)
        if not (steps and node and node.op_type in _CONSTANT_STEPS) or name in self.source.live:
            return None
        arrays = {}
        for operand in filter(None, node.input):
            if (value := self._value(operand, steps - 1)) is None:
                return None
            arrays[operand] = value
        return self.evaluate(node, arrays).get(name)

    def attributes(self, node: NodeProto) -> dict[str, Any]:
        """Return the node's attributes, with tensors as arrays and `values_as_tensor` under the name `values`."""
        found = {}
        for attribute in node.attribute:
            value = helper.get_attribute_value(attribute)
            name = attribute.name.removesuffix("_as_tensor")
            found[name] = self.source.model.array(value) if isinstance(value, TensorProto) else value
        return found


def hints(node: NodeProto, position: int, operands: Operands) -> Iterator[Region]:
    """Yield the regions that the node's constants suggest for its input at `position`."""
    if node.op_type in _LIMITED:
        limits = (operands.constant(node, other) for other in range(len(node.input)))
        yield from (around(limit) for limit in limits if limit is not None)
    for name in _LIMIT_ATTRIBUTES.get(node.op_type, ()):
        yield around(np.array(operands.attributes(node).get(name, 0)))
    match node.op_type, position:
        case ("Div", 1) | ("Reciprocal", 0) if operands.is_float(node.input[position]):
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
    """Suggest a dividend up to the divisor's square, since integers are divided to split them into digits."""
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
        limits, scale = np.iinfo(zero_point.dtype.name), scale.astype(np.float64)
        middle = (limits.min + limits.max) / 2 - zero_point.astype(np.float64)
        yield region(middle * scale, (limits.max - limits.min) * scale / 6).fitted([])


def _thresholds(attributes: dict[str, Any], shape: list[int] | None) -> Iterator[Region]:
    """Suggest each feature near a tree's thresholds, which is where its training data lay."""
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
    """Suggest inputs among the support vectors, or where a linear model's scores are near zero."""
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


def way_back(node: NodeProto, position: int, result: str, operands: Operands) -> WayBack | None:
    """Return a function from a region of the output `result` to the regions of the input at `position`.

    There is none unless the node only shifts, scales, clamps, moves or weighs that input.
    """
    kind = node.op_type
    if (kind in _IN_PLACE and not position) or (kind == "Where" and position):
        return lambda wanted: [wanted]
    if (kind == "Clip" and not position) or kind in ("Max", "Min"):
        return partial(_before_clamp, node, position, operands)
    if (kind in _RESHAPING + _MOVING and not position) or kind == "Concat":
        return lambda wanted: [_before_move(node, node.input[position], result, wanted, operands)]
    if scaling := _scaling(node, position, operands):
        return lambda wanted: [wanted.before_scaling(*scaling)]
    if kind in LAYERS and not position and (weights := operands.constant(node, 1)) is not None:
        return partial(_before_layer, node, weights, operands)
    return None


def _before_clamp(node: NodeProto, position: int, operands: Operands, wanted: Region) -> list[Region]:
    """Pass a region through a clamp, unless it lies beyond the limits, where no input reaches it."""
    if node.op_type == "Clip":
        attributes = operands.attributes(node)
        low, high = attributes.get("min", operands.constant(node, 1)), attributes.get("max", operands.constant(node, 2))
    else:
        limit = operands.constant(node, 0 if position else 1)
        low, high = (limit, None) if node.op_type == "Max" else (None, limit)
    is_below = low is not None and (wanted.centre + wanted.spread).max() < np.min(low)
    is_above = high is not None and (wanted.centre - wanted.spread).min() > np.max(high)
    return [] if is_below or is_above else [wanted]


def _scaling(node: NodeProto, position: int, operands: Operands) -> tuple[ArrayLike, ArrayLike] | None:
    """Return the scale and the shift that the node applies, if that is all it does."""
    if node.op_type == "Neg":
        return -1, 0
    if node.op_type == "Scaler":
        attributes = operands.attributes(node)
        scale = np.array(attributes.get("scale", 1))
        return scale, -scale * attributes.get("offset", 0)
    if node.op_type not in ("Add", "Div", "Mul", "Sub") or (stored := operands.constant(node, 1 - position)) is None:
        return None
    constant = stored.astype(np.float64)
    match node.op_type, position:
        case "Add", _:
            return 1, constant
        case "Sub", 0:
            return 1, -constant
        case "Sub", 1:
            return -1, constant
        case "Mul", _:
            return constant, 0
        case "Div", 0:
            return 1 / constant, 0
    return None


def _before_layer(node: NodeProto, stored: Array, operands: Operands, wanted: Region) -> list[Region]:
    """Return the regions of a linear layer's input. One is standard normal, as a normalization would give it."""
    weights, attributes, bias = stored.astype(np.float64), operands.attributes(node), operands.constant(node, 2)
    if weights.ndim > 2 and node.op_type != "Conv":
        return [STANDARD]
    spatial = [1] * (weights.ndim - 2)
    if node.op_type == "Conv":
        wanted = wanted.fitted([len(weights), *spatial]).reshaped([-1])
        kernels, groups = weights.reshape(*weights.shape[:2], -1), attributes.get("group", 1)
        norms, sums = _of_all_groups(np.linalg.norm(kernels, axis=2), groups), _of_all_groups(kernels.sum(2), groups)
    else:
        matrix = weights.T if attributes.get("transB") else weights.reshape(len(weights), -1)
        norms = sums = attributes.get("alpha", 1) * matrix
    if bias is not None:
        wanted = wanted.before_scaling(1, attributes.get("beta", 1) * bias.astype(np.float64))
    found = wanted.before_layer(norms, sums) if np.isfinite(norms).all() else None
    if found is None:
        return [STANDARD]
    return [STANDARD, found.reshaped([-1, 1] if attributes.get("transA") else [-1, *spatial])]


def _of_all_groups(matrix: Array, groups: int) -> Array:
    """Turn a grouped convolution's matrix, with a row for each output channel, into one by input channel."""
    outputs, inputs = matrix.shape
    same_group = np.arange(groups * inputs)[:, None] // inputs == np.arange(outputs) // (outputs // groups)
    return np.asarray(np.tile(matrix.T, (groups, 1)) * same_group)


def _before_move(node: NodeProto, name: str, result: str, wanted: Region, operands: Operands) -> Region:
    """Give each element of the input `name` the region of the position that it is moved to."""
    is_whole = node.op_type in (*_RESHAPING, "Transpose")
    if wanted.kind is Kind.ZERO or not wanted.is_new or (is_whole and wanted.centre.size == 1):
        return wanted.fitted([])
    shape = operands.shape(name)
    origins = _origins(node, name, result, operands) if shape and math.prod(shape) <= _MOST_MOVED else None
    if shape is None or origins is None:
        return wanted.fitted([])
    moved, is_own = wanted.expanded(origins.shape), origins >= 0
    centre, spread = np.zeros(math.prod(shape)), np.ones(math.prod(shape))
    centre[origins[is_own]], spread[origins[is_own]] = moved.centre[is_own], moved.spread[is_own]
    return region(centre, spread, wanted.kind).reshaped(shape)


def _origins(node: NodeProto, name: str, result: str, operands: Operands) -> Array | None:
    """Return for each element of `result` its flat index in the input `name`, or -1 if it has another origin."""
    shape = operands.shape(name) or []
    indices = np.arange(math.prod(shape)).reshape(shape)
    if node.op_type in _RESHAPING:
        reshaped = operands.shape(result)
        return indices.reshape(reshaped) if reshaped is not None and math.prod(reshaped) == indices.size else None
    arrays = {name: indices}
    for position, other in enumerate(node.input):
        if other and other != name:
            value = operands.constant(node, position)
            if node.op_type == "Concat":
                value = np.full(operands.shape(other) or [], -1)
            if value is None:
                return None
            arrays[other] = value
    return operands.evaluate(node, arrays).get(result)
