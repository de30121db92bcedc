"""Lowers onnxruntime's attention for decoders: GroupQueryAttention and RotaryEmbedding."""

import math

from encircle.errors import invalid_unless, unsupported_unless
from encircle.frontend.lowering.domains.microsoft_attention import LOWEST, require_flags
from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.engine.scope import Node
from encircle.frontend.lowering.families.attention import Buffer, attend, grown, join_heads, rotated, split_heads
from encircle.frontend.lowering.families.normalization import rms_normalization
from encircle.frontend.lowering.helpers.arguments import shaped
from encircle.frontend.lowering.helpers.sorting import positions
from encircle.ir import FLOAT32, INT32, Builder, Dim, Value, dims

_QUANTIZED_CACHE = "k_quant_type, v_quant_type, k_scale, v_scale, kv_cache_bit_width"


@lowering("com.microsoft::RotaryEmbedding", limits="scale is 1")
def rotary_embedding(
    b: Builder,
    x: Value,
    position_ids: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """Rotate `x` by position. If `position_ids` is a single number, it is the position of the first token."""
    unsupported_unless(scale == 1, "scale is not supported: onnxruntime's kernels ignore it")
    require_flags(interleaved=interleaved)
    invalid_unless(x.rank > 2 and cos.rank == 2 and cos.size != 0, "{} cannot be turned by the table {}", x, cos)
    turned = rotary_embedding_dim or 2 * cos.shape[1]
    heads = split_heads(b, x, num_heads or x.shape[-1] // turned)
    if position_ids.rank < 2:
        first = b.reshape(b.cast(position_ids, INT32), ())
        position_ids = b.add(positions(b, heads.shape[2], 1, 2), first)
    y = _rotated(b, heads, cos, sin, position_ids, interleaved, turned)
    return y if x.rank == 4 else join_heads(b, y)


def _rotated(
    b: Builder, heads: Value, cos: Value, sin: Value, token_positions: Value, interleaved: int, turned: Dim
) -> Value:
    too_wide = dims.at_least(turned, dims.minimum(heads.shape[3], 2 * cos.shape[1]) + 1)
    fits = not too_wide and token_positions.rank == sin.rank == 2
    invalid_unless(fits, "the tables {} and {} and the positions do not fit {}", cos, sin, heads)
    cos, sin = (b.gather(_rows_of_width(b, table, turned // 2), token_positions, 0) for table in (cos, sin))
    return rotated(b, heads, cos, sin, interleaved=interleaved, turned=turned)


def _rows_of_width(b: Builder, table: Value, width: Dim) -> Value:
    """Return `table` with rows of `width`, since onnxruntime's kernels use that stride even if the rows are wider."""
    rows = table.shape[0]
    if table.shape[1] == width:
        return table
    return b.reshape(b.slice(b.reshape(table, [table.size]), 0, 0, rows * width), (rows, width))


@lowering("com.microsoft::GroupQueryAttention", limits="no quantized cache, sliding_window_cache or query_seqlens")
def group_query_attention(
    b: Builder,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_sequence_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    node: Node,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> tuple[Value, Value, Value, Value]:
    """Attend to a cache that may be longer than its contents. `seqlens_k` is the index of each batch's last token."""
    is_plain = k_quant_type == v_quant_type == "NONE" and not (k_scale or v_scale or kv_cache_bit_width)
    unsupported_unless(is_plain, f"a quantized cache ({_QUANTIZED_CACHE}) is not supported")
    unsupported_unless(not sliding_window_cache, "sliding_window_cache is not supported")
    unsupported_unless(not query_seqlens, "query_seqlens is not supported")
    require_flags(causal=causal, do_rotary=do_rotary, rotary_interleaved=rotary_interleaved)
    has_window, local_window_size = local_window_size >= 0, min(local_window_size, dims.INT32_MAX)
    invalid_unless(not has_window or (causal and local_window_size), "local_window_size must be positive, and causal 1")
    invalid_unless(not node.wants(3) or qk_output in (1, 2), "its fourth output needs a qk_output of 1 or 2")
    invalid_unless(bool(q_norm_weight) == bool(k_norm_weight), "q_norm_weight and k_norm_weight come together")
    queries, keys, values = _heads(b, query, key, value, num_heads, kv_num_heads)
    batch, _, count, _ = queries.shape
    [total] = b.as_dims(b.reshape(total_sequence_length, [1]))
    ends = b.add(b.reshape(b.cast(seqlens_k, INT32), (batch, 1)), 1)
    kept = b.maximum(b.sub(ends, count), 0)  # A first prompt may be padded at its end.
    token_positions = b.add(kept, b.arange(count))

    if q_norm_weight and k_norm_weight:
        queries = rms_normalization(b, queries, q_norm_weight, epsilon=q_norm_epsilon or qk_norm_epsilon)
        keys = rms_normalization(b, keys, k_norm_weight, epsilon=k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        invalid_unless(cos and sin and cos.rank == 2, "do_rotary needs two tables of two axes")
        assert cos and sin
        turns = _turns(b, position_ids, count, total) if position_ids else token_positions
        queries, keys = (_rotated(b, x, cos, sin, turns, rotary_interleaved, 2 * cos.shape[1]) for x in (queries, keys))

    capacity = _capacity(b, node, seqlens_k, past_key)
    length = dims.maximum(capacity, total)
    buffer = Buffer(kept, capacity, length)
    keys, values = grown(b, past_key, keys, buffer), grown(b, past_value, values, buffer)
    sink = head_sink and b.reshape(head_sink, (num_heads, 1, 1))
    sink = sink or (b.constant(0, FLOAT32) if smooth_softmax == 1 else None)
    # onnxruntime's two CPU kernels differ for queries in the padding. The usual one moves their window on, takes the
    # lowest float for minus infinity, and gives zeros to a query that sees no key.
    is_usual_kernel = not (softcap or sink or node.wants(3))
    moves_on = is_usual_kernel and has_window and not dims.at_least(local_window_size, count)
    bias = _mask(b, token_positions, ends, length, causal, local_window_size, moves_on)
    if attention_bias:
        given = shaped(b, attention_bias, "attention_bias", None, None, count, None)
        bias = b.add(bias, b.pad(b.slice(given, 3, 0, total), [(0, 0)] * 3 + [(0, length - total)]))
        bias = b.select(b.less(LOWEST, bias), bias, -math.inf) if is_usual_kernel else bias
    may_hide_all = moves_on or (is_usual_kernel and bool(attention_bias))
    result = attend(
        b, queries, keys, values, bias, scale=scale or None, softcap=softcap, sink=sink, may_hide_all=may_hide_all
    )
    scores = result.weights if qk_output == 2 else b.select(b.less(-math.inf, bias), result.scores, 0)
    return join_heads(b, result.heads), keys, values, b.slice(scores, 3, 0, total)


def _heads(b: Builder, query: Value, key: Value | None, value: Value | None, heads: int, groups: int) -> list[Value]:
    invalid_unless(0 < groups <= heads and heads % groups == 0, "{} heads do not make {} groups", heads, groups)
    invalid_unless(query.rank == 3 and bool(key) == bool(value), "it needs a query of three axes, and key with value")
    if not (key and value):
        return b.split(split_heads(b, query, heads + 2 * groups), 1, [heads, groups, groups])
    shape = (*query.shape[:2], query.shape[2] // heads * groups)
    shared = shaped(b, key, "key", *shape), shaped(b, value, "value", *shape)
    return [split_heads(b, query, heads), *(split_heads(b, x, groups) for x in shared)]


def _turns(b: Builder, position_ids: Value, count: Dim, total: Dim) -> Value:
    """Return the row of the rotary tables for each token. In a first prompt only the first of `position_ids` counts."""
    given = b.cast(position_ids, INT32)
    from_first = b.add(b.slice(b.reshape(given, [given.size]), 0, 0, 1), positions(b, count, 1, 2))
    return b.select(b.equal(b.sizes([total]), count), from_first, given)


def _capacity(b: Builder, node: Node, seqlens_k: Value, past: Value | None) -> Dim:
    """Return the length of the past. A dynamic one is taken from the first layer, so that all layers share one mask."""
    if past is None:
        return 0
    length = shaped(b, past, "past_key", None, None, None, None).shape[2]
    return length if isinstance(length, int) else node.scope.shared.setdefault((b.graph, seqlens_k), length)


def _mask(
    b: Builder, token_positions: Value, ends: Value, length: Dim, causal: int, window: int, moves_on: bool
) -> Value:
    """Return minus infinity for the keys that a query does not see."""
    stops = b.unsqueeze(b.minimum(b.add(token_positions, 1), ends) if causal else ends, 1, 3)
    seen = b.less(b.arange(length), stops)
    if window >= 0:
        starts = b.sub(b.unsqueeze(b.add(token_positions, 1), 1, 3) if moves_on else stops, window)
        seen = b.binary("LOGICAL_AND", seen, b.binary("GREATER_EQUAL", b.arange(length), starts))
    return b.select(seen, b.constant(0, FLOAT32), -math.inf)
