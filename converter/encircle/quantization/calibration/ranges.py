"""Chooses each float tensor's range: its extremes, cut to what its readers can tell apart."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from encircle.analysis.masks import SMALLEST_FILL
from encircle.ir.dtypes import Array
from encircle.ir.graph import Graph, Op, Value
from encircle.ir.operators.value_rules import CLAMPS
from encircle.passes.patterns import with_scalar
from encircle.quantization.calibration.job import Job, Range
from encircle.quantization.calibration.observations import KEEPING_ALL, is_layer_weight
from encircle.quantization.calibration.statistics import Extremes, LeastOfOctaves, LeastRowMaximum
from encircle.quantization.kernels.qparams import SELECTIONS, reals

# x * gate(x), where a depthwise layer works out the gate. It is 0 below a floor that differs by channel.

HARD_SWISH_FLOOR = -3.0


def floor_of(x: Value) -> Array:
    """For each channel, the value below which all give the same. It is -inf where that is not known."""
    if [user.kind for user in x.users] == ["HARD_SWISH"]:
        return np.array(HARD_SWISH_FLOOR)
    by_kind = {user.kind: user for user in x.users}
    gate, product = by_kind.get("DEPTHWISE_CONV_2D"), by_kind.get("MUL")
    if gate and product and len(x.users) == 2 and product.inputs == [x, gate.output] and len(gate.output.users) == 1:
        _, slopes, offsets = gate.inputs
        is_pointwise = slopes.size == x.shape[-1] and gate.output.shape == x.shape
        is_known = slopes.is_constant and offsets.is_constant
        if is_pointwise and is_known and gate.attrs.get("activation") == "RELU6" and (slopes.array > 0).all():
            return np.minimum(-offsets.array / slopes.array.ravel(), 0)
    return np.array(-np.inf)


# Cuts the extremes of each float tensor to what the operators that read it can tell apart.

_SWISH_FLOOR = -9.0
_ROOT_ROOM = 1.25
"""An inverse root that saturates, as on a flatter image than any sample, shrinks a whole row."""
EVERYTHING = Range(-math.inf, math.inf)


def choose_ranges(graph: Graph, job: Job) -> None:
    extremes, scores, radicands = job.observed
    seen = {x: _as_range(found) for x, found in extremes.items()}
    floors: dict[Op, float] = {}
    for x, found in extremes.items():
        if (by_channel := floor_of(x)).ndim:
            floors |= dict.fromkeys(x.users, float(np.fmax(found.low, by_channel).min()))
    for op in graph.ops:
        seen |= {x: _of_constant(x) for x in reals(op) if x.constant and x not in seen and not is_layer_weight(x)}
        if op.kind in KEEPING_ALL and op.inputs[0] in seen:
            seen[op.output] = seen[op.inputs[0]]
        if op.kind == "SOFTMAX":
            floors[op] = _softmax_floor(op.inputs[0], scores[op.inputs[0]], seen, job)
        elif op.kind == "RSQRT":
            seen[op.output] = _of_inverse_root(radicands[op.inputs[0]], seen[op.inputs[0]], job)
        elif _is_split_root(op):
            seen[op.output] = Range(0, _ROOT_ROOM * seen[op.output].high)
    seen |= {y: _of_constant(y) for y in reals(graph.sink) if y.constant and y not in seen}
    job.seen, job.plan.ranges = seen, Cutter(graph, seen, floors).cut()
    for x in graph.inputs:
        if seen.get(x) == (0, 0) and x.users:
            graph.notes[f"input '{x.name}' is 0 in all of the calibration data, so its scale fits no other value"] = (
                None
            )


def _as_range(extremes: Extremes) -> Range:
    """A tensor that never had elements could hold anything, and so stays float."""
    low, high = float(extremes.low.min()), float(extremes.high.max())
    return EVERYTHING if not extremes.rows or math.isnan(low) else Range(low, high)


def _of_constant(x: Value) -> Range:
    extremes = Extremes()
    extremes.add(x.array)
    return _as_range(extremes)


def _softmax_floor(x: Value, rows: LeastRowMaximum, seen: dict[Value, Range], job: Job) -> float:
    """A whole row of scores this low would together weigh less than a step of the result, also after rounding."""
    least, levels = rows.of_shown if _adds_to_small_scores(x, seen) else rows.of_all, 256.0**job.dtype.itemsize
    step = (seen.get(x, EVERYTHING).high - min(least, 0)) / levels
    return min(least - max(math.log(rows.length * levels), 2 * step), 0)


def _adds_to_small_scores(x: Value, seen: dict[Value, Range]) -> bool:
    """Return whether a very low row of `x` can only be one that a mask hides whole."""
    while moved := x.made_by(*KEEPING_ALL):
        x = moved.inputs[0]
    masking = x.made_by("ADD")
    computed = [each for each in masking.inputs if not each.constant] if masking else []
    return any(seen.get(each, EVERYTHING).reach < SMALLEST_FILL / 4 for each in computed)


def _of_inverse_root(octaves: LeastOfOctaves, operand: Range, job: Job) -> Range:
    """An operand that rounds to 0, as the variance of a padding row does, must not take the steps from all others."""
    least = octaves.first_from(operand.high / 256.0**job.dtype.itemsize / 2)
    return Range(0, _ROOT_ROOM * least**-0.5) if math.isfinite(least) else EVERYTHING


def _is_split_root(op: Op) -> bool:
    """The product of inverse roots on a fine and a coarse grid, or that times its factor. They need the room too."""
    scaling = with_scalar(op) if op.kind == "MUL" else None
    product = scaling[0].producer if scaling and scaling[1] > 0 else op
    return product is not None and product.kind == "MUL" and all(x.made_by("RSQRT") for x in product.inputs)


def union(ranges: Iterable[Range]) -> Range:
    lows, highs = zip(*ranges, strict=True)
    return Range(min(lows), max(highs))


def within(span: Range, limits: Range) -> Range:
    """Like every range, the result holds 0."""
    return Range(min(max(span.low, limits.low), 0), max(min(span.high, limits.high), 0))


@dataclass
class Cutter:
    """Goes from the outputs back. Beyond its range a tensor saturates, which none of its users may notice."""

    graph: Graph
    seen: dict[Value, Range]
    floors: dict[Op, float]

    def cut(self) -> dict[Value, Range]:
        self.ranges: dict[Value, Range] = {}
        self.masked = _masked(self.graph, self.seen)
        for x in (*(y for op in reversed(self.graph.ops) for y in op.outputs), *self.seen):
            if x in self.seen and x not in self.ranges:
                self.ranges[x] = self._range_of(x)
        return self.ranges

    def _range_of(self, x: Value) -> Range:
        """A constant may have users in a subgraph too, of which nothing was measured."""
        users, seen = [user for user in x.users if user.outputs or user is self.graph.sink], self.seen[x]
        if not users or any(user.outputs and user.output.graph is not self.graph for user in users):
            return seen
        needed = union(NEEDS[user.kind](self, user, x) if user.kind in NEEDS else EVERYTHING for user in users)
        # What goes only into a join takes its range, wide as that may be, and needs no second rounding.
        is_passed_on = len(users) == len(users[0].outputs) == 1 and users[0].kind in SELECTIONS and not x.constant
        if is_passed_on and math.isfinite(needed.width):
            return needed
        # The samples may hide nothing, and still the range needs room for a mask.
        has_room = x in self.masked and needed.low > -SMALLEST_FILL / 2
        return within(Range(-math.inf, seen.high) if has_room else seen, needed)


def _masked(graph: Graph, seen: dict[Value, Range]) -> set[Value]:
    """The tensors that a mask's fill may get into."""
    masked = {x for x, span in seen.items() if x.constant and span.reach >= SMALLEST_FILL}
    for op in graph.ops:
        if (op.kind in SELECTIONS or op.kind in ("ADD", "MUL")) and not masked.isdisjoint(op.inputs):
            masked.update(op.outputs)
    return masked


def _selected(cutter: Cutter, op: Op, x: Value) -> Range:
    """Saturating commutes with selecting. But other indices may pick what the samples' did not."""
    if op.kind == "GATHER" and not op.inputs[1].is_constant:
        return EVERYTHING
    return union(cutter.ranges.get(result, EVERYTHING) for result in op.outputs)


def _added(cutter: Cutter, op: Op, x: Value) -> Range:
    total, other = cutter.ranges[op.output], cutter.seen[op.inputs[op.inputs[0] is x]]
    return Range(total.low - other.high, total.high - other.low) if math.isfinite(total.width) else EVERYTHING


def _gated(cutter: Cutter, op: Op, x: Value) -> Range:
    """x * gate(x) is 0 where the gate is shut."""
    is_swish = op.kind == "MUL" and any((gate := y.made_by("LOGISTIC")) and gate.inputs == [x] for y in op.inputs)
    return Range(_SWISH_FLOOR if is_swish else cutter.floors.get(op, -math.inf), math.inf)


def _multiplied(cutter: Cutter, op: Op, x: Value) -> Range:
    scaling, product = with_scalar(op), cutter.ranges[op.output]
    if not scaling or x.constant or not 0 < abs(scaling[1]) < math.inf:
        return _gated(cutter, op, x)
    return Range(*sorted(end / scaling[1] for end in product))


NEEDS: dict[str, Callable[[Cutter, Op, Value], Range]] = {
    **dict.fromkeys((*SELECTIONS, *CLAMPS), _selected),
    "ADD": _added,
    "MUL": _multiplied,
    "DEPTHWISE_CONV_2D": _gated,
    "HARD_SWISH": lambda cutter, op, x: Range(HARD_SWISH_FLOOR, math.inf),
    # Beyond these, the result changes by less than half a step of int8. The room of an int16 grid does the same for it.
    "GELU": lambda cutter, op, x: Range(-4, math.inf),
    "LOGISTIC": lambda cutter, op, x: Range(-6.5, 6.5),
    "TANH": lambda cutter, op, x: Range(-3.25, 3.25),
    "SOFTMAX": lambda cutter, op, x: Range(cutter.floors[op], math.inf),
}
"""By kind: the range outside which an operator cannot tell the values of this operand apart."""
