"""Gives the second factor of an int8 product a zero point of 0, without which XNNPACK leaves it to a slow kernel."""

import math
from collections.abc import Mapping

from encircle.ir import Graph, Op, Value
from encircle.quantization.calibration.state import UNBOUNDED, Range
from encircle.quantization.qparams import REARRANGEMENTS, SELECTIONS

_MOST_WIDENING = math.sqrt(2)
"""A range may lose half a bit. Keys and values lie around 0, and lose much less."""
_MOST_RESCALING = 128
"""XNNPACK fails on a product whose sums are scaled by twice as much, as when they all cancel."""


def symmetric_factors(graph: Graph, ranges: Mapping[Value, Range]) -> dict[Value, Range]:
    """Return symmetric ranges for the second factors of BATCH_MATMUL that nothing else reads."""
    found: dict[Value, Range] = {}
    for op in graph.ops:
        if op.kind == "BATCH_MATMUL" and (tensors := _factor_alone(op)) and (own := ranges.get(tensors[-1])):
            scale = max(-own.low / 128, own.high / 127)
            first, result = (ranges.get(x, UNBOUNDED) for x in (op.inputs[0], op.output))
            can_be_scaled = 0 < first.width * scale < _MOST_RESCALING * result.width < math.inf
            if can_be_scaled and 255 * scale <= _MOST_WIDENING * own.width:
                found |= dict.fromkeys(tensors, Range(-128 * scale, 127 * scale))
    return found


def _factor_alone(product: Op) -> list[Value]:
    """Return the second factor and the tensors that are rearranged into it, if only this product has their scale."""
    tensors = [product.inputs[1]]
    while move := tensors[-1].made_by(*REARRANGEMENTS):
        tensors.append(move.inputs[0])
    is_alone = product.inputs[0] is not tensors[0] and all(len(x.users) == 1 for x in tensors)
    has_own_scale = tensors[-1].producer is not None and not tensors[-1].made_by(*SELECTIONS)
    return tensors if is_alone and has_own_scale else []
