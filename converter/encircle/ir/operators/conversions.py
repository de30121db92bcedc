"""Operators that change the type of each element."""

from encircle.ir.dtypes import FLOAT32, INT16, DType
from encircle.ir.graph import Value
from encircle.ir.operators.table import Result, operator
from encircle.ir.operators.traits import Axes, Effect
from encircle.ir.operators.value_rules import cast_dims
from encircle.ir.operators.versions import (
    from_or_to,
    has_many_scales,
)


@operator(
    "CAST",
    Axes.ELEMENTWISE,
    Effect.OPAQUE,
    evaluate=lambda x, dtype: x.astype(dtype),
    evaluate_dims=cast_dims,
    options="Cast",
    implied=lambda op: {"in_data_type": op.inputs[0].dtype, "out_data_type": op.output.dtype},
    versions={
        2: from_or_to("uint32"),
        3: from_or_to("int8"),
        4: from_or_to("uint16"),
        5: from_or_to("float16", "float64"),
        6: "int4",
    },
)
@operator("BITCAST", Axes.ELEMENTWISE, Effect.OPAQUE, evaluate=lambda x, dtype: x.view(dtype), options="Bitcast")
def cast(x: Value, *, dtype: DType) -> Result:
    """BITCAST is between types of one width."""
    return dtype, x.shape


@operator(
    "QUANTIZE",
    Axes.SCALED,
    Effect.COMPUTES,
    options="Quantize",
    versions={2: lambda op: op.output.dtype == INT16, 3: lambda op: has_many_scales(op.output), 4: from_or_to("int4")},
)
def quantize(x: Value, *, dtype: DType, quantization: object) -> Result:
    """Until integer kernels are chosen, the result is a plain integer tensor and only the attribute has the scales."""
    return dtype, x.shape


@operator(
    "DEQUANTIZE",
    Axes.SCALED,
    Effect.COMPUTES,
    options="Dequantize",
    versions={2: "int8", 3: "int16 float16", 5: lambda op: has_many_scales(op.inputs[0]), 6: "int4"},
)
def dequantize(x: Value, *, quantization: object = None) -> Result:
    """Never folded, so that weights stay small. Without `quantization` it widens float16."""
    return FLOAT32, x.shape
