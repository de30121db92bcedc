"""Rewrites what a target lacks into what it has, or refuses."""

from encircle.ir import FLOAT32, INT64, Builder, Graph, Op, Value
from encircle.ir.operators import OPERATORS
from encircle.ir.roles import CONTROL_FLOW, is_quantized
from encircle.passes.dynamic_dimensions import drop_unused_sizes
from encircle.passes.rewriting import Replacement, reemitted, rewrite
from encircle.passes.simplify import merge_reshapes, simplify
from encircle.targets.decompositions.casts import merge_casts
from encircle.targets.decompositions.network import unfold_matmul
from encircle.targets.fit.delegation import belongs_to_fallback, declined, in_floats, zero_or_failure
from encircle.targets.fit.final_check import check_inputs_and_outputs, refusal_of
from encircle.targets.fit.narrowing import narrow
from encircle.targets.fit.retyping import retype_control_flow
from encircle.targets.fit.search import Search, awaits_neighbours, objection_to_rewrite
from encircle.targets.spec.target import Lack, Objection, Target

_ROUNDS = 4
"""What is left after neighbours have merged may need rewriting in its turn, but not forever."""


def fit(graph: Graph, target: Target, *, unfold_batch_matmul: bool = False, preferred: Target | None = None) -> None:
    """Rewrite each operator that the target lacks. What the last round leaves is for `check_graph` to refuse.

    A rewrite that the stricter target `preferred` takes too comes before any other.
    """
    target = target.for_graph(graph)
    check_inputs_and_outputs(graph, target)
    fitter = _Fitter(graph, target, unfold_batch_matmul, preferred)
    drop_unused_sizes(graph)
    narrow(graph)
    rewrite(graph, fitter.prepare)
    rewrite(graph, fitter.fit)
    if fitter.has_changed:
        rewrite(graph, fitter.merge_neighbours)
        simplify(graph)
        for _ in range(_ROUNDS):
            fitter.has_changed = False
            rewrite(graph, fitter.fit_strictly)
            if not fitter.has_changed:
                break
            rewrite(graph, fitter.merge_neighbours)


def avoid_faults(graph: Graph, target: Target) -> None:
    """Rewrite what a delegate gets wrong among the operators that compute sizes, which are added after `fit`."""
    fitter = _Fitter(graph, target, unfold=False)
    rewrite(graph, lambda b, op: fitter.fit(b, op) if target.gets_wrong(op) else None)


class _Fitter:
    """Holds the rules of the sweeps of `fit`, and whether one of them found work."""

    def __init__(self, graph: Graph, target: Target, unfold: bool, preferred: Target | None = None) -> None:
        self.graph, self.target, self.unfold, self.preferred = graph, target, unfold, preferred
        self.host = target.host
        self.has_changed = False

    def prepare(self, b: Builder, op: Op) -> Replacement:
        """Rewrite what needs no search: the types of control flow, FAIL_IF, unfolded products and empty tensors."""
        if op.kind in CONTROL_FLOW:
            # A delegate without int64 still claims the CAST of a subgraph's int64 input, and then fails to load.
            is_narrow = self.target.fallback and INT64 not in self.target.tensors.types
            return retype_control_flow(b, op, self.host.without_int64() if is_narrow else self.host)
        if op.kind == "FAIL_IF":
            return zero_or_failure(b, op.inputs[0], self.target)
        if is_quantized(op) or not op.outputs:
            return None
        if op.kind == "BATCH_MATMUL" and self.unfold and op.output.dtype == FLOAT32:
            return unfold_matmul(b, *op.inputs, **op.attrs)
        return _without_empty_tensors(b, op) or self.merge_neighbours(b, op)

    def merge_neighbours(self, b: Builder, op: Op) -> Replacement:
        if op.kind == "NAME_SHAPE" and (cast := op.inputs[0].made_by("CAST")):  # The CAST may then be unused.
            return b.redo(op, cast.inputs[0])
        if op.kind not in ("CAST", "RESHAPE") or is_quantized(op):
            return None
        return merge_casts(b, op, self.host) if op.kind == "CAST" else merge_reshapes(b, op)

    def fit(self, b: Builder, op: Op) -> Replacement:
        if self.target.fallback and is_quantized(op) and self.target.gets_wrong(op):
            return in_floats(b, op)
        objection = objection_to_rewrite(self.target, op)
        if objection is None:
            return None
        self.has_changed = True
        return None if awaits_neighbours(op, objection) else self._rewritten(b, op, objection)

    def fit_strictly(self, b: Builder, op: Op) -> Replacement:
        """Rewrite what earlier rewrites left, including the casts and reshapes that did not cancel."""
        if self.target.fallback and self.host.takes(op) and not self.target.gets_wrong(op):
            return None
        objection = objection_to_rewrite(self.target, op)
        if objection is None or (self.has_changed and awaits_neighbours(op, objection)):
            return None
        self.has_changed = True
        return self._rewritten(b, op, objection)

    def _rewritten(self, b: Builder, op: Op, objection: Objection) -> Replacement:
        if self.target.fallback:
            if belongs_to_fallback(op, self.target):
                return None
            if results := Search(b, self.target, exact=True).solve(op, objection):
                return results
            if objection.lack is Lack.FAULT and self.host.takes(op):
                if lifted := declined(b, op, self.target):
                    return lifted
                self.graph.refuse(refusal_of(self.graph, self.target, op, objection))
                return None
            if (left := self.host.objection(op)) is None:
                return None
            objection = left
        elif results := self._as_preferred(b, op):
            return results
        for exact in (True, False):
            if results := Search(b, self.host, exact=exact).solve(op, objection):
                return results
        self.graph.refuse(refusal_of(self.graph, self.target, op, objection))
        return None

    def _as_preferred(self, b: Builder, op: Op) -> list[Value] | None:
        if self.preferred is None or (objection := self.preferred.objection(op)) is None:
            return None
        return Search(b, self.preferred, exact=True, optional=True).solve(op, objection)


def _without_empty_tensors(b: Builder, op: Op) -> Replacement:
    """Fold an operator on tensors without elements, on which kernels are least reliable."""
    if all(map(_is_empty, op.outputs)):
        return [_empty_like(b, value) for value in op.outputs]
    if not any(map(_is_empty, op.inputs)):
        return None
    if op.kind == "CONCATENATION":
        return b.concat(op.inputs, op.attrs["axis"])
    if OPERATORS[op.kind].evaluate and all(_is_empty(value) or value.is_constant for value in op.inputs):
        results = b.redo(op, *(_empty_like(b, value) if _is_empty(value) else value for value in op.inputs))
        return results if results[0].constant else None
    return None


def _is_empty(value: Value) -> bool:
    return 0 in value.shape and value.is_static


def _empty_like(b: Builder, value: Value) -> Value:
    return b.reshape(b.constant([], value.dtype), value.shape)


def make_zeros_at_run_time(graph: Graph, target: Target) -> None:
    """Keep the zeros into which a loop writes its rows out of the file, if the target can broadcast them.

    This must run late, since any later rewrite would fold them again.
    """
    for each in graph.walk():
        for op in reemitted(each):
            if op.kind == "WHILE":
                op.set_inputs([_unfolded(Builder(each, op.origin), value, target) for value in op.inputs])


def _unfolded(b: Builder, value: Value, target: Target) -> Value:
    if not value.constant or value.constant.small or value.dtype != FLOAT32 or value.array.any():
        return value
    op = Op("BROADCAST_TO", [b.constant(0, FLOAT32)], {"shape": value.shape}, b.origin)
    op.outputs = [Value(FLOAT32, value.shape, b.graph, op)]
    if not target.host.takes(op):
        return value
    b.graph.ops.append(op)
    return op.output
