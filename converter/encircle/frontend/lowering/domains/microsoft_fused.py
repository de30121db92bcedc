"""Lowers onnxruntime's layers and normalizations that are fused with a bias, a sum or an activation."""

from encircle.errors import invalid_unless, unsupported_unless
from encircle.frontend.lowering.engine.registry import lowering, refuse
from encircle.frontend.lowering.engine.scope import Node, lower_as
from encircle.frontend.lowering.families.activations import gelu, swish
from encircle.frontend.lowering.families.convolution import conv
from encircle.frontend.lowering.families.generators import trilu
from encircle.frontend.lowering.families.normalization import layer_normalization
from encircle.frontend.lowering.families.products import gemm, matmul
from encircle.frontend.lowering.families.sampling import grid_sample
from encircle.frontend.lowering.helpers.arguments import shaped
from encircle.frontend.lowering.helpers.sliding_windows import Ints
from encircle.ir import INT32, Builder, Value
from encircle.ir.builder import axis_of

_ACTIVATIONS = {
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "HardSwish": (),
    "LeakyRelu": ("alpha",),
    "ParametricSoftplus": ("alpha", "beta"),
    "Relu": (),
    "ScaledTanh": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Sigmoid": (),
    "Softplus": (),
    "Softsign": (),
    "Tanh": (),
    "ThresholdedRelu": ("alpha",),
}
"""These activations can be fused, and take these attributes."""
refuse(
    "com.microsoft.nchwc::*",
    because="onnxruntime laid this file out for one machine's CPU; convert the original model instead",
)
refuse(
    *(f"com.microsoft::{name}" for name in ("BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch")),
    because="the search for tokens is the app's part; convert the decoder inside it",
)
lowering("com.microsoft::GridSample", limits="floats only")(grid_sample)


@lowering("SimplifiedLayerNormalization")
def simplified(
    b: Builder, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Value, Value]:
    mean_square = b.reduce("MEAN", b.mul(x, x), range(axis_of(axis, x.rank), x.rank))
    inverse = b.emit("RSQRT", b.add(mean_square, epsilon))
    return b.mul(b.mul(x, inverse), scale), inverse


@lowering("com.microsoft::SkipLayerNormalization")
def skip(
    b: Builder,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    total = _sum(b, x, bias, skip)
    return *layer_normalization(b, total, gamma, beta, epsilon=epsilon), total


@lowering("com.microsoft::SkipSimplifiedLayerNormalization")
def skip_simplified(
    b: Builder, x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    total = _sum(b, x, bias, skip)
    y, inverse = simplified(b, total, gamma, epsilon=epsilon)
    return y, b.full(inverse.shape, 0, inverse.dtype), inverse, total


def _sum(b: Builder, x: Value, bias: Value | None, skip: Value) -> Value:
    """Add `bias` and `skip` to `x`. The bias comes first, so that it can be fused into the layer that made `x`."""
    return b.add(b.add(x, bias) if bias else x, skip)


@lowering("com.microsoft::EmbedLayerNormalization")
def embed(
    b: Builder,
    input_ids: Value,
    segment_ids: Value | None,
    words: Value,
    position_table: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, Value, Value]:
    batch, count = shaped(b, input_ids, "input_ids", None, None).shape
    invalid_unless(bool(segment_ids) == bool(segments), "segment_ids and their table come together")
    total = b.add(b.gather(words, input_ids, 0), b.gather(position_table, position_ids or b.arange(count), 0))
    if segment_ids and segments:
        total = b.add(total, b.gather(segments, segment_ids, 0))
    total = shaped(b, total, "the sum of the embeddings", batch, count, None)
    if mask:
        lengths = b.reduce("SUM", b.cast(b.equal(mask, 1), INT32), [1], keep_dims=False)
    else:
        lengths = b.full([batch], 0, INT32)
    return layer_normalization(b, total, gamma, beta, epsilon=epsilon)[0], b.reshape(lengths, [batch]), total


def _activated(b: Builder, node: Node, x: Value, activation: str, attributes: dict[str, float | None]) -> Value:
    unsupported_unless(not activation or activation in _ACTIVATIONS, f"the activation '{activation}' is not supported")
    return lower_as(b, node, activation, x, **attributes) if activation else x


@lowering("com.microsoft::FusedConv", limits="the weights have a known shape")
def fused_conv(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    addend: Value | None = None,
    *,
    node: Node,
    activation: str = "",
    activation_params: tuple[float, ...] = (),
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    invalid_unless(x.rank == weights.rank > 2, "{} cannot be convolved with {}", x, weights)
    lengths = {len(dilations), len(kernel_shape), len(strides), len(pads) / 2}
    invalid_unless(lengths <= {0, x.rank - 2}, "its attributes do not fit {}", x)
    window = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    y = conv(b, x, weights, bias, auto_pad=auto_pad, group=group, **window)
    y = b.add(y, addend) if addend else y
    if activation == "Clip":
        invalid_unless(len(activation_params) == 2, "Clip needs two activation_params")
        return b.clip(y, *activation_params)
    names = _ACTIVATIONS.get(activation, ())
    return _activated(b, node, y, activation, dict(zip(names, activation_params, strict=False)))


@lowering("com.microsoft::FusedGemm")
def fused_gemm(
    b: Builder,
    x: Value,
    y: Value,
    addend: Value | None = None,
    *,
    node: Node,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    invalid_unless(x.rank == 2, "{} is no matrix", x)
    product = gemm(b, x, y, addend, alpha=alpha, beta=beta, transA=transA, transB=transB)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _activated(b, node, product, activation, {name: given[name] for name in _ACTIVATIONS.get(activation, ())})


@lowering("com.microsoft::FusedMatMul", "com.microsoft::TransposeMatMul")
def fused_matmul(
    b: Builder,
    x: Value,
    y: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def oriented(factor: Value, batches_first: int, transposed: int) -> Value:
        factor = b.move_axis(factor, 0, -2) if batches_first else factor
        return b.move_axis(factor, -1, -2) if transposed and factor.rank > 1 else factor

    return b.mul(matmul(b, oriented(x, transBatchA, transA), oriented(y, transBatchB, transB)), alpha)


@lowering("com.microsoft::Gelu", "com.microsoft::BiasGelu")
def exact_gelu(b: Builder, x: Value, bias: Value | None = None) -> Value:
    return gelu(b, b.add(x, bias) if bias else x)


@lowering("com.microsoft::FastGelu")
def fast_gelu(b: Builder, x: Value, bias: Value | None = None) -> Value:
    return gelu(b, b.add(x, bias) if bias else x, approximate="tanh")


@lowering("com.microsoft::GemmFastGelu")
def gemm_fast_gelu(b: Builder, x: Value, weights: Value, bias: Value | None = None) -> Value:
    return fast_gelu(b, matmul(b, x, weights), bias)


@lowering("com.microsoft::QuickGelu")
def quick_gelu(b: Builder, x: Value, *, alpha: float = 1.702) -> Value:
    return swish(b, x, alpha=alpha)


@lowering("com.microsoft::BiasSplitGelu")
def bias_split_gelu(b: Builder, x: Value, bias: Value) -> Value:
    total = b.add(x, bias)
    invalid_unless(total.rank, "a scalar cannot be split")
    linear, gate = b.split(total, -1, [total.shape[-1] // 2] * 2)
    return b.mul(linear, gelu(b, gate))


@lowering("com.microsoft::BiasAdd")
def bias_add(b: Builder, x: Value, bias: Value, skip: Value) -> Value:
    return b.add(b.add(x, bias), skip)


@lowering("com.microsoft::Trilu")
def triangle(b: Builder, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    invalid_unless(x.rank > 1, "{} is no matrix", x)
    return trilu(b, x, k and b.reshape(k, ()), upper=upper)


@lowering("com.microsoft::NhwcMaxPool")
def max_pool_channels_last(b: Builder, x: Value, *, node: Node, **attributes: object) -> Value:
    return b.move_axis(lower_as(b, node, "MaxPool", b.move_axis(x, -1, 1), **attributes), 1, -1)
