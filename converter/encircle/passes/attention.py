"""Removes waste from attention: the guard against NaN, and repeated keys and values."""

import numpy as np

from encircle.analysis.intervals import Intervals
from encircle.analysis.patterns import with_scalar
from encircle.ir import FLOAT32, Builder, Op, Value
from encircle.passes.rewriting import Replacement, Rules

guard_rules = Rules()
head_rules = Rules()
_DIVIDING = ("DIV", "FLOOR_DIV", "FLOOR_MOD")
_PARTIAL = ("EXP", "LOG", "POW", "RSQRT", "SQRT", *_DIVIDING)
"""These give an infinity or a NaN for some finite operands."""
_REACH = 12
"""The projections are looked for this many operators before the products."""


@guard_rules.on("BATCH_MATMUL")
def guard_rows(b: Builder, op: Op) -> Replacement:
    """Decide the guard `where(isnan(p), 0, p)` of attention from the mask, and not from the probabilities `p`.

    PyTorch exports the guard for rows that the mask hides in full. It costs two operators on each layer's largest
    tensor, which delegates often lack. If queries, keys and values are projected from one tensor, a NaN in that tensor
    reaches the result through the values, guard or not. If nothing after the projections can make a NaN, the guard then
    changes only the hidden rows.
    """
    guarded, values = op.inputs
    softmax = _guarded_softmax(guarded)
    if softmax is None:
        return None
    masking = softmax.inputs[0].made_by("ADD")
    scores, mask = masking.inputs if masking else (softmax.inputs[0], None)
    product = scores.made_by("BATCH_MATMUL")
    if product is None or not set.intersection(*map(_projected_from, (*product.inputs, values))):
        return None
    if mask is None:
        return b.redo(op, softmax.output, values)
    entries = _entries(mask)
    if entries is None or not (entries < np.inf).all() or not mask.rank:
        return None
    if np.isfinite(entries).all() or (mask.is_constant and np.isfinite(entries).any(-1).all()):
        return b.redo(op, softmax.output, values)
    visible = b.less(-np.inf, b.reduce("REDUCE_MAX", mask, [-1]))
    probabilities = b.emit("SOFTMAX", b.add(scores, b.select(visible, mask, 0)))
    return b.mul(b.redo(op, probabilities, values)[0], b.cast(visible, values.dtype))


def _guarded_softmax(guarded: Value) -> Op | None:
    guard = guarded.made_only_by("SELECT_V2")
    if guard is None:
        return None
    condition, zero, probabilities = guard.inputs
    test = condition.made_by("NOT_EQUAL")
    matches = test and test.inputs == [probabilities] * 2 and zero.scalar == 0 and probabilities.shape == guarded.shape
    return probabilities.made_by("SOFTMAX") if matches else None


def _entries(mask: Value) -> np.ndarray | None:
    """Return every number that the mask can hold, if it is a constant or a choice between two."""
    if mask.is_constant:
        return mask.array
    choice = mask.made_by("SELECT_V2")
    if choice and all(value.is_constant for value in choice.inputs[1:]):
        return np.concatenate([value.array.ravel() for value in choice.inputs[1:]])
    return None


def _projected_from(value: Value) -> set[Value]:
    """Return the inputs of the nearest layers, or none if an operator after them can make a NaN of finite numbers."""
    sources, level = set(), {value}
    for _ in range(_REACH):
        producers = {value.producer for value in level if value.producer}
        if any(map(_may_make_nan, producers)):
            return set()
        sources |= {op.inputs[0] for op in producers if op.kind == "FULLY_CONNECTED"}
        level = {value for op in producers if op.kind != "FULLY_CONNECTED" for value in op.inputs}
    return sources


def _may_make_nan(op: Op) -> bool:
    if op.kind not in _PARTIAL or op.output.dtype != FLOAT32:
        return False
    intervals = Intervals()
    if op.kind == "EXP":
        return intervals.of(op.output).high == np.inf
    if op.kind == "POW" and op.inputs[1].scalar in (2, 3):
        return False
    operand = intervals.of(op.inputs[1 if op.kind in _DIVIDING else 0], horizon=8)
    return not (operand.low > 0 or (op.kind == "SQRT" and operand.low == 0))


@head_rules.on("BATCH_MATMUL")
def group_the_queries(b: Builder, op: Op) -> Replacement:
    """Multiply by keys or values that are repeated for several heads of queries, without making the copies.

    Exporters spell `repeat_kv` with an Expand, which then takes most of a decoder's time. The heads that share keys can
    as well be more rows of one matrix.
    """
    (x, y), adj_y, factor = op.inputs, op.attrs["adj_y"], 1.0
    if x.dtype != FLOAT32 or op.attrs["adj_x"] or x.rank != y.rank or x.rank < 3:
        return None
    while not (shared := _unrepeated(b, y)):
        if scaling := with_scalar(y.made_by("MUL")):
            y, factor = scaling[0], factor * scaling[1]
        elif (turn := y.made_by("TRANSPOSE")) and turn.attrs["perm"] == (*range(y.rank - 2), y.rank - 1, y.rank - 2):
            y, adj_y = turn.inputs[0], not adj_y
        else:
            return None
    (*batch, heads, count, width), groups = x.shape, shared.shape[-3]
    if heads != y.shape[-3]:
        return None
    rows = b.reshape(x if factor == 1 else b.mul(x, factor), (*batch, groups, heads // groups * count, width))
    return b.reshape(b.matmul(rows, shared, adj_y=adj_y), op.output.shape)


def _unrepeated(b: Builder, y: Value) -> Value | None:
    """Return the tensor [..., groups, rows, columns] of which `y` has each group several times in a row."""
    merge = y.made_by("RESHAPE")
    repeat = merge and merge.inputs[0].made_by("BROADCAST_TO", "TILE")
    if not repeat or not repeat.inputs[0].rank == repeat.output.rank == y.rank + 1:
        return None
    *batch, groups, times, rows, columns = repeat.output.shape
    is_repeat = repeat.inputs[0].shape == (*batch, groups, 1, rows, columns) and isinstance(groups, int) and groups
    if not is_repeat or y.shape != (*batch, groups * times, rows, columns):
        return None
    unsqueeze = repeat.inputs[0].made_by("RESHAPE")
    return b.reshape(unsqueeze.inputs[0] if unsqueeze else repeat.inputs[0], (*batch, groups, rows, columns))
