"""Rewrites what a target takes but would rather not, where an exact form exists. The rest stays as it is."""

from dataclasses import replace
from functools import partial

from encircle.ir.builder import Builder
from encircle.ir.graph import Graph, Op
from encircle.passes.rewriting import Replacement, rewrite
from encircle.targets.fit.search import Search, awaits_neighbours, objection_to_rewrite
from encircle.targets.fit.sweeps import fit
from encircle.targets.preferences import reachable_preference
from encircle.targets.target import Target


def follow_preferences(graph: Graph, target: Target, *, unfold_batch_matmul: bool = False) -> None:
    """For a graph that has been fitted. Products that were unfolded on request stay so."""
    preferred = reachable_preference(graph, target)
    if preferred is None:
        return
    if unfold_batch_matmul:
        operators = {kind: kernel for kind, kernel in preferred.operators.items() if kind != "BATCH_MATMUL"}
        preferred = replace(preferred, operators=operators)
    before = list(graph.all_ops())
    rewrite(graph, partial(_rewritten, preferred=preferred))
    if any(op.erased for op in before):
        fit(graph, target)  # for the casts and reshapes that the rewrites put around operators


def _rewritten(b: Builder, op: Op, preferred: Target) -> Replacement:
    objection = objection_to_rewrite(preferred, op)
    if objection is None or awaits_neighbours(op, objection):
        return None
    return Search(b, preferred, exact=True, optional=True).solve(op, objection)
