"""The version of each operator: the oldest kernel that knows its types and options.

A runtime or delegate that is too old then says so, rather than ignore an option. The numbers are TensorFlow's.
"""

from encircle.ir.dtypes import INT8, INT16, INT64
from encircle.ir.graph import Op, Value


def _each(versions: dict[str, int], *kinds: str) -> dict[str, dict[str, int]]:
    return dict.fromkeys(kinds, versions)


_QUANTIZED = {"int8": 2, "int16": 3}
# The version that brought each type of the first input.
BY_TYPE: dict[str, dict[str, int]] = {
    **_each(_QUANTIZED, "AVERAGE_POOL_2D", "MAX_POOL_2D", "BATCH_MATMUL", "LOGISTIC", "TANH", "SOFTMAX"),
    **_each(_QUANTIZED, "MEAN", "REDUCE_MAX", "REDUCE_MIN", "MIRROR_PAD", "RELU6", "RSQRT"),
    **_each(_QUANTIZED, "LESS", "GREATER_EQUAL", "TOPK_V2"),
    **_each({"int8": 2}, "DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "SPLIT_V", "SUM", "LOG_SOFTMAX"),
    **_each({"int8": 2}, "GREATER", "LESS_EQUAL", "SQUARED_DIFFERENCE", "L2_NORMALIZATION", "TRANSPOSE_CONV"),
    **_each({"int8": 2, "int16": 2}, "EXP", "LOG", "REDUCE_PROD", "SQRT", "FLOOR_MOD"),
    **_each({"int8": 2, "int16": 4}, "MAXIMUM", "MINIMUM", "NOT_EQUAL"),
    **_each({"int8": 2, "int16": 4}, "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
    **_each({"int8": 2, "bool": 3}, "ARG_MAX", "ARG_MIN"),
    **_each(_QUANTIZED | {"uint32": 4}, "CONCATENATION", "PACK"),
    **_each(_QUANTIZED | {"bool": 5}, "PAD", "PADV2"),
    "ABS": {"int8": 2, "uint8": 2, "int16": 3, "int32": 5},
    "ADD": _QUANTIZED | {"int64": 4, "float16": 6},
    "BROADCAST_TO": {"int8": 3, "int16": 3},
    "CAST": {"uint32": 2, "int8": 3, "uint16": 4, "float16": 5, "float64": 5, "int4": 6, "bfloat16": 7},
    "CONV_2D": {"int8": 3, "int16": 4},
    "DEPTHWISE_CONV_2D": {"int8": 3, "int16": 5},
    "DEQUANTIZE": _QUANTIZED | {"float16": 3, "int4": 6},
    "DYNAMIC_UPDATE_SLICE": {"float16": 3, "int16": 4},
    "EQUAL": {"int8": 2, "int16": 5},
    "FILL": {"bool": 2, "int8": 3, "int16": 3, "float16": 4},
    "FLOOR_DIV": {"float32": 2, "int8": 3, "int16": 3},
    "FULLY_CONNECTED": {"int8": 4, "int16": 7},
    "GATHER": {"int8": 2, "bool": 3, "int16": 4, "int4": 7},
    "GATHER_ND": {"int16": 3, "bool": 5},
    "GELU": {"int8": 2, "uint8": 2},
    "LEAKY_RELU": {"int16": 2},
    "MUL": {"int8": 2, "int16": 4, "int64": 5, "complex64": 6, "uint32": 7, "float16": 8},
    "RANGE": {"int64": 2},
    "RELU": _QUANTIZED | {"uint8": 2},
    "REVERSE_V2": {"bool": 2, "int8": 3},
    "SIGN": {"int32": 2},
    "SLICE": {"int8": 2, "int16": 4, "uint32": 6},
    "SPLIT": {"int8": 2, "int32": 3, "int16": 4},
    "STRIDED_SLICE": {"int8": 2, "bool": 3, "uint32": 7},
    "SUB": {"int8": 2, "int64": 4, "int16": 5},
    "TILE": {"int8": 3},
    "TRANSPOSE": {"int8": 2, "bool": 3, "int16": 5},
    "UNPACK": {"int8": 2, "uint8": 2, "bool": 3, "int16": 4},
}
# The version that brought ranks above 4.
_HIGH_RANK = {"PAD": 4, "PADV2": 4, "SLICE": 5, "STRIDED_SLICE": 4, "TRANSPOSE": 4}
_HIGH_RANK_BROADCAST = {"DIV": 2, "MAXIMUM": 3, "MINIMUM": 3, "SUB": 3}
# The version that brought int16 without quantization.
_PLAIN_INT16 = {"ABS": 4, "ADD": 5, "MUL": 7}
# The versions that brought float inputs with int8 weights: with one scale, and with one for each channel.
_HYBRID = {"CONV_2D": (2, 5), "DEPTHWISE_CONV_2D": (4, 6), "FULLY_CONNECTED": (3, 12)}


def operator_version(op: Op) -> int:
    if not op.inputs:
        return 1
    kind, x = op.kind, op.inputs[0]
    version = max(_by_type(kind, x), _by_settings(op))
    if x.rank > 4:
        version = max(version, _HIGH_RANK.get(kind, 1))
    if kind in _HIGH_RANK_BROADCAST and op.output.rank > 4 and x.shape != op.inputs[1].shape:
        version = max(version, _HIGH_RANK_BROADCAST[kind])
    if x.dtype == INT16 and not x.quantization:
        version = max(version, _PLAIN_INT16.get(kind, 1))
    if kind in _HYBRID and x.dtype.kind == "f" and op.inputs[1].dtype == INT8:
        version = max(version, _HYBRID[kind][_is_per_channel(op.inputs[1])])
    return version


def _by_type(kind: str, x: Value) -> int:
    return BY_TYPE.get(kind, {}).get(x.dtype.name, 1)


def _by_settings(op: Op) -> int:
    x, settings = op.inputs[0], op.attrs
    match op.kind:
        case "BROADCAST_TO":
            return 2  # version 1 was withdrawn
        case "CAST":
            return _by_type("CAST", op.output)
        case "CONV_2D" if x.shape[3] != op.inputs[1].shape[3]:
            return 6
        case "DEPTHWISE_CONV_2D" if max(settings["dilations"]) > 1:
            return 2
        case "DEQUANTIZE" if _is_per_channel(x):
            return 5
        case "DYNAMIC_UPDATE_SLICE" if op.inputs[2].dtype == INT64:
            return 2
        case "FULLY_CONNECTED" if x.rank != 2 or settings.get("keep_num_dims"):
            return 5
        case "GATHER" if op.inputs[1].dtype == INT16:
            return 6
        case "GATHER" if settings.get("batch_dims"):
            return 5
        case "MUL" if x.quantization and _scale(x) * _scale(op.inputs[1]) >= _scale(op.output):
            return 3
        case "QUANTIZE" if _is_per_channel(op.output):
            return 3
        case "QUANTIZE" if op.output.dtype == INT16:
            return 2
        case "RESIZE_BILINEAR" if settings["half_pixel_centers"]:
            return 3
        case "RESIZE_NEAREST_NEIGHBOR" if settings["half_pixel_centers"] or settings["align_corners"]:
            return 3
        case "TRANSPOSE" if x.rank > 5:
            return 6 if x.rank == 6 else 8
        case "TRANSPOSE_CONV":
            return 4 if settings.get("activation") else 3  # 3 brought the bias
        case "WHERE" if x.dtype.kind != "b":
            return 2
    return 1


def _is_per_channel(value: Value) -> bool:
    return value.quantization is not None and len(value.quantization.scales) > 1


def _scale(value: Value) -> float:
    return value.quantization.scales[0] if value.quantization else 1
