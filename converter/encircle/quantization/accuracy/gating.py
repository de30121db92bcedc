"""Spells hard-swish as x * gate(x), with a depthwise layer for the gate, so that its channels can be equalized."""

import numpy as np

from encircle.ir.builder import Builder
from encircle.ir.graph import Graph, Op
from encircle.passes.rewriting import Replacement, rewrite
from encircle.quantization.accuracy.equalize import equalize_channels, filled_shares
from encircle.quantization.accuracy.layers import bias_of, floats, is_editable, set_weights, unname
from encircle.quantization.calibrated.job import Job
from encircle.quantization.calibrated.observations import observe
from encircle.quantization.native.layers import channels_of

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
