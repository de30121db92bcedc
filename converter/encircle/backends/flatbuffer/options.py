"""Each operator's options table, from its attributes and the fields that its row implies."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from encircle.backends.flatbuffer.schema import Schema, Table
from encircle.ir.dtypes import DType, name_of
from encircle.ir.graph import Graph, Op
from encircle.ir.operators import OPERATORS

# Attributes that become one field for each spatial axis; the last of them is the width.
_SPATIAL = {
    "strides": ("strideD", "strideH", "strideW"),
    "dilations": ("dilationDFactor", "dilationHFactor", "dilationWFactor"),
    "window": ("filterHeight", "filterWidth"),
}
_ENUMS = {
    "padding": ("padding", "Padding"),
    "activation": ("fusedActivationFunction", "ActivationFunctionType"),
    "mode": ("mode", "MirrorPadMode"),
}
_NOT_OPTIONS = {"count", "dtype", "graphs", "length", "quantization", "results"}


@functools.cache
def tensor_type(schema: Schema, dtype: DType) -> int:
    return schema.number("TensorType", name_of(dtype).upper())


def options_of(schema: Schema, op: Op, graphs: Mapping[Graph, int]) -> tuple[int, Table]:
    """The table's place in the union, and the table. It is written even if empty: onert crashes without it."""
    row = OPERATORS[op.kind]
    if row.options is None:
        return 0, None
    settings = {name: op.attrs[name] for name in op.attrs if name not in _NOT_OPTIONS and name not in row.operands}
    settings.update(row.implied(op) if row.implied else {})
    table = f"{row.options}Options"
    return schema.number("BuiltinOptions", table), schema.new(table, **dict(_fields(schema, settings, graphs)))


def _fields(schema: Schema, settings: Mapping[str, Any], graphs: Mapping[Graph, int]) -> Iterator[tuple[str, Any]]:
    for name, setting in settings.items():
        field = name[0] + name.title().replace("_", "")[1:]
        if setting is None:
            continue
        if name in _SPATIAL:
            yield from zip(_SPATIAL[name][-len(setting) :], setting, strict=True)
        elif name in _ENUMS:
            field, enum = _ENUMS[name]
            yield field, schema.number(enum, setting)
        elif isinstance(setting, np.dtype):
            yield field, tensor_type(schema, setting)
        else:
            yield field, graphs[setting] if isinstance(setting, Graph) else setting
