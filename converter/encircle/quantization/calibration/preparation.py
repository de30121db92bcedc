"""Prepares a float graph for calibration: masks get small fills, and operators get forms with integer kernels."""

import math
from functools import partial

from encircle.analysis.intervals import Intervals
from encircle.ir import FLOAT32, INT16, Builder, Graph, Op, Origin, Value, is_float
from encircle.passes.masks.refill import make_masks_finite
from encircle.passes.rewriting import Replacement, Rule, rewrite
from encircle.passes.simplify import simplify
from encircle.quantization.calibration import roots
from encircle.quantization.calibration.long_sums import split_long_sum
from encircle.quantization.calibration.operator_selection import ELEMENTWISE, fragile_nodes, is_formula
from encircle.quantization.calibration.state import Calibration
from encircle.quantization.heuristics import MAX_DECOMPOSITION_TERMS
from encircle.quantization.kernels import float_rewrites
from encircle.quantization.kernels.availability import IntegerSupport, leaves_to_fallback
from encircle.quantization.measuring.statistics import Extremes
from encircle.quantization.qparams import is_layer
from encircle.targets.decompositions.network import unfold_matmul
from encircle.targets.fit.ranks import with_fewer_axes
from encircle.targets.fit.search import Search

_MAX_MUL_RANK = 4
"""The integer MUL of tflite-runtime 2.14 aborts on more axes, and no operator version guards against that."""


def shrink_masks(graph: Graph, calib: Calibration) -> None:
    """Give masks fills that an integer range can hold, where the samples show that the scores are small."""

    def magnitudes(tensors: list[Value]) -> list[float]:
        extremes = calib.runner.measure(graph, [(x, Extremes()) for x in tensors])
        return [float(max(-each.low[0], each.high[0])) for each in extremes]

    make_masks_finite(graph, magnitudes)


def decompose_for_integers(graph: Graph, calib: Calibration, *, unfold_batch_matmul: bool = False) -> None:
    """Rewrite operators without an integer kernel into ones that have one, so that calibration measures each."""
    support, fragile = IntegerSupport(calib.target.for_graph(graph), calib.dtype), fragile_nodes(graph)
    if calib.target.conventions:  # No node can stay in float there.
        fragile = set()
    may_widen = calib.sqnr_target is not None

    def decompose(b: Builder, op: Op) -> Replacement:
        if b.graph is not graph or op.graphs or not op.outputs or op.output.dtype != FLOAT32:
            return None
        if op.kind == "BATCH_MATMUL" and unfold_batch_matmul:
            return unfold_matmul(b, *op.inputs, **op.attrs)
        if op.origin in calib.keep_float or (op.origin in fragile and not is_layer(op)):
            return None
        if uncast := _before_round_trip(op):
            return uncast
        if product := float_rewrites.product_rules(b, op):
            return product
        if op.kind == "SIN" and calib.target.conventions and not support.takes(op):
            return b.emit("COS", b.sub(op.inputs[0], math.pi / 2))
        if shorter := split_long_sum(b, op, calib.dtype) or (may_widen and split_long_sum(b, op, INT16)):
            return shorter
        if op.kind == "MUL" and op.output.rank > _MAX_MUL_RANK and op.output.is_static:
            return with_fewer_axes(b, op, limit=_MAX_MUL_RANK)
        for view in support.views:
            if (objection := view.objection(op)) is None:
                return None
            start = len(graph.ops)
            results = Search(b, view, exact=True).solve(op, objection)
            if results and (calib.target.conventions or not _is_series(graph.ops[start:])):
                return results
        return None

    rewrite(graph, decompose)
    _use_rsqrt(graph, calib, fragile)
    simplify(graph)


def _use_rsqrt(graph: Graph, calib: Calibration, fragile: set[Origin]) -> None:
    """Replace the divisions and roots that a delegate with an integer RSQRT would leave to its fallback."""
    target, intervals = calib.target, Intervals()
    if not target.fallback or "RSQRT" not in target.operators:
        return

    def replace(kind: str, rule: Rule, b: Builder, op: Op) -> Replacement:
        is_free = op.kind == kind and b.graph is graph and op.origin not in calib.keep_float | fragile
        return rule(b, op) if is_free and op.output.dtype == FLOAT32 and leaves_to_fallback(target, kind) else None

    # Divisions come first, since they look for the roots.
    rewrite(graph, partial(replace, "DIV", partial(roots.divide_by_rsqrt, intervals=intervals)))
    rewrite(graph, partial(replace, "SQRT", roots.root_by_rsqrt))


def _before_round_trip(op: Op) -> Value | None:
    """Return the float32 tensor that `op` casts back from another float type. Integers will round more than that."""
    first = op.inputs[0].made_by("CAST") if op.kind == "CAST" and is_float(op.inputs[0].dtype) else None
    return first.inputs[0] if first and first.inputs[0].dtype == FLOAT32 else None


def _is_series(ops: list[Op]) -> bool:
    """Return whether a decomposition has so many elementwise terms that the float operator is more accurate."""
    terms = [op for op in ops if not op.erased and op.kind != "RESHAPE"]
    return is_formula(terms) or (len(terms) > MAX_DECOMPOSITION_TERMS and all(op.kind in ELEMENTWISE for op in terms))
