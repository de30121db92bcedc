"""Lists the operators of the IR that every consumer is tried on, and the types that each takes."""

from encircle.errors import UnsupportedError
from encircle.ir.operators import OPERATORS, Effect, kinds_with
from encircle.ir.operators.elementwise import COMPARISONS, unary
from helpers.operator_samples import finish, graph_of

ON_ALL = {*kinds_with(Effect.MOVES) - {"RESIZE_NEAREST_NEIGHBOR", "SQUEEZE"}, "EQUAL", "NOT_EQUAL"}
ON_NUMBERS = {*COMPARISONS, "UNSORTED_SEGMENT_MAX", "UNSORTED_SEGMENT_SUM"} | {
    "ABS", "ADD", "ARG_MAX", "ARG_MIN", "BATCH_MATMUL", "CUMSUM", "DIV", "FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM",
    "MUL", "NEG", "POW", "RANGE", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SCATTER_ND", "SIGN", "SQUARE",
    "SQUARED_DIFFERENCE", "SUB", "SUM", "TOPK_V2",
}  # fmt: skip
ON_BOOLS = {"LOGICAL_AND", "LOGICAL_NOT", "LOGICAL_OR", "REDUCE_ALL", "REDUCE_ANY", "WHERE"}
ON_FLOATS = {kind for kind, row in OPERATORS.items() if row.infer is unary} - ON_BOOLS | {
    "ATAN2", "AVERAGE_POOL_2D", "CONV_2D", "CONV_3D", "CONV_3D_TRANSPOSE", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED",
    "LOCAL_RESPONSE_NORMALIZATION", "LOG_SOFTMAX", "MAX_POOL_2D", "MEAN", "PRELU",
    "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "SOFTMAX", "TRANSPOSE_CONV",
}  # fmt: skip
KINDS = sorted(ON_ALL | ON_NUMBERS | ON_BOOLS | ON_FLOATS)
INTEGERS = ["int32", "int64", "int8", "uint8", "int16", "uint16", "uint32", "uint64"]


def types_of(kind):
    groups = [(ON_FLOATS | ON_NUMBERS, ["float32"]), (ON_NUMBERS, INTEGERS), (ON_BOOLS, ["bool"])]
    return [dtype for kinds, dtypes in groups if kind in kinds | ON_ALL for dtype in dtypes]


def fits_exactly(each, target):
    graph, _ = graph_of(each)
    try:
        finish(graph, target)
    except UnsupportedError:
        return False
    return True
