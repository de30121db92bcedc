"""Respells and rescales activation functions so that they lose less in integers."""

import math

import numpy as np

from encircle.ir.builder import Builder
from encircle.ir.graph import Graph, Op, Value
from encircle.passes.rewriting import Replacement, rewrite
from encircle.quantization.calibration.job import Job, Range
from encircle.quantization.calibration.observations import observe
from encircle.quantization.calibration.ranges import floor_of
from encircle.quantization.kernels.weighted_layers import channels_of
from encircle.quantization.tuning.equalization import equalize_channels, filled_shares
from encircle.quantization.tuning.float_layers import bias_of, floats, is_editable, set_weights, unname

# Spells hard-swish as x * gate(x), with a depthwise layer for the gate, so that its channels can be equalized.

_UNEVEN = 0.5
"""A typical channel must fill less than this share of the widest for the second operator to pay."""


def equalize_through_gates(graph: Graph, job: Job) -> bool:
    swishes = [op for op in graph.ops if op.kind == "HARD_SWISH" and _follows_layer(op, job)]
    may_widen = job.min_decibels is not None  # and HARD_SWISH has no int16 kernel
    chosen = {op for op in swishes if may_widen or np.median(filled_shares(op.inputs[0], job)) < _UNEVEN}

    def split(b: Builder, op: Op) -> Replacement:
        if op not in chosen:
            return None
        sixth, layer = op.inputs[0], op.inputs[0].producer
        assert layer
        set_weights(layer, layer.inputs[1].array / 6, bias_of(layer) / 6)
        unname(sixth)
        slopes, offsets = np.full((1, 1, 1, channels_of(sixth)), 6), np.full(channels_of(sixth), 3)
        window = {"padding": "VALID", "strides": (1, 1), "dilations": (1, 1)}
        gate = b.emit("DEPTHWISE_CONV_2D", sixth, floats(slopes), floats(offsets), activation="RELU6", **window)
        return b.mul(sixth, gate)

    rewrite(graph, split)
    if chosen:
        observe(graph, job)
        equalize_channels(graph, job)
    return bool(chosen)


def _follows_layer(op: Op, job: Job) -> bool:
    x = op.inputs[0]
    is_plain = is_editable(x.producer, job) and x.producer and not x.producer.attrs.get("activation")
    return bool(is_plain) and len(x.users) == 1 and x.rank == 4 and op.origin not in job.kept


# An activation that hands large values on unchanged rounds them a second time, unless its result keeps their steps.

_COARSER = 1.6
"""How much a result's steps may grow for that, since the small values are rounded again all the same."""


def keep_steps(graph: Graph, job: Job) -> bool:
    ranges, before = job.plan.ranges, dict(job.plan.ranges)
    for op in job.plan.types:
        if found := _passed_on(op, job):
            width, own = ranges[found[0]].width * found[1], ranges[op.output]
            if own.width < width < _COARSER * own.width and not math.isclose(own.width, width):
                ranges[op.output] = Range(own.low, own.low + width)
    return ranges != before


def _passed_on(op: Op, job: Job) -> tuple[Value, float] | None:
    """The operand, and the factor that its large values get."""
    if op.kind in ("HARD_SWISH", "GELU"):
        return op.inputs[0], 1
    if op.kind == "MUL" and floor_of(op.inputs[0]).ndim:
        return op.inputs[0], job.plan.ranges[op.inputs[1]].high
    return None
