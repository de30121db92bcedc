"""Rewrites operators that have no integer kernel into ones that have, so that calibration sees each piece."""

from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32
from encircle.ir.graph import Graph, Op
from encircle.passes.rewriting import Replacement, rewrite
from encircle.passes.simplify import simplify
from encircle.quantization.calibrated.job import Job
from encircle.quantization.index_arithmetic import ELEMENTWISE, is_formula
from encircle.quantization.native.offer import Offer
from encircle.targets.decompositions.network import unfold_matmul
from encircle.targets.fit.search import Search

_MOST_TERMS = 4


def split_for_integers(graph: Graph, job: Job, *, unfold_batch_matmul: bool = False) -> None:
    offer = Offer(job.target.for_graph(graph), job.dtype)

    def split(b: Builder, op: Op) -> Replacement:
        if b.graph is not graph or op.graphs or op.origin in job.kept or not op.outputs or op.output.dtype != FLOAT32:
            return None
        if op.kind == "BATCH_MATMUL" and unfold_batch_matmul:
            return unfold_matmul(b, *op.inputs, **op.attrs)
        for view in offer.views:
            if (objection := view.objection(op)) is None:
                return None
            start = len(graph.ops)
            results = Search(b, view, exact=True).solve(op, objection)
            if results and not _is_series(graph.ops[start:]):
                return results
        return None

    before = len(graph.ops)
    rewrite(graph, split)
    if len(graph.ops) != before:
        simplify(graph)


def _is_series(ops: list[Op]) -> bool:
    """Rounding each term of one would leave less than computing the whole in float."""
    terms = [op for op in ops if not op.erased and op.kind != "RESHAPE"]
    return is_formula(terms) or (len(terms) > _MOST_TERMS and all(op.kind in ELEMENTWISE for op in terms))
