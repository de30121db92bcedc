"""Defines the graph of TFLite-level operators that lowerings build, passes rewrite and backends write.

The names that nearly every file needs can be imported from here.
"""

from encircle.ir.builder import Builder
from encircle.ir.constants import Constant
from encircle.ir.dims import Dim, Shape
from encircle.ir.dtypes import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    Array,
    DType,
    is_float,
    is_integer,
)
from encircle.ir.graph import Graph, Op, Origin, Quantization, Value

__all__ = [
    "BOOL",
    "FLOAT16",
    "FLOAT32",
    "FLOAT64",
    "INT8",
    "INT16",
    "INT32",
    "INT64",
    "UINT8",
    "Array",
    "Builder",
    "Constant",
    "DType",
    "Dim",
    "Graph",
    "Op",
    "Origin",
    "Quantization",
    "Shape",
    "Value",
    "is_float",
    "is_integer",
]
