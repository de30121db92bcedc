"""An activation that hands large values on unchanged rounds them a second time, unless its result keeps their steps."""

import math

from encircle.ir.graph import Graph, Op, Value
from encircle.quantization.calibrated.gates import floor_of
from encircle.quantization.calibrated.job import Job, Range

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
