"""Rewrites the integer kernels that tflite-micro gets wrong, as `targets/spec/cmsis_forms.py` defines them.

This follows quantization and keeps every scale, so a cure gives the integers that the kernel should have given. Only a
kernel that has no such cure is computed in float.
"""

from dataclasses import replace

import numpy as np

from encircle.errors import Caution
from encircle.ir import INT64, Array, Builder, Graph, Op, Quantization, Value, dims
from encircle.ir.operators.network import same_padding
from encircle.passes.rewriting import Replacement, Rule, rewrite
from encircle.passes.simplify import merge_reshapes
from encircle.targets.decompositions.movement import concatenate_in_batches
from encircle.targets.fit.delegation import in_floats
from encircle.targets.fit.ranks import with_fewer_axes
from encircle.targets.spec.cmsis_forms import FORMS
from encircle.targets.spec.target import Target


def avoid_faulty_kernels(graph: Graph, target: Target, *, keeps_rows: bool = False) -> None:
    """Cure each operator that the CPU would run and get wrong. What an NPU takes stays as it is.

    With `keeps_rows`, 1D convolutions are left for a later call, since their cure would stand in the way of patches.
    """
    cpu = target.host

    def fault_of(op: Op) -> str | None:
        if not cpu.gets_wrong(op) or target.takes(op):
            return None
        return next((name for name in cpu.operators[op.kind].wrong if name in FORMS and FORMS[name].is_of(op)), None)

    def cure(b: Builder, op: Op) -> Replacement:
        if (form := fault_of(op)) is None or (keeps_rows and _CURES.get(form) is _convolve_an_even_row):
            return None
        if form in _CURES:
            return _CURES[form](b, op)
        b.note(
            Caution(
                f"computed in float, as target '{cpu.name}' gets it wrong: {op.kind} {FORMS[form].text}", "fallback"
            )
        )
        return in_floats(b, op)

    if any(map(fault_of, graph.all_ops())):
        rewrite(graph, cure)
        rewrite(graph, _merge_inner_reshapes)


def _merge_inner_reshapes(b: Builder, op: Op) -> Replacement:
    """Merge the reshapes of neighbouring cures. One that makes an output may be the copy that gives it its name."""
    is_inner = op.kind == "RESHAPE" and op.output.quantization and b.graph.sink not in op.output.users
    return merge_reshapes(b, op) if is_inner else None


def _holding(b: Builder, array: Array, like: Value, channels: slice = slice(None)) -> Value:
    """Return a constant with the quantization parameters that `like` has for these channels."""
    quantization = like.quantization
    if quantization and quantization.axis is not None:
        scales, zero_points = quantization.scales[channels], quantization.zero_points[channels]
        quantization = replace(quantization, scales=scales, zero_points=zero_points)
    value = b.constant(array, like.dtype)
    value.quantization = quantization
    return value


def _on_fewer_axes(b: Builder, op: Op) -> Replacement:
    return with_fewer_axes(b, op, op.output.rank)


def _transpose_on_three_axes(b: Builder, op: Op) -> Value:
    *batch, rows, columns = op.inputs[0].shape
    matrices = b.reshape(op.inputs[0], (dims.product(batch), rows, columns))
    return b.reshape(b.emit("TRANSPOSE", matrices, perm=(0, 2, 1)), op.output.shape)


def _convolve_each_group(b: Builder, op: Op) -> Value:
    x, weights, bias = op.inputs
    groups = x.shape[3] // weights.shape[3]
    assert isinstance(groups, int)
    b.graph.allowance.require_operators(groups)
    filters, biases = weights.array, bias.array
    count = len(filters) // groups
    results = []
    for group, part in enumerate(b.split(x, 3, [weights.shape[3]] * groups)):
        own = slice(group * count, (group + 1) * count)
        results += b.redo(op, part, _holding(b, filters[own], weights, own), _holding(b, biases[own], bias, own))
    return concatenate_in_batches(b, *results, axis=3) or b.concat(results, 3)


def _convolve_an_even_row(b: Builder, op: Op) -> Value:
    """Let the last window end with the row, if a few zero weights do that. Else turn the row into a column."""
    x, weights, bias = op.inputs
    (batch, _, width, channels), taps, stride = x.shape, weights.shape[2], op.attrs["strides"][1]
    unread = dims.stored_size(width - (op.output.shape[2] - 1) * stride - taps)
    if op.kind == "CONV_2D" and 0 < 2 * unread <= dims.stored_size(taps):
        wider = _holding(b, np.pad(weights.array, [(0, 0), (0, 0), (0, unread), (0, 0)]), weights)
        return b.redo(op, x, wider, bias)[0]
    column, filters = b.reshape(x, (batch, width, 1, channels)), _holding(b, weights.array.swapaxes(1, 2), weights)
    [y] = b.redo(op, column, filters, bias, strides=(stride, 1), dilations=(op.attrs["dilations"][1], 1))
    return b.reshape(y, op.output.shape)


def _as_pointwise_convolution(b: Builder, op: Op) -> Value:
    """Turn a FULLY_CONNECTED into a CONV_2D, whose int16 kernel takes a scale for each channel."""
    x, weights, *biases = op.inputs
    assert x.quantization and weights.quantization
    if not biases:
        scales = np.float32(x.quantization.scales[0]) * np.array(weights.quantization.scales, np.float32)
        biases = [b.constant(np.zeros(len(scales)), INT64)]
        biases[0].quantization = Quantization(tuple(scales.tolist()), (0,) * len(scales), 0)
    pixels = b.reshape(x, (1, dims.product(x.shape[:-1]), 1, x.shape[-1]))
    filters = _holding(b, weights.array[:, None, None], weights)
    fused = {"activation": op.activation} if op.activation else {}
    y = b.emit("CONV_2D", pixels, filters, *biases, padding="VALID", strides=(1, 1), dilations=(1, 1), **fused)
    y.quantization = op.output.quantization
    return b.reshape(y, op.output.shape)


def _upsample_then_crop(b: Builder, op: Op) -> Value:
    """Compute all that the windows reach, and slice the result out. Zero weights make them reach far enough."""
    x, weights, bias = op.inputs
    starts, zeros, whole = [], [], []
    for axis, stride in enumerate(op.attrs["strides"], 1):
        size, taps, wanted = x.shape[axis], weights.shape[axis], op.output.shape[axis]
        start = same_padding(wanted, taps, stride)[0] if op.attrs["padding"] == "SAME" else 0
        needed = dims.maximum(dims.maximum(taps, stride), start + wanted - (size - 1) * stride)
        starts.append(start)
        zeros.append((0, dims.stored_size(needed - taps)))
        whole.append((size - 1) * stride + needed)
    batch, *_, channels = op.output.shape
    filters = _holding(b, np.pad(weights.array, [(0, 0), *zeros, (0, 0)]), weights)
    [y] = b.redo(op, x, filters, bias, padding="VALID", shape=(batch, *whole, channels))
    if y.shape == op.output.shape:
        return y
    return b.emit("SLICE", y, begin=(0, *starts, 0), size=op.output.shape)


_CURES: dict[str, Rule] = {
    "int16_by_channel": _as_pointwise_convolution,
    "int16_groups": _convolve_each_group,
    "int8_long_transpose": _transpose_on_three_axes,
    "int8_row_broadcast": _on_fewer_axes,
    "int8_stacked_rows": _on_fewer_axes,
    "int8_uneven_row": _convolve_an_even_row,
    "int8_uneven_upsampling": _upsample_then_crop,
}
