"""Lowers scaled dot-product attention, linear attention and rotary embeddings.

The attention operators of other domains are built from the same parts. Heads are [batch, heads, sequence, width].
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from encircle.errors import unsupported_unless
from encircle.frontend.lowering.arguments import fixed
from encircle.frontend.lowering.attention_heads import (
    attend,
    grown,
    join_heads,
    product_by_groups,
    rotated,
    scaled,
    split_heads,
)
from encircle.frontend.lowering.registry import lowering, refuse
from encircle.frontend.lowering.scope import Node
from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.control_flow import Turn, iterate
from encircle.ir.dims import Dim
from encircle.ir.dtypes import BOOL, FLOAT32, INT32
from encircle.ir.graph import Value


refuse("ai.onnx.preview::FlexAttention", because="its definition is a preview that may still change")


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


_RULES = {(False, False): "linear", (True, False): "gated", (False, True): "delta", (True, True): "gated_delta"}
"""The key says whether the update rule takes a decay, and whether it takes a beta."""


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
