"""Says what each kernel of tflite-micro takes from the arena besides its tensors, on each kind of build.

The sizes are those that tflite-micro 90b983c and CMSIS-NN 4ab83cc ask for in `Prepare`.
"""

import math
from enum import Enum, auto

from encircle.analysis.liveness import ALIGNMENT
from encircle.ir import FLOAT32, INT8, INT16, Op, Value
from encircle.ir.dims import stored_size
from encircle.ir.operators.network import GATES, SEQUENCE_LSTM


class Build(Enum):
    REFERENCE = auto()
    """The reference kernels, on a host with pointers of 64 bits. They need less on a board."""
    PLAIN = auto()
    """CMSIS-NN in plain C, on such a host. It needs less on a Cortex-M0 or M3."""
    DSP = auto()
    """CMSIS-NN on a Cortex-M4, M7 or M33."""
    HELIUM = auto()
    """CMSIS-NN on a Cortex-M55 or M85."""

    @property
    def pointer_bytes(self) -> int:
        return 8 if self in (Build.REFERENCE, Build.PLAIN) else 4


_KINDS_BY_BYTES = {
    0: """BATCH_TO_SPACE_ND BROADCAST_TO CEIL COS DYNAMIC_UPDATE_SLICE EXP EXPAND_DIMS FILL FLOOR FLOOR_DIV FLOOR_MOD
        LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR MAXIMUM MINIMUM NEG REVERSE_V2 ROUND SIN SLICE SQRT SQUARE TRANSPOSE
        ZEROS_LIKE""",
    4: "ARG_MAX ARG_MIN CUMSUM RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SHAPE SPLIT SPLIT_V",
    8: "CAST PACK UNPACK",
    16: "LOGISTIC RELU6 SELECT_V2 SPACE_TO_BATCH_ND TANH",
    24: "IF L2_NORMALIZATION WHILE",
    32: """ABS DEQUANTIZE EQUAL GATHER_ND GREATER GREATER_EQUAL HARD_SWISH LESS LESS_EQUAL NOT_EQUAL PRELU QUANTIZE
        RELU RSQRT""",
    36: "DEPTH_TO_SPACE DIV LEAKY_RELU MIRROR_PAD RESHAPE SPACE_TO_DEPTH SQUEEZE",
    40: "GATHER LOG_SOFTMAX",
    52: "MEAN MUL REDUCE_ALL REDUCE_MAX REDUCE_MIN SUM",
    56: "CONCATENATION",
    64: "EMBEDDING_LOOKUP PAD PADV2",
    72: "ADD L2_POOL_2D SUB",
    88: "AVERAGE_POOL_2D MAX_POOL_2D",
    100: "BATCH_MATMUL SOFTMAX",
    108: "CONV_2D DEPTHWISE_CONV_2D",
    112: "FULLY_CONNECTED SQUARED_DIFFERENCE",
    116: "TRANSPOSE_CONV",
    120: "STRIDED_SLICE",
    256: "ELU",
    1056: SEQUENCE_LSTM,
}
OWN_BYTES = {kind: size for size, kinds in _KINDS_BY_BYTES.items() for kind in kinds.split()}
"""Each operator keeps at most so many bytes of options and of its kernel's own data, on any build."""
_REDUCTIONS = ("MEAN", "REDUCE_ALL", "REDUCE_MAX", "REDUCE_MIN", "SUM")
_SOFTMAX_TABLE_BYTES = 513 * 2
_MATMUL_SCALES_BYTES = 32
_TENSOR_HEADER_BYTES = 64
_FEW_CHANNELS = 16
_HELIUM_CHANNELS = 124
"""Helium's depthwise convolution works on so many channels at a time."""


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def tensor_record_bytes(build: Build) -> int:
    """Return what the interpreter keeps for each tensor of the file, be it computed or constant."""
    return 3 * build.pointer_bytes


def persistent_bytes(op: Op, build: Build) -> int:
    """Return what the interpreter and the kernel keep for `op` through all runs, without the records of its tensors."""
    node = 8 * build.pointer_bytes
    return node + OWN_BYTES.get(op.kind, 0) + sum(map(aligned, _persistent_buffers(op, build)))


def _persistent_buffers(op: Op, build: Build) -> list[int]:
    dtype = op.output.dtype
    if op.kind in ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"):
        has_scales = dtype != FLOAT32 or build is Build.REFERENCE or op.kind == "TRANSPOSE_CONV"
        return [4 * _sizes(op.output)[-1]] * 2 * has_scales
    if op.kind == "FULLY_CONNECTED":
        has_weight_sums = dtype == INT8 and build is Build.HELIUM and not is_run_as_pointwise(op)
        return [4 * _sizes(op.output)[-1]] * (2 * has_channel_scales(op) + has_weight_sums)
    if op.kind == "BATCH_MATMUL":
        x, y = op.inputs
        transposed = [x] * op.attrs["adj_x"] + [y] * (not op.attrs["adj_y"])
        copies = [_TENSOR_HEADER_BYTES + _count(each) * dtype.itemsize for each in transposed]
        return copies + [_MATMUL_SCALES_BYTES] * (dtype != FLOAT32)
    if op.kind == "SOFTMAX" and op.inputs[0].dtype == INT16:
        return [_SOFTMAX_TABLE_BYTES] * 2
    if op.kind == SEQUENCE_LSTM and dtype != FLOAT32 and build is not Build.REFERENCE:
        return [4 * dtype.itemsize * _sizes(op.output)[-1]] * 2 * GATES
    return []


def scratch_buffers(op: Op, build: Build) -> list[int]:
    """Return the sizes of the buffers that the kernel needs while it runs. They share the arena with the tensors."""
    y = op.output
    if op.kind in (*_REDUCTIONS, "MIRROR_PAD"):
        has_sums = op.kind in ("MEAN", "SUM") and y.dtype != FLOAT32
        return [4 * _count(y)] * has_sums + [4 * max(op.inputs[0].rank, 1)] * 2
    if op.kind == SEQUENCE_LSTM:
        is_arms = y.dtype != FLOAT32 and build is not Build.REFERENCE
        steps = _sizes(y)[0 if op.attrs.get("time_major", True) else 1]
        return [_count(y) // steps * max(y.dtype.itemsize, 2)] * (3 if is_arms else 4)
    if y.dtype not in (INT8, INT16):
        return []
    if op.kind == "TRANSPOSE_CONV":
        return _for_transposed_convolution(op, build)
    return [] if build is Build.REFERENCE else [size for size in _for_cmsis_nn(op, build) if size]


def _for_cmsis_nn(op: Op, build: Build) -> list[int]:
    channels, is_int8 = math.prod(_sizes(op.output)[-1:]), op.output.dtype == INT8
    if op.kind == "CONV_2D":
        return [_for_convolution(op, build)]
    if op.kind == "DEPTHWISE_CONV_2D" and is_int8:
        return [_for_depthwise_convolution(op, build)]
    if op.kind == "FULLY_CONNECTED" and is_int8 and is_run_as_pointwise(op):
        return [0 if has_channel_scales(op) else 8 * channels, _for_pointwise(op, build)]
    if op.kind == "AVERAGE_POOL_2D" and build is Build.DSP:
        return [4 * channels]
    if op.kind == "BATCH_MATMUL" and is_int8 and build is Build.HELIUM:
        return [4 * channels]
    return []


def _for_convolution(op: Op, build: Build) -> int:
    (*_, channels), (_, rows, columns, _) = map(_sizes, op.inputs[:2])
    depth = rows * columns * channels
    if op.output.dtype == INT16:
        return 8 * aligned(depth, 8) if build is Build.HELIUM else 4 * depth
    if is_pointwise(op):
        return _for_pointwise(op, build) if op.attrs["strides"] == (1, 1) else 0
    if build is Build.HELIUM and runs_along_one_row(op):
        return _for_one_row(op) or _for_patches(depth, build)
    return _for_patches(depth, build)


def _for_patches(depth: int, build: Build) -> int:
    """Return the bytes for the input patches of an int8 convolution: four in int8, or two in int16."""
    return 4 * aligned(depth, 16 if build is Build.HELIUM else 4)


def _for_pointwise(op: Op, build: Build) -> int:
    """Return the bytes that only the DSP kernel needs, and only from Arm's own compiler."""
    return 4 * _sizes(op.inputs[0])[-1] if build is Build.DSP else 0


def _for_one_row(op: Op) -> int | None:
    """Return the bytes for a padded end of the row, or None if the two ends meet."""
    (*_, width, channels), (_, _, taps, _) = map(_sizes, op.inputs[:2])
    stride, count = op.attrs["strides"][1], _sizes(op.output)[2]
    before, odd = divmod(max((count - 1) * stride + taps - width, 0), 2)
    if math.ceil(before / stride) + math.ceil((before + odd) / stride) > count:
        return None
    return (taps + before) * channels


def _for_depthwise_convolution(op: Op, build: Build) -> int:
    (batch, *_, channels), (_, rows, columns, results) = map(_sizes, op.inputs[:2])
    taps = rows * columns
    as_convolution = _for_patches(taps, build) + taps * results if build is Build.HELIUM and channels == 1 else 0
    if channels != results or batch != 1 or op.attrs["dilations"] != (1, 1):
        return as_convolution
    if build is Build.HELIUM:
        return 4 * _HELIUM_CHANNELS * taps
    return 2 * channels * taps if build is Build.DSP and (rows, columns) != (3, 3) else 0


def _for_transposed_convolution(op: Op, build: Build) -> list[int]:
    if op.output.dtype == INT16 or build is Build.REFERENCE:
        return [4 * op.output.dtype.itemsize * _count(op.output)]
    (_, _, width, channels), (results, rows, columns, _) = map(_sizes, op.inputs[:2])
    if is_run_as_convolution(op):
        return [_for_patches(rows * columns * channels, build), _count(op.inputs[1])]
    down, across = op.attrs["strides"]
    return [4 * ((width - 1) * across + max(columns, down)) * results * max(rows, down), 0]


def has_channel_scales(layer: Op) -> bool:
    quantization = layer.inputs[1].quantization
    return bool(quantization and len(quantization.scales) > 1)


def is_pointwise(convolution: Op) -> bool:
    """Return whether CMSIS-NN gives an int8 CONV_2D to its kernel for windows of one pixel."""
    x, weights = convolution.inputs[:2]
    return weights.shape[1:] == (1, 1, x.shape[3]) and convolution.attrs["dilations"] == (1, 1)


def runs_along_one_row(convolution: Op) -> bool:
    """Return whether CMSIS-NN gives an int8 CONV_2D to its kernel for images of one row."""
    (_, height, _, channels), (_, rows, _, depth) = map(_sizes, convolution.inputs[:2])
    is_aligned = depth == channels and convolution.attrs["strides"][1] * channels % 4 == 0
    return height == rows == convolution.attrs["dilations"][1] == 1 and is_aligned and not is_pointwise(convolution)


def is_run_as_convolution(transposed: Op) -> bool:
    """Return whether CMSIS-NN computes an int8 TRANSPOSE_CONV as a convolution with mirrored weights."""
    return max(transposed.attrs["strides"]) <= 2 and _sizes(transposed.inputs[0])[3] > _FEW_CHANNELS


def is_run_as_pointwise(layer: Op) -> bool:
    """Return whether CMSIS-NN computes an int8 FULLY_CONNECTED as a pointwise convolution."""
    return layer.output.rank > 2 and _sizes(layer.inputs[1])[-1] % 4 == 0


def _sizes(x: Value) -> list[int]:
    return list(map(stored_size, x.shape))


def _count(x: Value) -> int:
    return math.prod(_sizes(x))
