"""Normalizations that are fused with the sum before them."""

from encircle.errors import invalid_unless
from encircle.ir.builder import Builder, axis_of
from encircle.ir.dtypes import INT32
from encircle.ir.graph import Value
from encircle.lowering.arguments import shaped
from encircle.lowering.families.normalization import layer_normalization
from encircle.lowering.registry import lowering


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
    """The bias comes first, so that it can join the layer that made `x`."""
    return b.add(b.add(x, bias) if bias else x, skip)


@lowering("com.microsoft::EmbedLayerNormalization")
def embed(
    b: Builder,
    input_ids: Value,
    segment_ids: Value | None,
    words: Value,
    places: Value,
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
    total = b.add(b.gather(words, input_ids, 0), b.gather(places, position_ids or b.arange(count), 0))
    if segment_ids and segments:
        total = b.add(total, b.gather(segments, segment_ids, 0))
    total = shaped(b, total, "the sum of the embeddings", batch, count, None)
    if mask:
        lengths = b.reduce("SUM", b.cast(b.equal(mask, 1), INT32), [1], keep_dims=False)
    else:
        lengths = b.full([batch], 0, INT32)
    return layer_normalization(b, total, gamma, beta, epsilon=epsilon)[0], b.reshape(lengths, [batch]), total
