"""Prepares a float graph for calibration: masks get small fills, and operators get forms with integer kernels."""

from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32, is_float
from encircle.ir.graph import Graph, Op, Value
from encircle.passes.masks.refill import make_masks_finite
from encircle.passes.rewriting import Replacement, rewrite
from encircle.passes.simplify import simplify
from encircle.quantization.calibration.job import Job
from encircle.quantization.calibration.kept_in_float import ELEMENTWISE, delicate_nodes, is_formula, is_layer
from encircle.quantization.calibration.statistics import Extremes
from encircle.quantization.kernels import float_rewrites
from encircle.quantization.kernels.availability import Offer
from encircle.targets.decompositions.network import unfold_matmul
from encircle.targets.fit.ranks import with_fewer_axes
from encircle.targets.fit.search import Search

# Gives masks a form whose ranges an integer can hold, with the samples as the proof that the scores are small.


def shrink_masks(graph: Graph, job: Job) -> None:
    def magnitudes(tensors: list[Value]) -> list[float]:
        extremes = job.bench.measure(graph, [(x, Extremes()) for x in tensors])
        return [float(max(-each.low[0], each.high[0])) for each in extremes]

    make_masks_finite(graph, magnitudes)


# Rewrites operators that have no integer kernel into ones that have, so that calibration sees each piece.

_MOST_TERMS = 4
_FEW_AXES = 4
"""The integer MUL of tflite-runtime 2.14 aborts on more, and no version tells."""


def split_for_integers(graph: Graph, job: Job, *, unfold_batch_matmul: bool = False) -> None:
    offer, left = Offer(job.target.for_graph(graph), job.dtype), job.kept | delicate_nodes(graph.ops)

    def split(b: Builder, op: Op) -> Replacement:
        if b.graph is not graph or op.graphs or not op.outputs or op.output.dtype != FLOAT32:
            return None
        if op.kind == "BATCH_MATMUL" and unfold_batch_matmul:
            return unfold_matmul(b, *op.inputs, **op.attrs)
        if op.origin in job.kept or (op.origin in left and not is_layer(op)):
            return None
        if whole := _before_narrowing(op):
            return whole
        if product := float_rewrites.product_rules(b, op):
            return product
        if op.kind == "MUL" and op.output.rank > _FEW_AXES and op.output.is_static:
            return with_fewer_axes(b, op, limit=_FEW_AXES)
        for view in offer.views:
            if (objection := view.objection(op)) is None:
                return None
            start = len(graph.ops)
            results = Search(b, view, exact=True).solve(op, objection)
            if results and not _is_series(graph.ops[start:]):
                return results
        return None

    rewrite(graph, split)
    simplify(graph)


def _before_narrowing(op: Op) -> Value | None:
    """A way through float16 rounds less than integers will, and would leave casts between their kernels."""
    narrowing = op.inputs[0].made_by("CAST") if op.kind == "CAST" and is_float(op.inputs[0].dtype) else None
    return narrowing.inputs[0] if narrowing and narrowing.inputs[0].dtype == FLOAT32 else None


def _is_series(ops: list[Op]) -> bool:
    """Rounding each term of one would leave less than computing the whole in float."""
    terms = [op for op in ops if not op.erased and op.kind != "RESHAPE"]
    return is_formula(terms) or (len(terms) > _MOST_TERMS and all(op.kind in ELEMENTWISE for op in terms))
