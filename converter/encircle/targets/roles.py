"""What an operator does with its operands: which are data and which indices, and what their types may change."""

from encircle.ir.dtypes import DType
from encircle.ir.graph import Op, Value

SEGMENTS = tuple(f"UNSORTED_SEGMENT_{how}" for how in ("SUM", "PROD", "MAX", "MIN"))
CONTROL_FLOW = ("IF", "WHILE")

MOVES = frozenset({
    "BROADCAST_TO", "CONCATENATION", "DEPTH_TO_SPACE", "DYNAMIC_UPDATE_SLICE", "FILL", "GATHER", "GATHER_ND",
    "MIRROR_PAD", "ONE_HOT", "PACK", "PAD", "PADV2", "RESHAPE", "RESIZE_NEAREST_NEIGHBOR", "REVERSE_SEQUENCE",
    "REVERSE_V2", "SELECT_V2", "SLICE", "SPACE_TO_DEPTH", "SPLIT", "SPLIT_V", "STRIDED_SLICE", "TILE", "TRANSPOSE",
    "UNPACK",
})  # fmt: skip
"""Each element of the result is one of the data, or zero."""

MODULAR = frozenset({
    "ADD", "BATCH_MATMUL", "BITWISE_XOR", "CUMSUM", "MUL", "NEG", "REDUCE_PROD", "SCATTER_ND", "SQUARE",
    "SQUARED_DIFFERENCE", "SUB", "SUM", "UNSORTED_SEGMENT_PROD", "UNSORTED_SEGMENT_SUM",
})  # fmt: skip
"""The low bits of the result depend only on the low bits of the data."""

ORDERS = frozenset({
    "ARG_MAX", "ARG_MIN", "EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "MAX_POOL_2D", "MAXIMUM",
    "MINIMUM", "NOT_EQUAL", "REDUCE_MAX", "REDUCE_MIN", "TOPK_V2", "UNIQUE",
})  # fmt: skip
"""They only compare elements."""

_INDEX_PLACE = {
    **dict.fromkeys(("GATHER", "GATHER_ND", "REVERSE_SEQUENCE", *SEGMENTS), 1),
    **dict.fromkeys(("SCATTER_ND", "ONE_HOT"), 0),
    "DYNAMIC_UPDATE_SLICE": 2,
}
_CONDITION_FIRST = ("SELECT_V2", "IF")
_WITHOUT_DATA_RESULT = ORDERS - {"MAX_POOL_2D", "MAXIMUM", "MINIMUM", "REDUCE_MAX", "REDUCE_MIN", "TOPK_V2", "UNIQUE"}


def index_operands(op: Op) -> list[Value]:
    return [op.inputs[_INDEX_PLACE[op.kind]]] if op.kind in _INDEX_PLACE else []


def data_places(op: Op) -> list[int]:
    """The places of the inputs that are neither indices nor a condition."""
    other = 0 if op.kind in _CONDITION_FIRST else _INDEX_PLACE.get(op.kind)
    return [place for place in range(len(op.inputs)) if place != other]


def data_operands(op: Op) -> list[Value]:
    return [op.inputs[place] for place in data_places(op)]


def data_results(op: Op) -> list[Value]:
    """The results that have the type of the data."""
    if op.kind in _WITHOUT_DATA_RESULT or op.kind == "WHERE":
        return []
    return op.outputs[:1] if op.kind in ("TOPK_V2", "UNIQUE") else op.outputs


def data_types(op: Op) -> list[DType]:
    """The types that the kernel must have."""
    if op.kind in ("CAST", "BITCAST", *CONTROL_FLOW):
        return [value.dtype for value in (*data_operands(op), *op.outputs)]
    return [value.dtype for value in data_operands(op)[:1]]


def rank_of(op: Op) -> int:
    return max(len(value.shape) for value in op.inputs + op.outputs)


def is_quantized(op: Op) -> bool:
    """Such operators were chosen for the target by the quantization pass, and are left as they are."""
    return op.kind in ("QUANTIZE", "DEQUANTIZE") or any(value.quantization for value in op.inputs + op.outputs)
