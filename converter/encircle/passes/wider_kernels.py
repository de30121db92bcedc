"""Replaces a PAD before a convolution by SAME padding, with rows and columns of zeros around the kernel.

PyTorch pads a strided convolution at the start of each axis, where SAME does not. The zeros shift SAME's windows to the
same places. That is exact only in integers, since an infinite float times zero is NaN.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from encircle.analysis.work import multiply_adds
from encircle.ir import Builder, Constant, Graph, Op, Value
from encircle.ir.dims import stored_size
from encircle.ir.operators.network import same_padding, span

_MOST_ZEROS = 8
_COST_OF_A_COPY = 4
"""To pad one element takes about as long as so many multiply-adds."""
_Zeros = tuple[int, int]


class Widening(NamedTuple):
    """Says how many zeros a convolution's kernel needs before and after its height and its width."""

    conv: Op
    zeros: tuple[_Zeros, ...]
    added_work: int


def widening_before(conv: Op) -> Widening | None:
    """Return how `conv` can do without the PAD that it reads, if it can."""
    if conv.kind not in ("CONV_2D", "DEPTHWISE_CONV_2D") or conv.attrs["padding"] != "VALID":
        return None
    padded, weights = conv.inputs[:2]
    pad = padded.made_only_by("PAD")
    if not (pad and padded.is_static and padded.quantization and padded.quantization == pad.inputs[0].quantization):
        return None
    batch, *amounts, channels = pad.attrs["paddings"]
    has_plain_zeros = weights.quantization and not any(weights.quantization.zero_points)
    if (batch, channels) != ((0, 0), (0, 0)) or not (weights.constant and has_plain_zeros and len(weights.users) == 1):
        return None
    sizes, kernel, results = (tuple(map(stored_size, x.shape[1:3])) for x in (pad.inputs[0], weights, conv.output))
    zeros = []
    for axis, (stride, dilation) in enumerate(zip(conv.attrs["strides"], conv.attrs["dilations"], strict=True)):
        found = _zeros_for(sizes[axis], kernel[axis], stride, dilation, amounts[axis][0])
        if found is None or results[axis] != -(-sizes[axis] // stride):
            return None
        zeros.append(found)
    height, width = (taps + sum(added) for taps, added in zip(kernel, zeros, strict=True))
    work = multiply_adds(conv)
    return Widening(conv, tuple(zeros), work // (kernel[0] * kernel[1]) * height * width - work)


def _zeros_for(size: int, taps: int, stride: int, dilation: int, start: int) -> _Zeros | None:
    """Return the fewest zeros with which SAME puts the first real tap `start` elements before the image."""
    for before, after in sorted(itertools.product(range(_MOST_ZEROS + 1), repeat=2), key=sum):
        if same_padding(size, span(before + taps + after, dilation), stride)[0] == start + before * dilation:
            return before, after
    return None


def drop_pad(graph: Graph, widening: Widening, takes: Callable[[Op], bool]) -> bool:
    """Apply a widening if the target takes the result, and return whether it did."""
    conv = widening.conv
    padded, weights, *bias = conv.inputs
    assert padded.producer is not None
    wider = Value.holding(Constant.of(np.pad(weights.array, ((0, 0), *widening.zeros, (0, 0)))))
    wider.quantization = weights.quantization
    with graph.inserting(before=conv):
        [result] = Builder(graph, conv.origin).redo(conv, padded.producer.inputs[0], wider, *bias, padding="SAME")
    is_taken = result.producer is not None and takes(result.producer)
    if is_taken:
        conv.output.replace_with(result)
    graph.prune()
    return is_taken


def drop_cheap_pads(graph: Graph, takes: Callable[[Op], bool]) -> None:
    """Widen each kernel for which that takes no longer than the PAD did, as in a depthwise convolution."""
    for each in graph.walk():
        for widening in filter(None, [widening_before(op) for op in each.ops]):
            if widening.added_work <= _COST_OF_A_COPY * stored_size(widening.conv.inputs[0].size):
                drop_pad(each, widening, takes)
