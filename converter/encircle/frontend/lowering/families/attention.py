"""Lowers scaled dot-product attention, linear attention and rotary embeddings.

The attention operators of other domains are built from the same parts. Heads are [batch, heads, sequence, width].
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from encircle.errors import invalid_unless, unsupported_unless
from encircle.frontend.lowering.engine.registry import lowering, refuse
from encircle.frontend.lowering.engine.scope import Node
from encircle.frontend.lowering.helpers.arguments import fixed
from encircle.frontend.lowering.helpers.resampling import as_float
from encircle.ir import BOOL, FLOAT32, INT32, Builder, Dim, Value, dims
from encircle.ir.control_flow import Turn, iterate

refuse("ai.onnx.preview::FlexAttention", because="its definition is a preview that may still change")
_RULES = {(False, False): "linear", (True, False): "gated", (False, True): "delta", (True, True): "gated_delta"}
"""The key says whether the update rule takes a decay, and whether it takes a beta."""


class Attended(NamedTuple):
    """Holds the result of attention, and the stages of the scores that some operators give as outputs."""

    heads: Value
    products: Value
    capped: Value
    scores: Value
    weights: Value


class Buffer(NamedTuple):
    """Describes a cache of `before` rows, of which each batch has filled `kept`. Zeros pad the result to `after`."""

    kept: Value
    before: Dim
    after: Dim


def split_heads(b: Builder, x: Value, heads: Dim) -> Value:
    """Split [batch, sequence, heads * width] into heads, unless `x` has four axes already."""
    if x.rank == 4:
        return x
    invalid_unless(x.rank == 3, "{} must have three or four axes", x)
    invalid_unless(dims.bounds(heads)[1] > 0, "an input of three axes needs a number of heads")
    batch, length, hidden = x.shape
    return b.move_axis(b.reshape(x, (batch, length, heads, hidden // heads)), 2, 1)


def join_heads(b: Builder, x: Value) -> Value:
    batch, heads, length, width = x.shape
    return b.reshape(b.move_axis(x, 1, 2), (batch, length, heads * width))


def scaled(b: Builder, queries: Value, scale: float | None) -> Value:
    return b.mul(queries, b.emit("RSQRT", as_float(b, queries.shape[3])) if scale is None else scale)


def product_by_groups(b: Builder, x: Value, shared: Value, *, adj_y: bool = False) -> Value:
    """Multiply each head of `x` by its group's head of `shared`.

    A group's heads become rows, so nothing is repeated.
    """
    batch, heads, count, width = x.shape
    groups = shared.shape[1]
    invalid_unless(groups != 0, "there are no heads of keys and values")
    product = b.matmul(b.reshape(x, (batch, groups, heads // groups * count, width)), shared, adj_y=adj_y)
    return b.reshape(product, (batch, heads, count, product.shape[3]))


def attend(
    b: Builder,
    queries: Value,
    keys: Value,
    values: Value,
    bias: Value | None,
    *,
    scale: float | None,
    softcap: float = 0.0,
    sink: Value | None = None,
    may_hide_all: bool = False,
) -> Attended:
    """Compute scaled dot-product attention.

    `sink` is the score of one more key, whose value is zero. With `may_hide_all`, a query whose whole `bias` is minus
    infinity gets zeros, not NaN.
    """
    products = product_by_groups(b, scaled(b, queries, scale), keys, adj_y=True)
    capped = b.mul(b.emit("TANH", b.div(products, softcap)), softcap) if softcap > 0 else products
    scores = b.add(capped, bias) if bias else capped
    if bias and may_hide_all:
        alive = b.reduce("REDUCE_MAX", b.cast(b.less(-math.inf, bias), FLOAT32), [-1])
        weights = _softmax(b, b.add(capped, b.select(b.less(0, alive), bias, 0)), sink)
        heads = b.mul(product_by_groups(b, weights, values), alive)
        return Attended(heads, products, capped, scores, b.mul(weights, alive))
    weights = _softmax(b, scores, sink)
    return Attended(product_by_groups(b, weights, values), products, capped, scores, weights)


def _softmax(b: Builder, scores: Value, sink: Value | None) -> Value:
    if sink is None:
        return b.emit("SOFTMAX", scores)
    extended = b.concat([scores, b.broadcast_to(sink, (*scores.shape[:3], 1))], 3)
    return b.slice(b.emit("SOFTMAX", extended), 3, 0, scores.shape[3])


def grown(b: Builder, past: Value | None, new: Value, buffer: Buffer | None = None) -> Value:
    """Return the cache after this step: `past`, then `new`. Every attention operator's cache grows here."""
    if buffer is None:
        return b.concat([past, new], 2) if past else new
    batch, heads, count, width = new.shape
    rows = b.concat([b.full((batch, heads, 1, width), 0, new.dtype), new, *filter(None, [past])], 2)
    indices = b.arange(buffer.after)
    beyond = b.sub(indices, b.reshape(buffer.kept, (batch, 1, 1)))
    fresh = b.select(b.less(beyond, count), b.add(beyond, 1), 0)
    sources = b.select(b.less(beyond, 0), b.add(indices, count + 1), fresh)
    if batch == 1:
        return b.gather(rows, b.reshape(sources, [buffer.after]), 2)
    each = 1 + count + buffer.before
    firsts = b.reshape(b.mul(b.arange(batch * heads), each), (batch, heads, 1))
    return b.gather(b.reshape(rows, (batch * heads * each, width)), b.add(sources, firsts), 0)


def rotated(b: Builder, heads: Value, cos: Value, sin: Value, *, interleaved: int, turned: Dim) -> Value:
    """Rotate the first `turned` elements of each head in pairs. The tables are [batch, sequence, pairs]."""
    *leading, width = heads.shape
    cos, sin = (b.unsqueeze(b.slice(table, -1, 0, turned // 2), 1) for table in (cos, sin))
    if interleaved:
        real, imaginary = (b.slice(heads, 3, start, turned, 2) for start in (0, 1))
    else:
        real, imaginary = b.split(b.slice(heads, 3, 0, turned), 3, [turned // 2] * 2)
    parts = [b.sub(b.mul(real, cos), b.mul(imaginary, sin)), b.add(b.mul(real, sin), b.mul(imaginary, cos))]
    if interleaved:
        parts = [b.reshape(b.stack(parts, -1), (*leading, turned))]
    return b.concat([*parts, b.slice(heads, 3, turned, width)], 3)


@lowering("Attention", limits="no qk_matmul_output in mode 1 with a mask or softcap, nor in modes 2 and 3 with both")
def attention(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    node: Node,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> tuple[Value, Value, Value, Value]:
    queries = split_heads(b, query, q_num_heads)
    keys = grown(b, past_key, split_heads(b, key, kv_num_heads))
    values = grown(b, past_value, split_heads(b, value, kv_num_heads))
    count, total = queries.shape[2], keys.shape[2]

    window = (left_window_size, 0 if is_causal else right_window_size)
    visible = _visible(b, count, total, past_key.shape[2] if past_key else 0, lengths, *window)
    bias = _bias(b, mask, visible, total)
    if node.wants(3):
        _require_one_meaning(qk_matmul_output_mode, masked=bias is not None, capped=softcap > 0)
    may_hide_all = bool(mask or lengths or left_window_size >= 0)
    y, *stages = attend(b, queries, keys, values, bias, scale=scale, softcap=softcap, may_hide_all=may_hide_all)
    return y if query.rank == 4 else join_heads(b, y), keys, values, stages[qk_matmul_output_mode]


def _require_one_meaning(mode: int, *, masked: bool, capped: bool) -> None:
    """Refuse a stage whose meaning changed: onnx 1.20 masks before the softcap, and later releases after it."""
    disputed = (masked or capped) if mode == 1 else (mode > 1 and masked and capped)
    unsupported_unless(
        not disputed, f"ONNX releases disagree on what qk_matmul_output holds in mode {mode}; remove that output"
    )


def _visible(
    b: Builder, count: Dim, total: Dim, past: Dim, lengths: Value | None, left: int, right: int
) -> list[Value]:
    """Return the conditions, beside the mask, under which a query sees a key."""
    keys, conditions = b.arange(total), []
    offset = b.sizes([past])
    if lengths:
        lengths = b.unsqueeze(b.cast(lengths, INT32), 1, 2, 3)
        conditions.append(b.less(keys, lengths))
        offset = b.sub(lengths, count)
    ahead = b.sub(keys, b.add(b.unsqueeze(b.arange(count), 1), offset))
    if left >= 0:
        conditions.append(b.binary("GREATER_EQUAL", ahead, -min(left, dims.INT32_MAX)))
    if right >= 0:
        conditions.append(b.binary("LESS_EQUAL", ahead, min(right, dims.INT32_MAX)))
    return conditions


def _bias(b: Builder, mask: Value | None, visible: list[Value], total: Dim) -> Value | None:
    """Return what is added to the scores, in which minus infinity hides a key."""
    if mask:
        if mask.dtype == BOOL:
            mask = b.select(mask, b.constant(0, FLOAT32), -math.inf)
        mask = b.with_rank(b.cast(mask, FLOAT32), max(mask.rank, 2))
        mask = b.pad(mask, [(0, 0)] * (mask.rank - 1) + [(0, total - mask.shape[-1])], -math.inf)
    if not visible:
        return mask
    seen = functools.reduce(functools.partial(b.binary, "LOGICAL_AND"), visible)
    return b.select(seen, mask or b.constant(0, FLOAT32), -math.inf)


@lowering("RotaryEmbedding")
def rotary_embedding(
    b: Builder,
    x: Value,
    cos: Value,
    sin: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = split_heads(b, x, num_heads)
    cos, sin = (b.gather(table, position_ids, 0) if position_ids else table for table in (cos, sin))
    y = rotated(b, heads, cos, sin, interleaved=interleaved, turned=rotary_embedding_dim or heads.shape[3])
    return y if x.rank == 4 else join_heads(b, y)


@lowering("LinearAttention", limits="the last size of beta is known")
def linear_attention(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    past: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    node: Node,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
) -> tuple[Value, ...]:
    suits = update_rule == _RULES[bool(decay), bool(beta)]
    unsupported_unless(suits, f"decay and beta do not suit the rule '{update_rule}'")
    heads = v_num_heads or kv_num_heads
    queries, keys = scaled(b, split_heads(b, query, q_num_heads), scale or None), split_heads(b, key, kv_num_heads)
    if heads != kv_num_heads:
        queries, keys = (b.gather(x, np.arange(heads) // (heads // kv_num_heads), 1) for x in (queries, keys))
    values = split_heads(b, value, heads)
    gates = decay and split_heads(b, b.emit("EXP", decay), heads)
    rates = beta and split_heads(b, beta, *fixed(beta.shape[2:], "the last size of beta"))

    def step(b: Builder, time: Value, state: Sequence[Value]) -> Turn:
        def now(x: Value) -> Value:
            return b.gather(x, time, 2)

        [memory], column, update = state, b.unsqueeze(now(keys), 3), b.unsqueeze(now(values), 2)
        if gates:
            memory = b.mul(memory, b.unsqueeze(now(gates), 3))
        if rates:
            update = b.mul(b.sub(update, b.matmul(column, memory, adj_x=True)), b.unsqueeze(now(rates), 2))
        memory = b.add(memory, b.mul(column, update))
        output = b.squeeze(product_by_groups(b, b.unsqueeze(now(queries), 2), memory), 2)
        return Turn([memory], [output, memory] if node.wants(2) else [output])

    batch, length, _ = query.shape
    first = [past or b.full((batch, heads, keys.shape[3], values.shape[3]), 0, query.dtype)]
    if length == 1:  # Decoding needs no loop.
        turn = step(b, b.constant(0, INT32), first)
        last, stacks = list(turn.state), [b.unsqueeze(row, 0) for row in turn.rows]
    else:
        last, stacks = iterate(b, length, first, step)
    outputs, *states = stacks
    return join_heads(b, b.move_axis(outputs, 0, 2)), *last, *(b.move_axis(stack, 0, 1) for stack in states)
