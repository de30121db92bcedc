"""Widens measured ranges where the scales that the quantizer derives from them would break a layer."""

from collections.abc import Sequence

import numpy as np

from encircle.backends.flatbuffer.container import Blob
from encircle.backends.flatbuffer.fields import builtin_name, text, vector
from encircle.backends.flatbuffer.schema import TFLITE, Table
from encircle.ir.dtypes import Array
from encircle.quantization.native.layers import CHANNEL_AXES

Ranges = dict[str, dict[str, Array]]
"""The quantizer's form: "min" and "max" by tensor name. For weights they have an entry for each channel."""
_NARROWEST = 1e-9
"""What the quantizer takes for the range of a tensor that was always 0."""
_LARGEST_GAIN = 64
_WEIGHT_STEPS = 127
_BIAS_STEPS = 2**30
"""Half of int32, which leaves the other half to the sum."""


def widen_narrow_results(ranges: Ranges, model: Table) -> None:
    """Kernels abort on a result whose scale is far below their operands': one that was always 0, or a sum that cancels.

    Nothing is lost by a wider one, as the operands are known no better than to one of their own steps.
    """
    main = model.subgraphs[0]
    for operator in main.operators or ():
        is_sum = builtin_name(TFLITE, model.operatorCodes[operator.opcodeIndex]) in ("ADD", "SUB")
        operands, results = (
            [name for index in vector(side) if index >= 0 and (name := text(main.tensors[index].name)) in ranges]
            for side in (operator.inputs, operator.outputs)
        )
        widest = np.float32(max((_reach(ranges[name]) for name in operands), default=0))
        for name in results:
            reach = _reach(ranges[name])
            least = widest if reach == 0 else widest / _LARGEST_GAIN * is_sum
            if reach < least:
                ranges[name] = {"min": np.asarray(-least), "max": np.asarray(least)}


def _reach(measured: dict[str, Array]) -> float:
    return float(max(-measured["min"].item(), measured["max"].item()))


def make_room_for_biases(ranges: Ranges, model: Table, buffers: Sequence[Blob | None], bits: int) -> None:
    """A bias is counted in steps of input times weight, and the quantizer lets that count overflow.

    It does so in channels whose weights have all but vanished, which many trained networks have.
    """
    main = model.subgraphs[0]
    for operator in main.operators or ():
        kind = builtin_name(TFLITE, model.operatorCodes[operator.opcodeIndex])
        operands = [main.tensors[index] for index in vector(operator.inputs) if index >= 0]
        if kind == "TRANSPOSE_CONV":
            operands = [operands[2], operands[1], *operands[3:]]
        if kind not in CHANNEL_AXES or len(operands) < 3:
            continue
        x, weights, bias = operands
        blobs, measured = (buffers[weights.buffer], buffers[bias.buffer]), ranges.get(text(x.name))
        if not blobs[0] or not blobs[1] or not measured or TFLITE.name("TensorType", bias.type) != "FLOAT32":
            continue
        magnitudes = np.abs(blobs[0].load().view(np.float32)).reshape(vector(weights.shape))
        others = tuple(axis for axis in range(magnitudes.ndim) if axis != CHANNEL_AXES[kind])
        own = ranges.get(text(weights.name), {"max": magnitudes.max(others, keepdims=True)})["max"]
        step = max(_reach(measured), _NARROWEST) / 2**bits
        needed = np.abs(blobs[1].load().view(np.float32)) * (_WEIGHT_STEPS / _BIAS_STEPS / step)
        reach = np.maximum(own, needed.reshape(own.shape))
        ranges[text(weights.name)] = {"min": -reach, "max": reach}
