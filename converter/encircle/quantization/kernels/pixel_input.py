"""Treats an 8-bit input that is only ever cast to float, such as an image, as a quantized tensor of scale 1."""

import numpy as np

from encircle.analysis.patterns import is_per_channel, with_constant
from encircle.ir import FLOAT32, INT8, UINT8, Array, Builder, Constant, DType, Graph, Op, Origin, Value
from encircle.passes.rewriting import Replacement, rewrite
from encircle.quantization.kernels.integer_builder import IntegerBuilder
from encircle.quantization.kernels.integer_io import retyped_input
from encircle.quantization.qparams import (
    SELECTIONS,
    QParams,
    downstream_qparams,
    symmetric_quantization,
    symmetric_zero_point,
)
from encircle.quantization.weights.rounding import int8_scales, to_int8
from encircle.targets.spec.target import Target

_ARITHMETIC = {"ADD": np.add, "SUB": np.subtract, "MUL": np.multiply, "DIV": np.divide}


def pixel_type_of(graph: Graph, target: Target, *, calibrates: bool, keeps_scales: bool) -> DType:
    """Return the first of uint8, int8 and float32 in which the target takes an image."""
    q, limits = IntegerBuilder(Builder(graph), target), target.host.tensors

    def takes_quantized(dtype: DType) -> bool:
        is_only_for_outputs = dtype in limits.outputs and dtype not in limits.inputs
        return keeps_scales and not is_only_for_outputs and q.has_kernel("QUANTIZE", dtype, _qparams_of_pixels(dtype))

    if UINT8 in limits.inputs or (_is_integer_model(graph, calibrates) and takes_quantized(UINT8)):
        return UINT8
    return INT8 if takes_quantized(INT8) else FLOAT32


def _is_integer_model(graph: Graph, calibrates: bool) -> bool:
    return calibrates or any(op.kind == "QUANTIZE" for op in graph.ops)


def _qparams_of_pixels(dtype: DType) -> QParams:
    return QParams(INT8, 1.0, -symmetric_zero_point(dtype))


def read_pixels_as_quantized(graph: Graph, target: Target, image_type: DType, *, calibrates: bool) -> None:
    """Drop the casts of such inputs, so that an integer model needs no float operator. An image gets `image_type`."""
    is_integer_model = _is_integer_model(graph, calibrates)
    pixels = []
    with graph.inserting():
        for index, x in enumerate(graph.inputs):
            if x.dtype not in (UINT8, INT8) or not _is_only_cast(x):
                continue
            is_image = graph.interface.image is not None and graph.interface.image.name == x.name
            q = IntegerBuilder(Builder(graph, Origin("", "", x.name or "")), target)
            dtype, qparams = image_type if is_image else x.dtype, _qparams_of_pixels(x.dtype)
            if (is_integer_model or dtype != x.dtype) and q.has_kernel("QUANTIZE", dtype, qparams):
                real = q.dequantize(retyped_input(graph, index, dtype), qparams)
                pixels.append(q.dequantize(q.quantize(real, qparams, INT8), qparams))
                _skip_casts(x, pixels[-1])
            elif is_image and dtype not in target.tensors.inputs:
                raise target.refusal(f"input '{x.name}'", f"{dtype} images; try --input-type int8 or float32")
    graph.prune()
    if pixels:
        rewrite(graph, lambda b, op: _normalization_as_layer(b, op, pixels))


def _is_only_cast(x: Value) -> bool:
    """Return whether every path from `x` leads through selections to a cast to float32."""

    def leads_to_cast(op: Op) -> bool:
        if op.kind == "CAST":
            return op.output.dtype == FLOAT32
        is_data = op.inputs == [x] or (op.kind == "GATHER" and op.inputs[1] is not x)
        return op.kind in SELECTIONS and is_data and all(map(_is_only_cast, op.outputs))

    return bool(x.users) and all(map(leads_to_cast, x.users))


def _skip_casts(x: Value, real: Value) -> None:
    """Let the selections between `x` and its casts work on the float tensor `real`, and drop the casts."""
    users = list(x.users)
    x.replace_with(real)
    for op in users:
        if op.kind == "CAST":
            op.output.replace_with(real)
            continue
        for result in op.outputs:
            result.dtype, result.name = FLOAT32, None
            _skip_casts(result, result)


def _normalization_as_layer(b: Builder, last: Op, pixels: list[Value]) -> Replacement:
    """Fuse the arithmetic between the pixels and a source's first QUANTIZE into one layer, as it has no scales."""
    chain: list[Op] = []
    op = last
    while x := _input_of_pixelwise(op):
        chain.insert(0, op)
        if x in pixels or not x.producer:
            break
        op = x.producer
    if not x or x not in pixels or x.rank != 4 or not downstream_qparams(last.outputs):
        return None
    channels = x.shape[-1]
    if not isinstance(channels, int) or channels > 4:
        return None
    # The affine map is known by where it takes 0 and each unit vector.
    points: Array = np.eye(channels + 1, channels, -1)
    for op in chain:
        points = _applied(op, points)
    bias, matrix = points[0], (points[1:] - points[0]).T
    scales = int8_scales(matrix, 0)
    if not (np.isfinite(points).all() and scales.all()):
        return None
    rounded = to_int8(Constant.of(matrix.reshape(channels, 1, 1, channels)), scales, 0)
    quantization = symmetric_quantization(rounded.scales.load(), 0)
    weights = b.emit("DEQUANTIZE", Value.holding(rounded.codes), quantization=quantization)
    return b.emit("CONV_2D", x, weights, b.constant(bias, FLOAT32), padding="VALID", strides=(1, 1), dilations=(1, 1))


def _input_of_pixelwise(op: Op) -> Value | None:
    """Return the tensor that `op` reads, if it applies the same affine map to every pixel."""
    if op.kind == "REVERSE_V2" and op.attrs["axes"] == (3,):
        x = op.inputs[0]
    elif op.kind in _ARITHMETIC and (found := with_constant(op)) and is_per_channel(found[1]):
        x = found[0]
    else:
        return None
    return x if x.shape == op.output.shape and not op.activation else None


def _applied(op: Op, points: Array) -> Array:
    if op.kind == "REVERSE_V2":
        return points[:, ::-1]
    operands = [x.array.ravel() if x.constant else points for x in op.inputs]
    with np.errstate(all="ignore"):
        result: Array = _ARITHMETIC[op.kind](*operands)
    return result
