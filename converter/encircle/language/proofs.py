"""What a fixed cache needs to know of masks and positions. Each fact is checked after every length of the past."""

import hashlib

import numpy as np

from encircle.ir.builder import Builder
from encircle.ir.constants import Constant
from encircle.ir.dtypes import Array
from encircle.ir.graph import Op, Value
from encircle.language.places import Places

HIDES = -1e4
"""The weakest fill that exporters use. Beside a score that is not filled, it leaves a weight of exactly zero."""


def hides_the_future(places: Places, op: Op, scores: Value) -> bool:
    """Whether the ADD or SELECT_V2 `op` hides the later tokens. If not, it hides none: all else is refused."""
    given = [value for value in op.inputs if value is not scores]
    causal = plain = True
    for past, arrays in enumerate(places.arrays(*given)):
        if op.kind == "ADD":
            seen, hidden = arrays[0] == 0, arrays[0] <= HIDES
        else:
            seen = arrays[0] == (scores is op.inputs[1])
            hidden = ~seen & (arrays[1] <= HIDES)
        total = past + places.count
        future = np.arange(total) > np.arange(past, total)[:, None]
        if not (seen | hidden).all():
            raise places.refusal(f"{op.origin} biases the scores by position, as ALiBi does", 0)
        if (hidden & ~future).any():
            raise places.refusal(f"{op.origin} hides earlier tokens, as a sliding window does", past)
        causal, plain = causal and bool((hidden == future).all()), plain and bool(seen.all())
    if not (causal or plain):
        raise places.refusal(f"{op.origin} lets a token see some of the later ones", 0)
    return causal


def appends(places: Places, sources: Value, past_at: int, new_at: int) -> bool:
    """Whether `sources` pick all of the past and then the new rows, from a tensor that has them at these places."""
    return all(
        np.array_equal(picked, np.r_[past_at : past_at + past, new_at : new_at + places.count])
        for past, [picked] in enumerate(places.arrays(sources))
    )


def looked_up(b: Builder, places: Places, value: Value, positions: Value, reader: Op) -> Value:
    """`value` as a constant, or as rows of a table that has one for each position."""
    first, *_ = next(places.arrays(value))
    if all(np.array_equal(array, first) for [array] in places.arrays(value)):
        return b.constant(first, value.dtype)
    count, longest = places.count, 0
    spread = first[None] if count == 1 else first
    for axis in (axis for axis, size in enumerate(spread.shape) if size == count):
        table = _table(places, value, axis)
        if len(table) == places.context:
            key = table.dtype, table.shape, hashlib.blake2b(table.data).digest()  # so that the signatures share it
            rows = b.gather(Value.holding(Constant(table.dtype, table.shape, table.view, key=key)), positions, 0)
            moved = b.move_axis(b.reshape(rows, np.moveaxis(spread, axis, 0).shape), 0, axis)
            return b.reshape(moved, first.shape)
        longest = max(longest, len(table))
    cause = f"what {reader.origin} reads for a token depends on the text's length, as with a rescaled rotary embedding"
    advice = f"; try --context {longest}" if longest > count else ""
    raise places.refusal(cause + advice, 0)


def _table(places: Places, value: Value, axis: int) -> Array:
    """The rows along `axis`, up to where one first differs from what the same position had before."""
    parts: list[Array] = []
    before = None
    for [array] in places.arrays(value):
        rows = array.reshape(1, -1) if places.count == 1 else np.moveaxis(array, axis, 0).reshape(places.count, -1)
        if before is not None and not np.array_equal(rows[:-1], before[1:]):
            break
        parts.append(rows if before is None else rows[-1:].copy())
        before = rows
    return np.ascontiguousarray(np.concatenate(parts))
