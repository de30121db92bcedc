"""For a node that shifts, scales, moves or weighs an input: where that input must lie for a result in some region."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from onnx import NodeProto

from encircle.ir.dtypes import Array
from encircle.verification.operands import Operands
from encircle.verification.regions import STANDARD, Kind, Region, region

WayBack = Callable[[Region], list[Region]]

LAYERS = ("Conv", "Gemm", "MatMul")
_IN_PLACE = (
    *("AveragePool", "Cast", "CastLike", "Dropout", "Expand", "GlobalAveragePool", "GlobalMaxPool", "Identity"),
    *("Imputer", "MaxPool", "Pad", "Resize", "Tile"),
)
"""Operators whose results have the magnitude and the axes of their first input."""
_RESHAPING = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
_MOVING = ("ArrayFeatureExtractor", "Gather", "Slice", "Split", "Transpose")
_MOST_MOVED = 2**22


def way_back(node: NodeProto, place: int, result: str, operands: Operands) -> WayBack | None:
    """From the node's output `result` to its input at `place`. None if the node does more than that."""
    kind = node.op_type
    if (kind in _IN_PLACE and not place) or (kind == "Where" and place):
        return lambda wanted: [wanted]
    if (kind == "Clip" and not place) or kind in ("Max", "Min"):
        return partial(_before_clamp, node, place, operands)
    if (kind in _RESHAPING + _MOVING and not place) or kind == "Concat":
        return lambda wanted: [_before_move(node, node.input[place], result, wanted, operands)]
    if scaling := _scaling(node, place, operands):
        return lambda wanted: [wanted.before_scaling(*scaling)]
    if kind in LAYERS and not place and (weights := operands.constant(node, 1)) is not None:
        return partial(_before_layer, node, weights, operands)
    return None


def _before_clamp(node: NodeProto, place: int, operands: Operands, wanted: Region) -> list[Region]:
    """No input reaches a region that lies beyond the limits."""
    if node.op_type == "Clip":
        attributes = operands.attributes(node)
        low, high = attributes.get("min", operands.constant(node, 1)), attributes.get("max", operands.constant(node, 2))
    else:
        limit = operands.constant(node, 0 if place else 1)
        low, high = (limit, None) if node.op_type == "Max" else (None, limit)
    is_below = low is not None and (wanted.centre + wanted.spread).max() < np.min(low)
    is_above = high is not None and (wanted.centre - wanted.spread).min() > np.max(high)
    return [] if is_below or is_above else [wanted]


def _scaling(node: NodeProto, place: int, operands: Operands) -> tuple[ArrayLike, ArrayLike] | None:
    """The scale and the shift that the node applies."""
    if node.op_type == "Neg":
        return -1, 0
    if node.op_type == "Scaler":
        attributes = operands.attributes(node)
        scale = np.array(attributes.get("scale", 1))
        return scale, -scale * attributes.get("offset", 0)
    if node.op_type not in ("Add", "Div", "Mul", "Sub") or (stored := operands.constant(node, 1 - place)) is None:
        return None
    constant = stored.astype(np.float64)
    match node.op_type, place:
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
    """A layer expects standard normal inputs too, as those are what a normalization before it is meant to give."""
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
    """A convolution's matrix with a row for each input channel, from one with a row for each output channel."""
    outputs, inputs = matrix.shape
    same_group = np.arange(groups * inputs)[:, None] // inputs == np.arange(outputs) // (outputs // groups)
    return np.asarray(np.tile(matrix.T, (groups, 1)) * same_group)


def _before_move(node: NodeProto, name: str, result: str, wanted: Region, operands: Operands) -> Region:
    """Each element of the input `name` gets the region of the place that it is moved to."""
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
    """For each element of `result`, its flat index in the input `name`, or -1 if it comes from another input."""
    shape = operands.shape(name) or []
    indices = np.arange(math.prod(shape)).reshape(shape)
    if node.op_type in _RESHAPING:
        reshaped = operands.shape(result)
        return indices.reshape(reshaped) if reshaped is not None and math.prod(reshaped) == indices.size else None
    arrays = {name: indices}
    for place, other in enumerate(node.input):
        if other and other != name:
            value = operands.constant(node, place)
            if node.op_type == "Concat":
                value = np.full(operands.shape(other) or [], -1)
            if value is None:
                return None
            arrays[other] = value
    return operands.evaluate(node, arrays).get(result)
