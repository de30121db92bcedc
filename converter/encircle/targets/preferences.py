"""What a target's `prefer` table avoids: whether rewriting can reach that, and a note on what stays."""

from encircle.ir.graph import Graph, Op
from encircle.targets.check import open_inputs_hint
from encircle.targets.decompositions import has_decomposition
from encircle.targets.target import Target

_TOO_COSTLY = ("NON_MAX_SUPPRESSION_V4",)
"""Its other form takes several operators for each box that it may pick."""


def reachable_preference(graph: Graph, target: Target) -> Target | None:
    """The stricter target, unless the graph can never meet it: then its rewrites would cost and gain nothing."""
    preferred = _preferred(graph, target)
    return None if preferred is None or _lasting_obstacle(graph, preferred) else preferred


def note_what_stops(graph: Graph, target: Target) -> None:
    preferred = _preferred(graph, target)
    if preferred is None:
        return
    left = (op for op in graph.all_ops() if not preferred.takes(op))
    if obstacle := _lasting_obstacle(graph, preferred) or _described(next(left, None), preferred):
        graph.notes[f"{preferred.name} will stop at {obstacle}"] = None


def _preferred(graph: Graph, target: Target) -> Target | None:
    """Preferences are for float models: one that computes in integers has chosen its kernels."""
    if target.preferred is None or any(value.quantization for op in graph.all_ops() for value in op.outputs):
        return None
    return target.preferred.for_graph(graph)


def _lasting_obstacle(graph: Graph, preferred: Target) -> str | None:
    for value in graph.inputs:
        if not (preferred.tensors.open_sizes or value.is_static):
            return f"input '{value.name}': it takes no open sizes{open_inputs_hint(graph)}"
        if value.dtype not in preferred.tensors.inputs:
            return f"input '{value.name}': it takes no {value.dtype} inputs; --inputs starts the model behind the cast"
    lacking = [op for op in graph.all_ops() if op.outputs and op.kind not in preferred.operators]
    lasting = [op for op in lacking if op.kind in _TOO_COSTLY or not has_decomposition(op.kind)]
    # To unroll a loop is no help if what it holds is lacking too.
    return _described(min(lasting, key=lambda op: op.kind == "WHILE", default=None), preferred)


def _described(op: Op | None, preferred: Target) -> str | None:
    objection = op and preferred.objection(op)
    if not (op and objection):
        return None
    unroll = "--unroll removes a loop whose trip count is known, and " if op.kind == "WHILE" else ""
    return f"{op.origin}: it takes no {objection.text}; {unroll}--outputs ends the model before that node"
