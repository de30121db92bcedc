"""Attention whose keys and values are repeated for several heads of queries, without the copies.

Exporters spell `repeat_kv` with an Expand, which then takes most of a decoder's time. The heads that share keys can as
well be more rows of one matrix.
"""

from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32
from encircle.ir.graph import Op, Value
from encircle.passes.patterns import with_scalar
from encircle.passes.rewriting import Replacement, Rules

rules = Rules()


@rules.on("BATCH_MATMUL")
def group_the_queries(b: Builder, op: Op) -> Replacement:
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
    """The [..., groups, rows, columns] of which `y` has each group several times in a row."""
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
