"""Rewrites the variance of a layer norm so that it survives int8, where all but the largest squares round to 0."""

import math

from encircle.analysis.norms import base_of, match_norm, match_radicand
from encircle.ir import Builder, Graph, Op, Value
from encircle.ir.dims import product
from encircle.passes.rewriting import Replacement, rewrite
from encircle.quantization.calibration.state import Calibration
from encircle.quantization.heuristics import WIDE_VARIANCE_RATIO
from encircle.quantization.qparams import channels_of


def has_fused_norm(calib: Calibration) -> bool:
    return calib.target.takes_quantized("RMS_NORM", calib.target.stored_type(calib.dtype))


def fuse_rms_norms(graph: Graph, calib: Calibration) -> bool:
    """Let RMS_NORM divide rows by their length, as in the second half of a layer norm. It rounds only its result."""

    def fuse(b: Builder, op: Op) -> Replacement:
        norm = match_norm(op)
        if not norm or not norm.epsilon or norm.reduction.kind != "MEAN" or not squared_rows(norm.reduction):
            return None
        x, length = norm.x, channels_of(norm.x)
        rows = x if x.rank in (3, 4) else b.reshape(x, (1, product(x.shape[:-1]), length))
        return b.reshape(b.emit("RMS_NORM", rows, b.full([length], 1, x.dtype), epsilon=norm.epsilon), x.shape)

    before = list(graph.ops)
    rewrite(graph, fuse)
    return any(op.erased for op in before)


def variances_as_matmuls(graph: Graph, calib: Calibration) -> bool:
    """Multiply each row by itself in a BATCH_MATMUL, whose kernel rounds only the sum of the squares."""
    if calib.widens_to_float:
        return False
    _split_wide_variances(graph, calib)
    chosen = {op for op in graph.ops if squared_rows(op) and op.origin not in calib.keep_float}

    def multiply(b: Builder, op: Op) -> Replacement:
        x = squared_rows(op) if op in chosen else None
        if not x:
            return None
        rows, length = product(x.shape[:-1]), channels_of(x)
        sums = b.matmul(b.reshape(x, (rows, 1, length)), b.reshape(x, (rows, length, 1)))
        sums = b.reshape(sums, op.output.shape)
        return b.mul(sums, 1 / length) if op.kind == "MEAN" else sums

    rewrite(graph, multiply)
    return bool(chosen)


def _split_wide_variances(graph: Graph, calib: Calibration) -> None:
    """Compute a variance at a fine and at a coarse scale where a few huge rows would leave the others few levels.

    This uses rsqrt(v) = rsqrt(min(v, t)) * rsqrt(max(v, t)) * sqrt(t).
    """
    roots = [op for op in graph.ops if op.kind == "RSQRT" and op.origin not in calib.keep_float]
    extremes = {op: _extremes(op.inputs[0], calib) for op in roots if _variance_ops(op)}

    def split(b: Builder, op: Op) -> Replacement:
        least, largest = extremes.get(op, (0, 0))
        if not 0 < least * WIDE_VARIANCE_RATIO < largest < math.inf:
            return None
        # The threshold is the geometric mean, rounded up to a multiple of the coarse scale.
        threshold = largest / 255 * math.ceil(255 * math.sqrt(least / largest))
        chain = _variance_ops(op)
        copy = chain[0].inputs[0]
        for each in chain:
            [copy] = b.redo(each, *(x if x.constant else copy for x in each.inputs))
        fine = b.emit("RSQRT", b.minimum(op.inputs[0], threshold))
        coarse = b.emit("RSQRT", b.maximum(copy, threshold))
        return b.mul(b.mul(fine, coarse), math.sqrt(threshold))

    rewrite(graph, split)


def _extremes(variance: Value, calib: Calibration) -> tuple[float, float]:
    """Return the least variance that two int8 scales can tell from 0, and the largest. A rotation changes neither."""
    largest = float(calib.observations.extremes[variance].high.max())
    return calib.observations.rsqrt_inputs[variance].least_from(largest / 255**2), largest


def _variance_ops(rsqrt: Op) -> list[Op]:
    """Return the square, the reduction of rows and the addition of epsilon that lead to an RSQRT, or else nothing."""
    found = match_radicand(rsqrt.inputs[0])
    square, reduction, guard = found.squares.producer, found.reduction, found.guard
    if found.is_plain and square and reduction and guard and squared_rows(reduction) and len(guard.output.users) == 1:
        return [square, reduction, guard]
    return []


def reduces_rows(op: Op) -> bool:
    return op.kind in ("MEAN", "SUM") and op.attrs["axes"] == (op.inputs[0].rank - 1,)


def squared_rows(op: Op) -> Value | None:
    """Return the tensor whose squares `op` sums or averages along the last axis, if nothing else reads the squares."""
    if reduces_rows(op) and len(op.inputs[0].users) == 1 and channels_of(op.inputs[0]) > 1:
        return base_of(op.inputs[0], 2)
    return None
