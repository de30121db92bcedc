"""Each operator's options table, from its attributes."""

from collections.abc import Iterator, Mapping
from typing import Any

from encircle.backends.flatbuffer.schema import Schema, Table
from encircle.ir.dtypes import DType
from encircle.ir.graph import Graph, Op
from encircle.ir.operators import OPERATORS
from encircle.ir.operators.network import POOLS
from encircle.ir.operators.reductions import REDUCTIONS

# A table is named after its operator (LEAKY_RELU has LeakyReluOptions), except as listed. Some operators have none.
_TABLES: dict[str, str | None] = {
    **dict.fromkeys(POOLS, "Pool2D"),
    **dict.fromkeys(REDUCTIONS, "Reducer"),
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), "MaximumMinimum"),
    **dict.fromkeys(("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"), "Random"),
    **dict.fromkeys(("CEIL", "ELU", "FLOOR", "IMAG", "LOG", "LOGISTIC", "PRELU", "REAL", "ROUND", "RSQRT", "SIN")),
    **dict.fromkeys(("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "SQRT", "TANH")),
    "ATAN2": "ATan2",
    "BATCH_MATMUL": "BatchMatMul",
    "CONV_3D_TRANSPOSE": "Conv3D",
    "L2_NORMALIZATION": "L2Norm",
    "PADV2": "PadV2",
    "RFFT2D": "Rfft2d",
    "TOPK_V2": "TopKV2",
}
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


def tensor_type(schema: Schema, dtype: DType) -> int:
    return schema.number("TensorType", dtype.name.upper())


def options_of(schema: Schema, op: Op, graphs: Mapping[Graph, int]) -> tuple[int, Table]:
    """The table's place in the union, and the table. It is written even if empty: onert crashes without it."""
    stem = _TABLES.get(op.kind, op.kind.title().replace("_", ""))
    if stem is None:
        return 0, None
    fields = dict(_stated(schema, op)) | _implied(schema, op, graphs)
    return schema.number("BuiltinOptions", f"{stem}Options"), schema.new(f"{stem}Options", **fields)


def _stated(schema: Schema, op: Op) -> Iterator[tuple[str, Any]]:
    for name, setting in op.attrs.items():
        if setting is None or name in _NOT_OPTIONS or name in OPERATORS[op.kind].operands:
            continue
        if name in _SPATIAL:
            yield from zip(_SPATIAL[name][-len(setting) :], setting, strict=True)
        elif name in _ENUMS:
            field, enum = _ENUMS[name]
            yield field, schema.number(enum, setting)
        else:
            yield name[0] + name.title().replace("_", "")[1:], setting


def _implied(schema: Schema, op: Op, graphs: Mapping[Graph, int]) -> dict[str, Any]:
    """Fields that repeat what the tensors say, or that have one useful value."""
    match op.kind:
        case "ADD" | "SUB" if op.output.dtype.name == "int16":
            return {"potScaleInt16": False}
        case "ARG_MAX" | "ARG_MIN":
            return {"outputType": tensor_type(schema, op.output.dtype)}
        case "CAST":
            source, result = (tensor_type(schema, value.dtype) for value in (op.inputs[0], op.output))
            return {"inDataType": source, "outDataType": result}
        case "DEPTHWISE_CONV_2D":
            return {"depthMultiplier": op.output.shape[3] // op.inputs[0].shape[3]}
        case "FULLY_CONNECTED":
            return {"keepNumDims": op.inputs[0].rank != 2 or op.attrs.get("keep_num_dims", False)}
        case "IF":
            return {"thenSubgraphIndex": graphs[op.graphs[0]], "elseSubgraphIndex": graphs[op.graphs[1]]}
        case "PACK":
            return {"valuesCount": len(op.inputs)}
        case "SHAPE":
            return {"outType": tensor_type(schema, op.output.dtype)}
        case "SOFTMAX":
            return {"beta": op.attrs.get("beta", 1.0)}
        case "SPLIT" | "SPLIT_V":
            return {"numSplits": len(op.outputs)}
        case "UNPACK":
            return {"num": len(op.outputs)}
        case "WHILE":
            return {"condSubgraphIndex": graphs[op.graphs[0]], "bodySubgraphIndex": graphs[op.graphs[1]]}
    return {}
