"""Merges explicit padding, and folds it into a convolution's padding mode where the two are the same."""

from encircle.ir import Builder, Op
from encircle.ir.operators.movement import axis_after_reshape
from encircle.ir.operators.network import same_padding, span
from encircle.passes.rewriting import Replacement, Rules

rules = Rules()


@rules.on("PAD")
def merge_pads(b: Builder, op: Op) -> Replacement:
    inner = op.inputs[0].made_only_by("PAD")
    if inner is None:
        return None
    pairs = zip(inner.attrs["paddings"], op.attrs["paddings"], strict=True)
    return b.pad(inner.inputs[0], [(one[0] + other[0], one[1] + other[1]) for one, other in pairs])


@rules.on("RESHAPE")
def pad_after_reshapes(b: Builder, op: Op) -> Replacement:
    """Move a PAD out from between two reshapes, as they stand around it in an image of one channel."""
    pad = op.inputs[0].made_only_by("PAD")
    if pad is None or not pad.inputs[0].made_only_by("RESHAPE") or not op.output.is_static:
        return None
    if pad.output.rank != op.output.rank or not pad.inputs[0].is_static or 0 in pad.inputs[0].shape:
        return None
    shape, paddings = list(op.output.shape), [(0, 0)] * op.output.rank
    for axis, amounts in enumerate(pad.attrs["paddings"]):
        if amounts != (0, 0):
            new_axis = axis_after_reshape(pad.output.shape, op.output.shape, axis)
            if new_axis is None:
                return None
            shape[new_axis], paddings[new_axis] = pad.inputs[0].shape[axis], amounts
    return b.pad(b.reshape(pad.inputs[0], shape), paddings)


@rules.on("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D")
def pad_as_same(b: Builder, op: Op) -> Replacement:
    """Replace a PAD by SAME padding.

    The amounts at the start must be SAME's, and those at the end may differ if the result keeps its shape.
    """
    pad = op.inputs[0].made_by("PAD")
    if pad is None or op.attrs["padding"] != "VALID":
        return None
    x, (batch, *spatial, channels) = pad.inputs[0], pad.attrs["paddings"]
    kernel = op.inputs[1].shape[:3] if op.kind == "CONV_3D" else op.inputs[1].shape[1:3]
    axes = zip(x.shape[1:-1], kernel, op.attrs["dilations"], op.attrs["strides"], strict=True)
    starts = [same_padding(size, span(taps, dilation), stride)[0] for size, taps, dilation, stride in axes]
    if batch != (0, 0) or channels != (0, 0) or starts != [start for start, _ in spatial]:
        return None
    same = b.redo(op, x, *op.inputs[1:], padding="SAME")[0]
    return same if same.shape == op.output.shape else None
