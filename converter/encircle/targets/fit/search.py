"""Searches for rewrites that turn one operator into operators that a target takes, and backtracks from dead ends."""

import functools
from collections.abc import Callable, Hashable, Iterator

from encircle.analysis.intervals import EXACT_IN_FLOAT16, unwrapped_interval
from encircle.ir import BOOL, FLOAT32, INT32, INT64, Builder, Op, Value, is_float, is_integer
from encircle.ir.operators import Effect
from encircle.ir.roles import data_operands, data_types, effect_of, is_quantized, rank_of
from encircle.passes.rewriting import Rule
from encircle.targets.decompositions import decompositions_of
from encircle.targets.decompositions.registry import unfused
from encircle.targets.fit.ranks import with_fewer_axes, with_more_axes
from encircle.targets.fit.retyping import exact_retypings, in_digits, in_halves, narrowed, widened, with_int32_indices
from encircle.targets.spec.forms import FEW_AXES
from encircle.targets.spec.target import Lack, Objection, Target

_DEAD_ENDS = 500
"""A search gives up after this many, whatever the target file says."""
_IMAGE_AXES = 4


def objection_to_rewrite(target: Target, op: Op) -> Objection | None:
    """Return the target's objection to `op`, unless it is quantized: its kernel was chosen together with its scales."""
    return None if is_quantized(op) else target.objection(op)


def awaits_neighbours(op: Op, objection: Objection) -> bool:
    """Return whether `op` is a cast or a reshape that may yet cancel against a neighbour, and so is judged later."""
    if (op.kind, objection.lack) == ("RESHAPE", Lack.FORM):
        return 0 in (op.inputs[0].rank, op.output.rank)
    return (op.kind, objection.lack) in (("CAST", Lack.TYPE), ("RESHAPE", Lack.RANK))


class Search:
    """Rewrites one operator for a target, depth first.

    Unless the search is `exact`, int64 may be computed in int32 where nothing else helps and `Graph.narrowing` covers
    it. With --int32, such a search may also compute integers in floats that may be float16.

    An `optional` search serves a preference. It turns integers neither into floats, which a quantizer would round, nor
    into int64, which few runtimes take.
    """

    def __init__(self, b: Builder, target: Target, *, exact: bool, optional: bool = False) -> None:
        self.b, self.target, self.optional = b, target, optional
        self.exact = exact and INT64 in target.tensors.types
        may_round = b.graph.narrowing.is_allowed and not exact
        self.spares_integers = optional or (target.tensors.half_precision and not may_round)
        self.dead_ends = 0

    def solve(self, op: Op, objection: Objection, problems: frozenset[Hashable] = frozenset()) -> list[Value] | None:
        """Return replacements for the results of `op`, or None. To meet one of the open `problems` is a cycle."""
        problem = (op.kind, objection.text, op.activation, *data_types(op))
        if problem in problems:
            return None
        settle = functools.partial(self._settle_all, op, problems | {problem})
        for rule in self._rules(op, objection):
            if self.dead_ends > _DEAD_ENDS:
                break
            if (results := try_rule(self.b, op, rule, settle)) is not None:
                return results
            self.dead_ends += 1
        return None

    def _rules(self, op: Op, objection: Objection) -> Iterator[Rule]:
        """Yield the rules that may remove the objection, the cheapest first."""
        match objection.lack:
            case Lack.ACTIVATION:
                yield unfused
            case Lack.INDICES:
                yield with_int32_indices
            case Lack.FORM if "few_axes" in self.target.operators[op.kind].without:
                yield functools.partial(with_more_axes, rank=FEW_AXES)
            case Lack.FORM if "variable_scalar" in self.target.operators[op.kind].without:
                yield functools.partial(with_more_axes, rank=max(rank_of(op), 1))
            case Lack.FAULT:
                ranks = range(max(rank_of(op), 1), min(self.target.rank_limit(op.kind), _IMAGE_AXES) + 1)
                yield from (functools.partial(with_more_axes, rank=rank) for rank in ranks)
            case Lack.RANK:
                yield functools.partial(with_fewer_axes, limit=self.target.rank_limit(op.kind))
            case Lack.VERSION:  # A version brings a type, more axes or a form.
                yield from (functools.partial(with_fewer_axes, limit=rank) for rank in range(rank_of(op) - 1, 3, -1))
                yield from exact_retypings(op, self.target) if data_operands(op) else ()
            case Lack.TYPE:
                if INT64 not in self.target.tensors.types:
                    yield functools.partial(narrowed, exact=self.exact)
                yield from exact_retypings(op, self.target, [INT32] if self.optional else [INT32, FLOAT32, INT64])
        yield from [unfused] if op.activation else decompositions_of(op)
        if objection.lack in (Lack.TYPE, Lack.VERSION):
            yield from (in_digits, widened)
        if objection.lack is Lack.TYPE and self.optional:
            yield from (in_halves, *exact_retypings(op, self.target, [FLOAT32]))
        if not self.exact and op.inputs:
            yield functools.partial(narrowed, exact=False)

    def _settle_all(self, op: Op, problems: frozenset[Hashable], steps: list[Op]) -> bool:
        if self.spares_integers and any(_may_round_integers(step, op) for step in steps):
            return False
        if self.optional and any(_widens(step, op) for step in steps):
            return False
        return all(step.erased or self._settle(step, problems) for step in steps)

    def _settle(self, step: Op, problems: frozenset[Hashable]) -> bool:
        """Emit a step of a rewrite, or the step's own rewrite. Return whether that was possible."""
        objection = objection_to_rewrite(self.target, step)
        if objection is None or awaits_neighbours(step, objection):
            self.b.graph.ops.append(step)
            return True
        return replace_step(step, self.solve(step, objection, problems))


def try_rule(b: Builder, op: Op, rule: Rule, settle: Callable[[list[Op]], bool]) -> list[Value] | None:
    """Return what `rule` makes of `op`, or None after undoing all that it emitted.

    `settle` gets the operators of the rule. It emits each of them or a replacement, and returns whether it could.
    """
    emitted = b.graph.ops
    start = len(emitted)
    replacement = rule(b, op)
    results = [replacement] if isinstance(replacement, Value) else replacement
    holder = Op("RETURN", results or [], {}, op.origin)  # It follows the results as they are replaced in turn.
    steps = emitted[start:]
    del emitted[start:]
    for step in reversed(steps):
        if step.is_unused:
            step.erase()
    if results is not None and settle(steps):
        results = holder.inputs
        holder.set_inputs([])
        return results
    for step in (holder, *steps, *emitted[start:]):
        step.erase()
    del emitted[start:]
    return None


def replace_step(step: Op, results: list[Value] | None) -> bool:
    """Replace the results of `step` if there are new ones, and return whether there were."""
    if results is None:
        return False
    for old, new in zip(step.outputs, results, strict=True):
        old.replace_with(new)
    step.erase()
    return True


def _widens(step: Op, op: Op) -> bool:
    return step.kind == "CAST" and step.output.dtype == INT64 and all(x.dtype != INT64 for x in op.inputs + op.outputs)


def _may_round_integers(step: Op, op: Op) -> bool:
    """Return whether a step of the rewrite of `op` turns integers into floats, which float16 could round."""
    if step.kind != "CAST" or step.erased or op.kind == "CAST" or not is_float(step.output.dtype):
        return False
    source = step.inputs[0].dtype
    if source == BOOL:  # `op` counts a mask, whose cast to integers has merged with this one.
        return any(map(is_integer, data_types(op)[:1])) and unwrapped_interval(op).magnitude > EXACT_IN_FLOAT16
    selects_bytes = source.itemsize == 1 and effect_of(op) in (Effect.MOVES, Effect.ORDERS)
    return is_integer(source) and not selects_bytes
