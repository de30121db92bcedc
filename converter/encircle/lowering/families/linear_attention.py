"""Linear attention: a matrix of state for each head, updated token by token."""

from collections.abc import Sequence

import numpy as np

from encircle.errors import unsupported_unless
from encircle.ir.builder import Builder
from encircle.ir.dtypes import INT32
from encircle.ir.graph import Value
from encircle.ir.iteration import Turn, iterate
from encircle.lowering.arguments import fixed
from encircle.lowering.heads import join_heads, product_by_groups, scaled, split_heads
from encircle.lowering.registry import lowering
from encircle.lowering.scope import Node

_RULES = {(False, False): "linear", (True, False): "gated", (False, True): "delta", (True, True): "gated_delta"}
"""By whether they take a decay and a beta."""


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
    if length == 1:  # decoding needs no loop
        turn = step(b, b.constant(0, INT32), first)
        last, stacks = list(turn.state), [b.unsqueeze(row, 0) for row in turn.rows]
    else:
        last, stacks = iterate(b, length, first, step)
    outputs, *states = stacks
    return join_heads(b, b.move_axis(outputs, 0, 2)), *last, *(b.move_axis(stack, 0, 1) for stack in states)
