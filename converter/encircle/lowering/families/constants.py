"""Nodes that hold a value or pass one on."""

from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32, INT64
from encircle.ir.graph import Value
from encircle.lowering.registry import lowering
from encircle.lowering.scope import Item


@lowering("Constant", limits="no strings")
def constant(
    b: Builder,
    *,
    value: Value | None = None,
    sparse_value: Value | None = None,
    value_float: float | None = None,
    value_floats: tuple[float, ...] | None = None,
    value_int: int | None = None,
    value_ints: tuple[int, ...] | None = None,
) -> Value:
    numbers = [(value_float, FLOAT32), (value_floats, FLOAT32), (value_int, INT64), (value_ints, INT64)]
    return value or sparse_value or [b.constant(given, dtype) for given, dtype in numbers if given is not None].pop()


@lowering("Identity")
def identity(b: Builder, x: Item = None) -> Item:
    return x
