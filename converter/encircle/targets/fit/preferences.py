"""Rewrites what a target's `prefer` table avoids, and notes what stays."""

from dataclasses import replace
from functools import partial

from encircle.ir import Builder, Graph, Op
from encircle.passes.rewriting import Replacement, rewrite
from encircle.targets.decompositions import has_decomposition
from encircle.targets.fit.final_check import size_flags
from encircle.targets.fit.fit_graph import fit
from encircle.targets.fit.search import Search, awaits_neighbours, objection_to_rewrite
from encircle.targets.spec.target import Target

_TOO_COSTLY = ("NON_MAX_SUPPRESSION_V4",)
"""Its other form takes several operators for each box that it may pick."""


def note_what_stops(graph: Graph, target: Target) -> None:
    """Note the first input or operator at which the tool of the table `prefer` will stop, or else lose accuracy."""
    assert target.preferred
    tool = target.preferred.name
    if quantized := _first_quantized(graph):
        graph.note(f"{tool} will stop at {quantized.origin}: it is quantized already")
        return
    preferred = target.preferred.for_graph(graph)
    left = [op for op in graph.all_ops() if not preferred.takes(op)]
    stop = next((op for op in left if not preferred.gets_wrong(op)), None)
    if obstacle := _lasting_obstacle(graph, preferred) or _described(stop, preferred):
        graph.note(f"{tool} will stop at {obstacle}")
    elif left and (fault := preferred.objection(left[0])):
        graph.note(f"{tool} will lose accuracy at {left[0].origin}: it has no accurate {fault.text}")


def _first_quantized(graph: Graph) -> Op | None:
    return next((op for op in graph.all_ops() if any(value.quantization for value in op.outputs)), None)


def _lasting_obstacle(graph: Graph, preferred: Target) -> str | None:
    """Describe an input or an operator that the preferred target lacks and that no rewrite can remove."""
    for value in graph.inputs:
        if not (preferred.tensors.open_sizes or value.is_static):
            flags = size_flags(graph)
            return f"input '{value.name}': it takes no dynamic dimensions; fix the input sizes with {flags}"
        if 0 in value.shape:
            return f"input '{value.name}': it takes no input without elements"
        if value.dtype not in preferred.tensors.inputs and not (value.quantization and preferred.conventions):
            return f"input '{value.name}': it takes no {value.dtype} inputs; --inputs starts the model behind the cast"
    lacking = [op for op in graph.all_ops() if op.outputs and op.kind not in preferred.operators]
    lasting = [op for op in lacking if op.kind in _TOO_COSTLY or not has_decomposition(op.kind)]
    if not (lasting or preferred.tensors.open_sizes or all(value.is_static for value in graph.outputs)):
        sizing = next((op for op in graph.ops if not all(value.is_static for value in op.outputs)), graph.sink)
        return f"{sizing.origin}: it takes no output whose size depends on the data; --outputs ends the model earlier"
    # To unroll a loop is no help if what it holds is lacking too.
    return _described(min(lasting, key=lambda op: op.kind == "WHILE", default=None), preferred)


def _described(op: Op | None, preferred: Target) -> str | None:
    objection = op and preferred.objection(op)
    if not (op and objection):
        return None
    unroll = "--unroll removes a loop whose trip count is known, and " if op.kind == "WHILE" else ""
    return f"{op.origin}: it takes no {objection.text}; {unroll}--outputs ends the model before that node"


def fit_with_preferences(graph: Graph, target: Target, *, unfold_batch_matmul: bool = False) -> None:
    """Fit the graph, and rewrite what the table `prefer` avoids where an exact form exists.

    Products that were unfolded on request stay so.
    """
    preferred = _worth_following(graph, target, unfold_batch_matmul)
    fit(graph, target, unfold_batch_matmul=unfold_batch_matmul, preferred=preferred)
    if preferred := _worth_following(graph, target, unfold_batch_matmul):
        before = list(graph.all_ops())
        rewrite(graph, partial(_rewritten, preferred=preferred))
        if any(op.erased for op in before):
            fit(graph, target, preferred=preferred)  # The rewrites have put casts and reshapes around operators.


def _worth_following(graph: Graph, target: Target, unfold_batch_matmul: bool) -> Target | None:
    """Return the stricter target, unless its tool stops anyway: the rewrites would then cost and gain nothing."""
    if target.preferred is None or _first_quantized(graph):
        return None
    preferred = target.preferred.for_graph(graph)
    if _lasting_obstacle(graph, preferred):
        return None
    if unfold_batch_matmul:
        operators = {kind: kernel for kind, kernel in preferred.operators.items() if kind != "BATCH_MATMUL"}
        return replace(preferred, operators=operators)
    return preferred


def _rewritten(b: Builder, op: Op, preferred: Target) -> Replacement:
    objection = objection_to_rewrite(preferred, op)
    if objection is None or awaits_neighbours(op, objection):
        return None
    return Search(b, preferred, exact=True, optional=True).solve(op, objection)
