"""Lowers the attention of BERT and GPT-2, as onnxruntime's optimizer fuses it."""

import numpy as np

from encircle.errors import invalid_unless, unsupported_unless
from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.families.attention import Attended, attend, grown, join_heads, split_heads
from encircle.frontend.lowering.families.products import matmul
from encircle.frontend.lowering.helpers.arguments import shaped
from encircle.frontend.lowering.helpers.sliding_windows import Ints
from encircle.frontend.lowering.helpers.sorting import positions
from encircle.ir import FLOAT32, INT32, Builder, Dim, Value, dims

FILTER = -10000.0
LOWEST = float(np.finfo(FLOAT32).min)
LIMITS = "no do_rotary, past_present_share_buffer or mask of four axes, which onnxruntime runs only on GPUs"


def require_flags(**flags: int) -> None:
    """Refuse a flag other than 0 and 1, since onnxruntime's kernels differ on what it means."""
    for name, flag in flags.items():
        unsupported_unless(flag in (0, 1), f"attribute '{name}' is {flag}, not 0 or 1")


@lowering("com.microsoft::Attention", limits=LIMITS)
def attention(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = FILTER,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Ints = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, Value | None]:
    unsupported_unless(not do_rotary, "do_rotary is not supported")
    unsupported_unless(not past_present_share_buffer, "past_present_share_buffer is not supported")
    unsupported_unless(not past_sequence_length, "past_sequence_length is not supported")
    projected = matmul(b, shaped(b, x, "the input", None, None, None), shaped(b, weights, "the weights", None, None))
    sizes = qkv_hidden_sizes or [projected.shape[2] // 3] * 3
    invalid_unless(len(sizes) == 3, "qkv_hidden_sizes must be three numbers")
    parts = b.split(b.add(projected, bias) if bias else projected, 2, sizes)
    queries, keys, values = (split_heads(b, part, num_heads) for part in parts)
    if past:
        past = shaped(b, past, "past", 2, *keys.shape[:2], None, keys.shape[3])
        keys, values = grown(b, b.gather(past, 0, 0), keys), grown(b, b.gather(past, 1, 0), values)
    before = past.shape[3] if past else 0
    result = _attend(b, queries, keys, values, mask, attention_bias, before, unidirectional, mask_filter_value, scale)
    return join_heads(b, result.heads), b.stack([keys, values], 0) if keys.shape == values.shape else None


@lowering("com.microsoft::MultiHeadAttention", limits="no past_sequence_length or cache_indirection")
def multi_head_attention(
    b: Builder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = FILTER,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, Value, Value, Value]:
    is_shared = past_sequence_length or cache_indirection
    unsupported_unless(not is_shared, "past_sequence_length and cache_indirection are not supported")
    parts = [part for given in (query, key, value) if given for part in _unpacked(b, given)]
    is_whole = len(parts) == 3 and all(part.rank in (3, 4) for part in parts)
    invalid_unless(is_whole, "it needs a query, a key and a value, each of three or four axes")
    if bias:
        widths = [part.shape[2] if part.rank == 3 else num_heads * part.shape[-1] for part in parts]
        # Keys and values that have their heads already come from a cache, and hold their bias.
        pairs = zip(parts, b.split(bias, 0, widths), strict=True)
        parts = [b.add(part, share) if part.rank == 3 else part for part, share in pairs]
    queries, keys, values = (split_heads(b, part, num_heads) for part in parts)
    keys, values = grown(b, past_key, keys), grown(b, past_value, values)
    before = past_key.shape[2] if past_key else 0
    result = _attend(b, queries, keys, values, mask, attention_bias, before, unidirectional, mask_filter_value, scale)
    return join_heads(b, result.heads), keys, values, result.scores


def _unpacked(b: Builder, x: Value) -> list[Value]:
    """Unpack [batch, sequence, heads, 2 or 3, width] into tensors of [batch, sequence, heads * width]."""
    if x.rank != 5:
        return [x]
    batch, length, heads, count, width = x.shape
    invalid_unless(count in (2, 3), "{} holds neither two nor three tensors", x)
    assert isinstance(count, int)
    return [b.reshape(part, (batch, length, heads * width)) for part in b.split(x, 3, [1] * count)]


def _attend(
    b: Builder,
    queries: Value,
    keys: Value,
    values: Value,
    mask: Value | None,
    attention_bias: Value | None,
    past: Dim,
    causal: int,
    filtered: float,
    scale: float,
) -> Attended:
    """Attend with onnxruntime's masks. They only add `filtered`, so a fully masked query still attends to its keys."""
    require_flags(unidirectional=causal)
    batch, _, count, _ = queries.shape
    total, zero = keys.shape[2], b.constant(0, FLOAT32)
    bias = mask and b.select(_unmasked(b, mask, batch, total), zero, filtered)
    if causal and count != 1:
        query_positions = positions(b, count, 0, 2)
        last = b.add(query_positions, past)
        if total != past + count:  # The last query sees every key, also where there are more keys than queries.
            last = b.select(b.equal(query_positions, count - 1), total, last)
        bias = b.select(b.less(last, b.arange(total)), LOWEST, bias or zero)
    if attention_bias:
        attention_bias = shaped(b, attention_bias, "attention_bias", None, None, None, None)
        bias = b.add(bias, attention_bias) if bias else attention_bias
    return attend(b, queries, keys, values, bias, scale=scale or None)


def _unmasked(b: Builder, mask: Value, batch: Dim, total: Dim) -> Value:
    """Return which keys are visible. `mask` has a flag per key or per query and key, or lists ends and maybe starts."""
    unsupported_unless(1 <= mask.rank <= 3, f"a mask of {mask.rank} axes is not supported")
    mask = b.cast(mask, INT32)
    if mask.rank > 1:
        return b.unsqueeze(b.less(0, mask), *range(1, 5 - mask.rank))
    ends = b.reshape(b.slice(mask, 0, 0, batch), (batch, 1, 1, 1))
    seen = b.less(b.arange(total), ends)
    if dims.differ(mask.size, 2 * batch) or mask.size == batch:
        return seen
    # With dynamic dimensions, only the run tells whether there are starts.
    listed = b.gather(mask, b.minimum(b.add(positions(b, batch, 0, 4), batch), mask.size - 1), 0)
    starts = b.mul(listed, dims.if_equal(mask.size, 2 * batch, 1, 0))
    return b.binary("LOGICAL_AND", seen, b.binary("GREATER_EQUAL", b.arange(total), starts))
