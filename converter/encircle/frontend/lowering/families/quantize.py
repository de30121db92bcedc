"""Lowers QuantizeLinear and DequantizeLinear.

What an integer kernel could use becomes QUANTIZE or DEQUANTIZE: constant quantization parameters, per tensor for an
activation, and per tensor or per channel for weights. All else is lowered to arithmetic.
"""

import ml_dtypes
import numpy as np
from onnx import TensorProto

from encircle.errors import InvalidModelError, invalid_unless, unsupported_unless
from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.engine.scope import Node
from encircle.frontend.lowering.helpers.quantized_weights import compact_weights, is_quantized_constant
from encircle.frontend.lowering.tensors import declared_type
from encircle.frontend.onnx.walk import all_nodes
from encircle.ir import FLOAT32, INT8, INT16, UINT8, Builder, Quantization, Value, is_integer
from encircle.ir.builder import axis_of
from encircle.ir.compact_weights import compact_of
from encircle.ir.dtypes import UINT16
from encircle.ir.quantize_in_float import from_quantized, to_quantized

KERNEL_TYPES = (INT8, UINT8, INT16, UINT16)
SUB_BYTE_TYPES = ("int2", "uint2", "int4", "uint4")


@lowering(
    "QuantizeLinear",
    "com.microsoft::QuantizeLinear",
    limits="floats of 8 bits or fewer only from constants; integers of 2 and 4 bits cannot leave the model",
)
def quantize(
    b: Builder,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Value:
    dtype = zero_point.dtype if zero_point else declared_type(output_dtype or TensorProto.UINT8)
    x, scale = b.cast(x, FLOAT32), b.cast(scale, FLOAT32)
    if dtype in KERNEL_TYPES and scale.size == 1 and not x.constant and (known := _parameters(scale, zero_point)):
        return b.emit("QUANTIZE", x, dtype=dtype, quantization=known)

    scale, offset = (spread(b, each, x, axis, block_size) for each in (scale, zero_point))
    if is_integer(dtype) or dtype.name in SUB_BYTE_TYPES:
        return b.cast(to_quantized(b, x, scale, offset, dtype), dtype if is_integer(dtype) else INT8)
    scaled = b.add(b.div(x, scale), offset)
    unsupported_unless(scaled.is_constant, f"no kernel rounds to {dtype}")
    largest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
    return b.cast(b.clip(scaled, -largest, largest) if saturate else scaled, dtype)


@lowering(
    "DequantizeLinear",
    "com.microsoft::DequantizeLinear",
    limits="floats of 8 bits or fewer, and integers of 2 and 4 bits, cannot be inputs of the model",
)
def dequantize_node(
    b: Builder,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    node: Node,
) -> Value:
    """Lower DequantizeLinear. Weights that no integer kernel can use become compact constants, also behind a Gather."""
    lookup = x.made_by("GATHER") if scale.size == 1 else None
    codes = lookup.inputs[0] if lookup else x
    if is_quantized_constant(codes, scale, zero_point) and (block_size or _quantizes_only_weights(node)):
        invalid_unless(block_size >= 0, "block_size is {}", block_size)
        along = axis_of(axis, codes.rank) if scale.size != 1 or block_size else 0
        weights = compact_weights(b, codes, scale, zero_point, along, 0 if scale.size == 1 else block_size)
        if compact_of(weights):
            return b.redo(lookup, weights, lookup.inputs[1])[0] if lookup else weights
    return dequantize(b, x, scale, zero_point, axis=axis, block_size=block_size)


def _quantizes_only_weights(node: Node) -> bool:
    shared = node.scope.shared
    if _quantizes_only_weights not in shared:
        kinds = {each.op_type for each in all_nodes(node.scope.model.proto.graph)}
        shared[_quantizes_only_weights] = not any(
            kind.startswith(("QuantizeLinear", "QLinear", "QGemm")) for kind in kinds
        )
    return bool(shared[_quantizes_only_weights])


def dequantize(
    b: Builder, x: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1, block_size: int = 0
) -> Value:
    scale = b.cast(scale, FLOAT32)
    unsupported_unless(x.is_constant or is_integer(x.dtype), f"no kernel reads {x.dtype}")
    if x.dtype.name in SUB_BYTE_TYPES:
        # Subtract the zero point now: the result fits in a byte, and kernels want weights without one.
        x, zero_point = b.cast(from_quantized(b, x, 1, spread(b, zero_point, x, axis, block_size)), INT8), None
    per_channel = scale.size != 1
    suits_kernels = x.dtype in KERNEL_TYPES and (not per_channel or (x.is_constant and not block_size))
    if suits_kernels and (known := _parameters(scale, zero_point, axis_of(axis, x.rank) if per_channel else None)):
        fits = not per_channel or scale.shape == (x.shape[axis],)
        invalid_unless(fits, "{} scales do not fit axis {} of {}", scale.size, axis, x)
        return b.emit("DEQUANTIZE", x, quantization=known)
    return from_quantized(b, x, *(spread(b, each, x, axis, block_size) for each in (scale, zero_point)))


def spread(b: Builder, parameter: Value | None, x: Value, axis: int, block_size: int = 0) -> Value:
    """Return a scale or zero point as floats that broadcast over `x`. An absent one is 0."""
    if parameter is None:
        return b.constant(0, FLOAT32)
    parameter = b.cast(parameter, FLOAT32)
    if parameter.size == 1:
        return b.reshape(parameter, ())
    axis = axis_of(axis, x.rank)
    if block_size:
        return b.gather(parameter, b.binary("FLOOR_DIV", b.arange(x.shape[axis]), block_size), axis)
    return b.reshape(parameter, parameter.shape + (1,) * (x.rank - axis - 1)) if parameter.rank == 1 else parameter


def _parameters(scale: Value, zero_point: Value | None, axis: int | None = None) -> Quantization | None:
    """Return the quantization parameters, or None unless they are constant and the scales are normal and positive."""
    if not scale.is_constant or scale.rank > 1 or (zero_point and not zero_point.is_constant):
        return None
    scales = scale.array.ravel()
    if not np.all(np.isfinite(scales) & (scales >= np.finfo(np.float32).tiny)):
        return None
    if zero_point and zero_point.size not in (1, scales.size):
        raise InvalidModelError(f"{zero_point.size} zero points do not fit {scales.size} scales")
    zero_points = np.broadcast_to(zero_point.array.ravel().astype(int) if zero_point else 0, scales.shape)
    return Quantization(tuple(scales.tolist()), tuple(zero_points.tolist()), axis)
