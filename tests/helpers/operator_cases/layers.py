"""Cases of onnxruntime's fused float layers and normalizations."""

import numpy as np
from onnx import TensorProto

from helpers.checks import Fed
from helpers.operator_cases.drawing import MEANS, Case, cases

PARAMETERS = {"Relu": "", "Tanh": "", "Sigmoid": "", "LeakyRelu": "alpha", "HardSigmoid": "alpha beta"}
GEMM_PARAMETERS = PARAMETERS | {
    "Softplus": "",
    "Softsign": "",
    "Elu": "alpha",
    "ThresholdedRelu": "alpha",
    "Selu": "alpha gamma",
    "ScaledTanh": "alpha beta",
    "ParametricSoftplus": "alpha beta",
}


def window(draw, *, dilates=True):
    """Return the attributes of a window of 3 by 2."""
    auto_pad = draw.maybe("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    is_explicit = auto_pad in (None, "NOTSET")
    settings = {"kernel_shape": [3, 2], "auto_pad": auto_pad, "strides": draw.maybe([2, 1], [2, 2])}
    settings["pads"] = draw.maybe([1, 0, 2, 1], [1, 1, 1, 1]) if is_explicit else None
    return settings | ({"dilations": draw.maybe([1, 2])} if dilates and is_explicit else {})


@cases("com.microsoft::FusedConv", count=16)
def fused_conv(draw, _):
    group, activation = draw.maybe(1, 2, 4), draw.one_of(None, "Clip", *PARAMETERS)
    parameters = [-1.0, 0.5] if activation == "Clip" else [0.3, 0.4][: len(PARAMETERS.get(activation, "").split())]
    settings, addend = window(draw), None
    if settings["auto_pad"] in ("SAME_UPPER", "SAME_LOWER"):
        addend = Fed(draw.floats(2, 4, *(6 // stride for stride in settings["strides"] or (1, 1))))
    arguments = draw.floats(2, 4, 6, 6), draw.floats(4, 4 // (group or 1), 3, 2), draw.maybe(draw.floats(4)), addend
    return Case(*arguments, group=group, activation=activation, activation_params=parameters or None, **settings)


@cases("com.microsoft::FusedGemm", count=20)
def fused_gemm(draw, _):
    activation, flips = draw.one_of(*GEMM_PARAMETERS), {"transA": draw.flag(), "transB": draw.flag()}
    settings = {f"activation_{name}": draw.one_of(0.3, 1.5) for name in GEMM_PARAMETERS[activation].split()}
    x, y = draw.floats(3, 4, scale=draw.one_of(1, 1, 50)), draw.floats(4, 5)
    addend = draw.maybe(*(draw.floats(*shape) for shape in [(), (5,), (3, 1), (3, 5)]))
    settings |= {"alpha": draw.maybe(0.5), "beta": draw.maybe(0.0, 2.0), "activation": activation}
    return Case(x.T if flips["transA"] else x, y.T if flips["transB"] else y, addend, **flips, **settings)


@cases("com.microsoft::FusedMatMul", "com.microsoft::TransposeMatMul", count=12)
def fused_matmul(draw, op_type):
    settings, factors = {"alpha": draw.maybe(0.3)}, []
    moves_batch = op_type == "FusedMatMul" and draw.flag()
    for name, matrix in (("A", (3, 4)), ("B", (4, 5))):
        factor = draw.floats(*((2, 6) if moves_batch else draw.one_of((), (6,), (2, 1))), *matrix)
        settings[f"trans{name}"] = draw.flag()
        factor = factor.swapaxes(-1, -2) if settings[f"trans{name}"] else factor
        if moves_batch and draw.flag():
            factor, settings[f"transBatch{name}"] = np.moveaxis(factor, -2, 0), 1
        factors.append(draw.one_of(factor, Fed(factor)))
    return Case(*factors, **settings)


@cases(*(f"com.microsoft::{name}Gelu" for name in ("", "Bias", "Fast", "Quick")), count=4)
def gelu(draw, op_type):
    x = draw.floats(2, 3, 8, scale=draw.one_of(1e-3, 1, 1, 1000))
    bias = {"BiasGelu": draw.floats(8), "FastGelu": draw.maybe(draw.floats(8))}.get(op_type)
    settings = {"alpha": draw.maybe(1.0, -0.5)} if op_type == "QuickGelu" else {}
    return Case(x, *([] if bias is None else [bias]), **settings)


@cases("com.microsoft::Trilu", count=6)
def triangle(draw, _):
    k = draw.integers(-3, 3, *draw.one_of((), (1,)))
    return Case(draw.floats(2, 3, 4), draw.maybe(k, Fed(k)), upper=draw.maybe(0, 1))


@cases("com.microsoft::GridSample", count=16)
def grid_sample(draw, _):
    settings = {"mode": draw.maybe("bilinear", "nearest", "bicubic"), "align_corners": draw.flag()}
    settings["padding_mode"] = draw.maybe("zeros", "border", "reflection")
    return Case(draw.floats(2, 2, 4, 5), Fed(draw.floats(2, 3, 3, 2)), **settings)


def around_a_mean(draw):
    """Return a mean, and a tolerance for the digits that float32 loses in the deviations from it."""
    mean = draw.one_of(0, *MEANS[:2])
    return mean, 1e-4 if mean else 1e-5


@cases("com.microsoft::SkipLayerNormalization", "com.microsoft::SkipSimplifiedLayerNormalization", count=8)
def skip_normalization(draw, op_type):
    mean, tolerance = around_a_mean(draw)
    skip = draw.floats(*draw.one_of((2, 3, 8), (1, 3, 8), (3, 8)))
    optional = [draw.maybe(draw.floats(8)) for _ in range(1 if "Simplified" in op_type else 2)]
    arguments = draw.floats(2, 3, 8) + mean, Fed(skip), draw.floats(8), *optional
    return Case(*arguments, epsilon=draw.maybe(0.1), outputs=draw.one_of(1, 4), tolerance=tolerance)


def token_mask(draw):
    """Rows are padded on either side."""
    flags = np.int32(np.arange(4) < draw.integers(0, 4, 2, 1))
    return Fed(draw.one_of(flags, flags[:, ::-1]))


@cases("com.microsoft::EmbedLayerNormalization", count=10)
def embed(draw, _):
    mean, tolerance = around_a_mean(draw)
    segments = draw.maybe(draw.floats(2, 8))
    segment_ids = None if segments is None else Fed(draw.integers(0, 1, 2, 4, dtype=np.int32))
    positions = draw.maybe(Fed(draw.integers(0, 4, draw.one_of(1, 2), 4, dtype=np.int32)))
    tables = draw.floats(6, 8) + mean, draw.floats(5, 8), segments, draw.floats(8), draw.floats(8)
    arguments = draw.integers(0, 5, 2, 4, dtype=np.int32), segment_ids, *tables, draw.maybe(token_mask(draw)), positions
    settings = {"epsilon": draw.maybe(0.1), "mask_index_type": draw.flag(), "outputs": draw.one_of(2, 3)}
    return Case(*arguments, types=[TensorProto.FLOAT, TensorProto.INT32], tolerance=tolerance, **settings)
