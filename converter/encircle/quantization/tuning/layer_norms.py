"""The variance of a layer norm, without the squares as a tensor: in int8, all but the largest of them round to 0."""

import math

from encircle.ir.builder import Builder
from encircle.ir.dims import product
from encircle.ir.graph import Graph, Op, Value
from encircle.passes.patterns import with_scalar
from encircle.passes.rewriting import Replacement, rewrite
from encircle.quantization.calibration.job import Job
from encircle.quantization.kernels.weighted_layers import channels_of

_WIDE = 8
"""The largest variance over the least."""


def sum_squares_in_products(graph: Graph, job: Job) -> bool:
    """Each row times itself, as a BATCH_MATMUL, whose kernel rounds only the sum."""
    _split_wide_variances(graph, job)
    chosen = {op for op in graph.ops if squared_rows(op) and op.origin not in job.kept}

    def multiply(b: Builder, op: Op) -> Replacement:
        if op not in chosen:
            return None
        x = squared_rows(op)
        assert x
        rows, length = product(x.shape[:-1]), channels_of(x)
        sums = b.matmul(b.reshape(x, (rows, 1, length)), b.reshape(x, (rows, length, 1)))
        sums = b.reshape(sums, op.output.shape)
        return b.mul(sums, 1 / length) if op.kind == "MEAN" else sums

    rewrite(graph, multiply)
    return bool(chosen)


def _split_wide_variances(graph: Graph, job: Job) -> None:
    """A few huge rows leave the others' variance a step or two. So it is taken twice, on a fine and a coarse grid:

    rsqrt(v) = rsqrt(min(v, t)) * rsqrt(max(v, t)) * sqrt(t)
    """
    roots = [op for op in graph.ops if op.kind == "RSQRT" and _variance_under(op) and op.origin not in job.kept]
    spans = {op: _span(op.inputs[0], job) for op in roots}

    def split(b: Builder, op: Op) -> Replacement:
        least, largest = spans.get(op, (0, 0))
        if not 0 < least * _WIDE < largest < math.inf:
            return None
        border = largest / 255 * math.ceil(255 * math.sqrt(least / largest))  # on the coarse grid
        steps = _variance_under(op)
        assert steps
        again = steps[0].inputs[0]
        for step in steps:
            again = b.redo(step, *(again if not x.constant else x for x in step.inputs))[0]
        fine, coarse = b.emit("RSQRT", b.minimum(op.inputs[0], border)), b.emit("RSQRT", b.maximum(again, border))
        return b.mul(b.mul(fine, coarse), math.sqrt(border))

    rewrite(graph, split)


def _span(variance: Value, job: Job) -> tuple[float, float]:
    """The least that two grids could tell from 0, and the largest. A rotation changes neither."""
    largest = float(job.observed.extremes[variance].high.max())
    return job.observed.radicands[variance].first_from(largest / 255**2), largest


def _variance_under(root: Op) -> list[Op] | None:
    """The square, the mean and the epsilon that lead to this RSQRT."""
    shift = root.inputs[0].made_only_by("ADD")
    mean = shift.inputs[0].producer if shift and with_scalar(shift) else None
    if not shift or not mean or not squared_rows(mean):
        return None
    square = mean.inputs[0].producer
    assert square
    return [square, mean, shift]


def reduces_rows(op: Op) -> bool:
    return op.kind in ("MEAN", "SUM") and op.attrs["axes"] == (op.inputs[0].rank - 1,)


def squared_rows(op: Op) -> Value | None:
    """The tensor whose rows' squares `op` sums or averages."""
    square = op.inputs[0].made_only_by("MUL") if reduces_rows(op) else None
    if not square or square.attrs.get("activation") or square.inputs[0] is not square.inputs[1]:
        return None
    return square.inputs[0] if channels_of(square.output) > 1 else None
