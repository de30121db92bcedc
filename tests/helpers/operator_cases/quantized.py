"""Cases of onnxruntime's operators on quantized tensors."""

import numpy as np
from onnx import TensorProto, helper

from helpers.checks import Fed
from helpers.operator_cases.drawing import Case, cases
from helpers.operator_cases.layers import token_mask, window

BYTES = (np.uint8, np.int8)
DYNAMIC = 0.03
"""onnxruntime rounds the input of a dynamic layer to 8 bits, and the file rounds it differently."""


def of_type(dtype):
    return {"types": [helper.np_dtype_to_tensor_dtype(np.dtype(dtype))]}


def scales(draw, *shape, around=0.02):
    return np.asarray(draw.rng.uniform(around / 2, around * 2, shape), np.float32)


def grid(draw, dtype, *shape, around=0.02, optional=False):
    """Return a scale and a zero point near the middle of the type."""
    zero_point = np.asarray(
        draw.integers(-20, 20, *shape) + (np.iinfo(dtype).max // 2 if np.iinfo(dtype).min == 0 else 0), dtype
    )
    return scales(draw, *shape, around=around), draw.maybe(zero_point) if optional else zero_point


def weights(draw, dtype, *shape):
    """They have 7 bits, since onnxruntime's sums of pairs saturate on some processors."""
    return draw.codes(dtype, *shape) // 2


@cases("com.microsoft::QuantizeLinear", "com.microsoft::DequantizeLinear", count=10)
def quantize(draw, op_type):
    dtype, axis = draw.one_of(*BYTES, np.int16, np.uint16), draw.maybe(0, 1, -1)
    shape = (2, 3, 4)
    scale, zero_point = grid(draw, dtype, *(() if axis is None else [shape[axis]]), optional=dtype == np.uint8)
    if op_type == "DequantizeLinear":
        return Case(draw.codes(dtype, *shape), scale, zero_point, axis=axis)
    return Case(draw.floats(*shape, scale=3), scale, zero_point, axis=axis, steps=1, **of_type(dtype))


@cases("com.microsoft::QLinearAdd", "com.microsoft::QLinearMul", count=6)
def binary(draw, _):
    dtype = draw.one_of(*BYTES)
    first, second, result = (grid(draw, dtype) for _ in range(3))
    y = draw.codes(dtype, *draw.one_of((2, 3, 4), (3, 1), ()))
    return Case(draw.codes(dtype, 2, 3, 4), *first, draw.one_of(y, Fed(y)), *second, *result, steps=1, **of_type(dtype))


@cases("com.microsoft::QLinearLeakyRelu", "com.microsoft::QLinearSigmoid", count=6)
def activation(draw, op_type):
    dtype = draw.one_of(*BYTES)
    grids = *grid(draw, dtype, optional=True), *grid(draw, dtype, optional=True)
    settings = {"alpha": draw.one_of(None, 0.3, 0.3, -0.5)} if op_type == "QLinearLeakyRelu" else {}
    return Case(draw.codes(dtype, 4, 16), *grids, steps=1, **settings, **of_type(dtype))


@cases("com.microsoft::QLinearSoftmax", count=8)
def softmax(draw, _):
    dtype = draw.one_of(*BYTES)
    grids = *grid(draw, dtype, optional=True), np.float32(1 / 256), dtype(np.iinfo(dtype).min)
    settings = {"opset_attribute": draw.one_of(11, 13), "axis": draw.maybe(0, 1, -1)}
    return Case(draw.codes(dtype, 2, 3, 4), *grids, steps=1, **settings, **of_type(dtype))


@cases("com.microsoft::QLinearAveragePool", "com.microsoft::QLinearGlobalAveragePool", count=14)
def average_pool(draw, op_type):
    dtype, settings = draw.one_of(*BYTES), {"channels_last": draw.flag()}
    if op_type == "QLinearAveragePool":
        settings |= window(draw, dilates=False) | {"ceil_mode": draw.flag(), "count_include_pad": draw.flag()}
    grids = *grid(draw, dtype), *grid(draw, dtype)
    return Case(draw.codes(dtype, 2, 6, 7, 6), *grids, steps=1, **settings, **of_type(dtype))


@cases("com.microsoft::NhwcMaxPool", count=10)
def max_pool(draw, _):
    dtype = draw.one_of(*BYTES)
    return Case(draw.codes(dtype, 2, 6, 7, 3), ceil_mode=draw.flag(), **window(draw), **of_type(dtype))


@cases("com.microsoft::QLinearConcat", count=4)
def concat(draw, _):
    dtype = draw.one_of(*BYTES)
    parts = [each for _ in range(2) for each in (Fed(draw.codes(dtype, 2, 3)), *grid(draw, dtype))]
    return Case(*grid(draw, dtype), *parts, axis=draw.one_of(0, -1), steps=1, **of_type(dtype))


@cases("com.microsoft::QLinearWhere", count=3)
def where(draw, _):
    dtype = draw.one_of(*BYTES)
    parts = [each for shape in [(2, 3), (3,)] for each in (Fed(draw.codes(dtype, *shape)), *grid(draw, dtype))]
    return Case(draw.floats(2, 3) > 0, *parts, *grid(draw, dtype), steps=1, **of_type(dtype))


@cases("com.microsoft::QLinearConv", count=10)
def conv(draw, _):
    dtype, group = draw.one_of(*BYTES), draw.maybe(2, 4)
    kernel = weights(draw, np.int8, 4, 4 // (group or 1), 3, 2), scales(draw, *draw.one_of((), (4,))), np.int8(0)
    bias = draw.maybe(draw.integers(-2000, 2000, 4, dtype=np.int32))
    arguments = draw.codes(dtype, 2, 4, 6, 4), *grid(draw, dtype), *kernel, *grid(draw, dtype, around=0.1), bias
    return Case(*arguments, group=group, channels_last=draw.flag(), steps=1, **window(draw), **of_type(dtype))


@cases("com.microsoft::QGemm", count=14)
def gemm(draw, _):
    dtype, weight_type = draw.one_of((np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8))
    flips = {"transA": draw.flag(), "transB": draw.flag()}
    x, w = draw.codes(dtype, 3, 4), weights(draw, weight_type, 4, 5)
    bias = draw.maybe(*(draw.integers(-2000, 2000, *shape, dtype=np.int32) for shape in [(5,), (3, 1), (3, 5), ()]))
    result = draw.maybe(grid(draw, dtype, around=0.1)) or ()
    first = x.T if flips["transA"] else x, *grid(draw, dtype)
    second = w.T if flips["transB"] else w, *grid(draw, weight_type, *draw.one_of((), (5,)))
    settings = flips | of_type(dtype if result else np.float32)
    return Case(*first, *second, bias, *result, alpha=draw.maybe(0.5, -2.0), steps=1, **settings)


@cases("com.microsoft::MatMulIntegerToFloat", "com.microsoft::DynamicQuantizeMatMul", count=10)
def float_product(draw, op_type):
    dtype = draw.one_of(*BYTES)
    w, bias = weights(draw, dtype, 16, 5), draw.maybe(draw.floats(5))
    scale, zero_point = grid(draw, dtype, *draw.one_of((), (5,)), optional=True)
    if op_type == "DynamicQuantizeMatMul":
        return Case(draw.floats(2, 3, 16), w, scale, zero_point, bias, tolerance=DYNAMIC)
    x_scale, x_zero = grid(draw, np.uint8, optional=True)
    return Case(draw.codes(np.uint8, 2, 3, 16), draw.one_of(w, Fed(w)), x_scale, scale, x_zero, zero_point, bias)


@cases("com.microsoft::MatMulNBits", count=20)
def block_product(draw, _):
    bits, block_size, depth = draw.one_of(None, 2, 4, 8), draw.one_of(16, 32), draw.one_of(32, 40, 96)
    blocks, width = -(-depth // block_size), bits or 4
    zero_points = draw.maybe(draw.codes(np.uint8, 5, -(-blocks * width // 8)))
    groups = None
    if width == 4:
        zero_points = draw.one_of(zero_points, draw.floats(5, blocks) + 8)
        groups = draw.maybe(
            draw.rng.permutation(np.arange(depth, dtype=np.int32) // block_size),
            draw.integers(0, blocks - 1, depth, dtype=np.int32),
        )
    if groups is not None and zero_points is not None:  # onnxruntime 1.32 drops packed ones beside g_idx
        zero_points = draw.floats(5, blocks) + 8
    packed = draw.codes(np.uint8, 5, blocks, block_size * width // 8)
    arguments = (
        draw.floats(2, 3, depth),
        packed,
        scales(draw, 5, blocks),
        zero_points,
        groups,
        draw.maybe(draw.floats(5)),
    )
    level = draw.maybe(0, 1, 4)
    settings = {"K": depth, "N": 5, "bits": bits, "block_size": block_size, "weight_prepacked": draw.rarely(0)}
    return Case(*arguments, accuracy_level=level, tolerance=DYNAMIC if level == 4 else 1e-5, **settings)


@cases("com.microsoft::GatherBlockQuantized", count=14)
def block_lookup(draw, _):
    bits, block_size, width = draw.maybe(2, 4, 8), draw.one_of(16, 32), draw.one_of(32, 48)
    blocks, indices = -(-width // block_size), Fed(draw.integers(-4, 3, 2, 3, dtype=draw.one_of(np.int32, np.int64)))
    if draw.flag():
        table = draw.codes(np.uint8, 6, width * (bits or 4) // 8)
        zero_points = draw.maybe(draw.codes(np.uint8, 6, -(-blocks * (bits or 4) // 8)))
        return Case(
            table, indices, scales(draw, 6, blocks), zero_points, bits=bits, block_size=block_size, constant_first=True
        )
    code, low = draw.one_of((TensorProto.INT4, -8), (TensorProto.UINT4, 0))
    axis, dtype = draw.one_of(0, 1, -1), helper.tensor_dtype_to_np_dtype(code)
    table, scale, zero_points = (
        draw.integers(low, low + 15, 6, width),
        scales(draw, 6, blocks),
        draw.integers(low, low + 15, 6, blocks),
    )
    table, scale, zero_points = (
        each if axis else each.T for each in (table.astype(dtype), scale, zero_points.astype(dtype))
    )
    settings = {"quantize_axis": axis, "gather_axis": draw.maybe(0, 1, -1), "block_size": block_size}
    return Case(table, indices, scale, draw.maybe(zero_points), constant_first=True, **settings)


@cases("com.microsoft::QEmbedLayerNormalization", count=6)
def embed(draw, _):
    dtype, has_segments = np.uint8, draw.flag()
    shapes = [(6, 8), (5, 8), (2, 8) if has_segments else None, (8,), (8,)]
    parts = [(draw.codes(dtype, *shape), *grid(draw, dtype)) if shape else (None,) * 3 for shape in shapes]
    tables, table_scales, zero_points = zip(*parts, strict=True)
    ids = (
        draw.integers(0, 5, 2, 4, dtype=np.int32),
        Fed(draw.integers(0, 1, 2, 4, dtype=np.int32)) if has_segments else None,
    )
    arguments = *ids, *tables, draw.maybe(token_mask(draw)), *table_scales, *zero_points
    return Case(*arguments, epsilon=draw.maybe(0.1), outputs=2, types=[TensorProto.FLOAT, TensorProto.INT32])


@cases("com.microsoft::DynamicQuantizeLSTM", count=10)
def lstm(draw, _):
    direction, dtype = draw.maybe("forward", "reverse", "bidirectional"), draw.one_of(*BYTES)
    count = 2 if direction == "bidirectional" else 1
    grid_shape = draw.one_of((count,), (count, 16))
    zero_point = np.full(grid_shape, 64 if dtype == np.uint8 else 0, dtype)
    grids = [each for _ in range(2) for each in (scales(draw, *grid_shape, around=0.004), zero_point)]
    states = [draw.maybe(Fed(draw.floats(count, 2, 4, scale=0.5))) for _ in range(2)]
    optional = (
        draw.maybe(draw.floats(count, 32)),
        draw.maybe(Fed(np.int32([2, 3]))),
        *states,
        draw.maybe(draw.floats(count, 12)),
    )
    settings = {"direction": direction, "hidden_size": 4, "clip": draw.maybe(0.7), "input_forget": draw.flag()}
    if draw.flag():
        settings["activations"] = ["HardSigmoid", "Tanh", "ScaledTanh"] * count
        settings |= {"activation_alpha": [0.3, 0.9] * count, "activation_beta": [0.4, 1.2] * count}
    arguments = draw.floats(3, 2, 6), weights(draw, dtype, count, 6, 16), weights(draw, dtype, count, 4, 16)
    return Case(*arguments, *optional, *grids, outputs=3, tolerance=DYNAMIC, **settings)
