"""Respells and rescales activation functions so that they lose less in integers."""

import math

import numpy as np

from encircle.ir import Builder, Graph, Op
from encircle.passes.rewriting import Replacement, rewrite
from encircle.quantization.calibration.ranges import gate_floor, observe
from encircle.quantization.calibration.state import Calibration, Range
from encircle.quantization.heuristics import MAX_SCALE_GROWTH, UNEVEN_CHANNELS
from encircle.quantization.qparams import channels_of
from encircle.quantization.tuning.equalization import equalize_channels, relative_ranges
from encircle.quantization.tuning.float_layers import bias_of, float_constant, linear_producer, set_weights, unname


def equalize_through_hard_swish(graph: Graph, calib: Calibration) -> bool:
    """Spell hard-swish as x * gate(x) with a depthwise layer as the gate, and equalize its channels.

    Where the mode `mixed` widens to int16 it splits every one after a layer, since only the product has such kernels.
    """
    if calib.widens_to_float:
        return False
    chosen: dict[Op, Op] = {}
    for op in graph.ops:
        if op.kind != "HARD_SWISH" or op.origin in calib.keep_float:
            continue
        x, layer = op.inputs[0], linear_producer(op.inputs[0], calib)
        if not layer or len(x.users) != 1 or x.rank != 4:
            continue
        if calib.sqnr_target is not None or np.median(relative_ranges(x, calib)) < UNEVEN_CHANNELS:
            chosen[op] = layer

    def split(b: Builder, op: Op) -> Replacement:
        if op not in chosen:
            return None
        # hard_swish(x) = (x / 6) * relu6(x + 3), and the layer takes the division.
        sixth, layer, channels = op.inputs[0], chosen[op], channels_of(op.output)
        set_weights(layer, layer.inputs[1].array / 6, bias_of(layer) / 6)
        unname(sixth)
        slopes, offsets = float_constant(np.full((1, 1, 1, channels), 6)), float_constant(np.full(channels, 3))
        window = {"padding": "VALID", "strides": (1, 1), "dilations": (1, 1)}
        return b.mul(sixth, b.emit("DEPTHWISE_CONV_2D", sixth, slopes, offsets, activation="RELU6", **window))

    rewrite(graph, split)
    if chosen:
        observe(graph, calib)
        equalize_channels(graph, calib)
    return bool(chosen)


def reuse_input_scales(graph: Graph, calib: Calibration) -> bool:
    """Give an activation that passes large values unchanged the scale of its input, so that they are rounded once."""
    ranges, before = calib.plan.ranges, dict(calib.plan.ranges)
    for op in calib.plan.types:
        if op.kind in ("HARD_SWISH", "GELU"):
            width = ranges[op.inputs[0]].width
        elif op.kind == "MUL" and gate_floor(op.inputs[0]).ndim:
            width = ranges[op.inputs[0]].width * ranges[op.inputs[1]].high
        else:
            continue
        own = ranges[op.output]
        if own.width < width < MAX_SCALE_GROWTH * own.width and not math.isclose(own.width, width):
            ranges[op.output] = Range(own.low, own.low + width)
    return ranges != before
