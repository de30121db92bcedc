"""Finds the operator for which each of XNNPACK's kernels stands, since the profiler gives only the kernel's name."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from encircle.runtimes.litert_profiler import Event

LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL")
_RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
_KINDS_BY_KERNEL = {
    **dict.fromkeys(("Convolution", "Deconvolution", "Fully Connected", "Dynamic Fully Connected"), LAYERS),
    **dict.fromkeys(("Mean", "Mean Squared", "Sum", "Sum Squared"), ("MEAN", "SUM")),
    "Average Pooling": ("AVERAGE_POOL_2D",),
    "Batch Matrix Multiply": LAYERS,
    "Clamp": ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "MINIMUM", "MAXIMUM"),
    "Constant Pad": ("PAD", "PADV2"),
    "Convert": ("QUANTIZE", "DEQUANTIZE", "CAST"),
    "Copy": ("CONCATENATION", "SPLIT", "SPLIT_V", *_RESHAPES),
    "Divide": ("DIV",),
    "HardSwish": ("HARD_SWISH",),
    "Invalid Unary Op": ("LOGISTIC", "TANH", "ELU", "GELU", "HARD_SWISH", "LEAKY_RELU"),  # This is a lookup table.
    "Max Pooling": ("MAX_POOL_2D",),
    "Multiply": ("MUL",),
    "Negate": ("NEG",),
    "Reciprocal Square Root": ("RSQRT",),
    "Resize Bilinear": ("RESIZE_BILINEAR",),
    "Sigmoid": ("LOGISTIC",),
    "Slice": ("SLICE", "STRIDED_SLICE"),
    "Square": ("SQUARE", "MUL"),
    "Square Root": ("SQRT",),
    "Static Reshape": _RESHAPES,
    "Subtract": ("SUB",),
}
"""Any other kernel has the name of its operator, or is taken for an operator that is left over."""
_LAYER_SCORE, _KIND_SCORE, _LEFT_OVER_SCORE = 100, 10, 1


class Operator(NamedTuple):
    """An operator of a file. `inputs` are the indices of the operators whose results it reads."""

    kind: str
    inputs: Sequence[int]
    is_constant: bool


def seconds_by_operator(operators: Sequence[Operator], events: Sequence[Event]) -> list[float]:
    """Return the time of each operator. One that XNNPACK has fused into another has none.

    LiteRT gives each partition all the operators that XNNPACK takes and whose inputs are ready by then.
    """
    seconds = [0.0] * len(operators)
    own = {event.operator for event in events}
    waiting = [index for index in range(len(operators)) if index not in own]
    done: set[int] = set()
    for is_partition, group in itertools.groupby(events, key=lambda event: event.operator is None):
        run = list(group)
        if is_partition:
            for index in waiting:
                if done.issuperset(operators[index].inputs):
                    done.add(index)
            members = [index for index in waiting if index in done and not operators[index].is_constant]
            waiting = [index for index in waiting if index not in done]
            positions = _aligned([event.name for event in run], [operators[index].kind for index in members])
            indices = [members[position] for position in positions]
        else:
            indices = [event.operator or 0 for event in run]
        for index, event in zip(indices, run, strict=True):
            seconds[index] += event.seconds
            done.add(index)
    return seconds


def _aligned(kernels: Sequence[str], kinds: Sequence[str]) -> list[int]:
    """Return the position in `kinds` for each kernel, as the best match of the two sequences.

    A kernel without a match, such as the one that rounds the input of a layer, counts for the next that has one.
    """
    scores = {kernel: np.array([_score(kernel, kind) for kind in kinds], np.int32) for kernel in set(kernels)}
    best = np.zeros((len(kernels) + 1, len(kinds) + 1), np.int32)
    for row, kernel in enumerate(kernels):
        best[row + 1, 1:] = np.maximum.accumulate(np.maximum(best[row, 1:], best[row, :-1] + scores[kernel]))
    positions, column, last = [], len(kinds), len(kinds) - 1
    for row in range(len(kernels), 0, -1):
        while column and best[row, column - 1] == best[row, column]:
            column -= 1
        if best[row, column] > best[row - 1, column]:
            last = column = column - 1
        positions.append(last)
    return positions[::-1]


def _score(kernel: str, kind: str) -> int:
    name = kernel.partition(" (")[0]
    if kind in _KINDS_BY_KERNEL.get(name, (name.upper().replace(" ", "_"),)):
        return _LAYER_SCORE if kind in LAYERS else _KIND_SCORE
    return 0 if name in _KINDS_BY_KERNEL else _LEFT_OVER_SCORE
