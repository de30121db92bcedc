"""Adds the forms in which LiteRT's GPU accelerator grows an axis wrongly: the batch, or the channels."""

from encircle.ir.graph import Op
from encircle.targets.forms import FORMS, Form


def _has_pointwise_multiplier(op: Op) -> bool:
    if op.kind != "DEPTHWISE_CONV_2D":
        return False
    return op.inputs[1].shape[1:3] == (1, 1) and op.output.shape[3] != op.inputs[0].shape[3]


def _pads_batch(op: Op) -> bool:
    return any(amounts != (0, 0) for amounts in op.attrs.get("paddings", ())[:1])


FORMS |= {
    "padded_batch": Form("that pads its first axis", _pads_batch),
    "pointwise_multiplier": Form("with 1x1 weights that multiply the channels", _has_pointwise_multiplier),
}
