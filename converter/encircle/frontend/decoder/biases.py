"""Works out what a mask or a bias does to the attention scores, for every length of the past.

A causal mask gives way to the input `mask`. Whatever else it does must depend only on the distance from the query back
to the key, as a sliding window and T5's relative positions do, and becomes a table.
"""

from typing import NamedTuple

import numpy as np

from encircle.analysis.masks import INFINITE, SMALLEST_FILL
from encircle.frontend.decoder.positions import Evaluator, rows_of
from encircle.ir import FLOAT32, INT32, Array, Builder, Op, Value


class Bias(NamedTuple):
    hides_the_future: bool
    last_row: Array
    """This is added to the scores of the last token that fits the context, so it has an entry for every distance."""

    def window_and_rest(self) -> tuple[Array, Array]:
        """Split `last_row` into a mask that all heads share, and what is left."""
        is_hidden = (self.last_row == -INFINITE).reshape(-1, self.last_row.shape[-1]).all(0)
        return np.where(is_hidden, -INFINITE, 0).astype(FLOAT32), np.where(is_hidden, 0, self.last_row).astype(FLOAT32)

    @property
    def reach(self) -> int:
        """This is the distance from which on the bias stays the same, such as the length of a window."""
        changes = (self.last_row != self.last_row[..., :1]).reshape(-1, self.last_row.shape[-1]).any(0)
        return len(changes) - int(changes.argmax()) if changes.any() else 0


def read_bias(evaluator: Evaluator, op: Op, scores: Value) -> Bias:
    """Return what the ADD or SELECT_V2 `op` does to `scores`, or refuse it if no table over distances can say that."""
    given, count = [value for value in op.inputs if value is not scores], evaluator.count
    future = np.arange(count) > np.arange(count)[:, None]
    hides_all, hides_any, last_row = True, False, None
    for past, arrays in enumerate(evaluator.arrays(*given)):
        added = arrays[0] if op.kind == "ADD" else _as_added(evaluator, op, scores, *arrays)
        bias = np.where(added <= -SMALLEST_FILL, FLOAT32.type(-INFINITE), added)
        bias = np.require(np.broadcast_to(bias, (*bias.shape[:-2], count, past + count)), requirements="W")
        among_new = bias[..., past:]
        hidden = among_new[..., future] == -INFINITE
        hides_all, hides_any = hides_all and bool(hidden.all()), hides_any or bool(hidden.any())
        among_new[..., future] = 0
        goes_on = last_row is None or np.array_equal(bias[..., -1, 1:], last_row)
        if not (goes_on and np.array_equal(bias[..., 1:, 1:], bias[..., :-1, :-1])):
            raise evaluator.refusal(f"{op.origin} changes the scores by more than the distance between tokens", past)
        last_row = bias[..., -1, :]
    assert last_row is not None
    if hides_any and not hides_all:
        raise evaluator.refusal(f"{op.origin} lets a token see some of the later ones", 0)
    if (last_row[..., -1] == -INFINITE).any() or (last_row >= SMALLEST_FILL).any():
        raise evaluator.refusal(f"{op.origin} hides a token from itself, or outweighs the mask", 0)
    return Bias(hides_all, last_row)


def _as_added(evaluator: Evaluator, op: Op, scores: Value, condition: Array, fill: Array) -> Array:
    """Return what to add to the scores in place of a SELECT_V2 that fills some of them."""
    is_kept = condition == (scores is op.inputs[1])
    if not (is_kept | (fill <= -SMALLEST_FILL)).all():
        raise evaluator.refusal(f"{op.origin} replaces scores by numbers that do not hide them", 0)
    return np.where(is_kept, FLOAT32.type(0), fill)


def looked_up_by_distance(b: Builder, last_row: Array, positions: Value) -> Value:
    """Return a bias for the tokens at `positions`, over the whole context. It is 0 for the slots after a token."""
    *heads, context = last_row.shape
    earlier = last_row.reshape(-1, context).T[::-1]
    table = np.concatenate([np.zeros_like(earlier[1:]), earlier])
    offsets = b.constant(np.arange(context)[None, ::-1], INT32)
    indices = b.add(b.unsqueeze(positions, 1), offsets)
    rows = rows_of(b, table, b.reshape(indices, (indices.size,)))
    return b.reshape(b.transpose(rows, (1, 0)), (*heads, *indices.shape))
