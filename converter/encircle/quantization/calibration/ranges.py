"""Chooses the range of each float tensor: its extremes on the samples, cut to what its readers can tell apart."""

import math
from collections.abc import Container
from typing import Any

import numpy as np

from encircle.analysis.masks import SMALLEST_FILL
from encircle.analysis.patterns import is_weight, with_scalar
from encircle.analysis.reach import downstream, looking_through
from encircle.errors import Caution
from encircle.fidelity.meanings import PROBABILITIES, Meaning
from encircle.ir import FLOAT32, INT8, Array, Graph, Op, Value
from encircle.ir.operators.value_rules import CLAMPS
from encircle.quantization.calibration.joins import ops_from_joins, uneven_tensors
from encircle.quantization.calibration.sqnr import output_probes
from encircle.quantization.calibration.state import UNBOUNDED, Calibration, Observations, Range, union
from encircle.quantization.calibration.symmetric_factors import symmetric_factors
from encircle.quantization.heuristics import RSQRT_HEADROOM, SQNR_SAMPLES_OF_DETECTOR
from encircle.quantization.measuring.statistics import Extremes, LeastPerExponent, LeastRowMaximum
from encircle.quantization.qparams import CHANNEL_AXES, REARRANGEMENTS, SELECTIONS, channels_of, float_inputs

_HARD_SWISH_FLOOR, _SWISH_FLOOR = -3.0, -9.0
_HIDDEN_DEPTH = 4
"""A hidden class lies this many scales below the lowest score, so that no rounding makes it a winner."""
_ACTIVE_RANGES = {
    "HARD_SWISH": Range(_HARD_SWISH_FLOOR, math.inf),
    "GELU": Range(-4, math.inf),
    "LOGISTIC": Range(-6.5, 6.5),
    "TANH": Range(-3.25, 3.25),
}
"""Beyond these inputs, a result changes by less than half of its int8 scale. int16 has its headroom on top."""


def observe(graph: Graph, calib: Calibration) -> None:
    """Run the float graph on the samples, and gather the statistics that ranges and equalization need."""
    tensors = [x for x in (*graph.inputs, *(y for op in graph.ops for y in op.outputs)) if x.dtype == FLOAT32]
    tensors = [x for x in tensors if not x.made_by(*REARRANGEMENTS) and not _is_layer_weight(x)]
    groups: tuple[dict[Value, Any], ...] = (
        {x: Extremes(channels_of(x) or 1) for x in tensors},
        {op.inputs[0]: LeastRowMaximum(op.attrs.get("axis", -1)) for op in graph.ops if _compares_rows(op)},
        {op.inputs[0]: LeastPerExponent() for op in graph.ops if op.kind == "RSQRT"},
    )
    probes = [probe for group in groups for probe in group.items()]
    if any(map(_holds_detections, calib.meanings.values())):
        calib.runner.judged_count = max(calib.runner.judged_count, SQNR_SAMPLES_OF_DETECTOR)
    first_few = calib.runner.first_few
    if first_few not in calib.references:  # Taking the outputs now spares the first trial a run.
        probes += output_probes(graph, first_few)
    found = iter(calib.runner.measure(graph, probes))
    calib.observations = Observations(*({x: next(found) for x in group} for group in groups))
    calib.references.setdefault(first_few, [output.arrays for output in found])


def _holds_detections(meaning: Meaning) -> bool:
    """Return whether an output has scores beside other values, or rows that are picked by their scores."""
    are_scores = np.equal(0 if meaning.pieces is None else meaning.pieces, PROBABILITIES)
    return meaning.row_axis is not None or bool(are_scores.any() and not are_scores.all())


def _compares_rows(op: Op) -> bool:
    """Return whether `op` is a SOFTMAX, or an ARG_MAX that alone reads scores which a mask may have lowered."""
    if op.kind == "ARG_MAX" and op.inputs[0].dtype == FLOAT32 and len(op.inputs[0].users) == 1:
        return any(each.kind == "MINIMUM" for each in _hiding_ops(op.inputs[0]))
    return op.kind == "SOFTMAX"


def _hiding_ops(x: Value) -> list[Op]:
    """Return the selections that make `x` from scores, last first. `make_masks_finite` hides scores with these."""
    ops = []
    while op := x.made_by("MINIMUM", "MAXIMUM", "SELECT_V2", "BROADCAST_TO", *REARRANGEMENTS):
        ops.append(op)
        x = float_inputs(op)[0]
    return ops


def _is_layer_weight(x: Value) -> bool:
    return is_weight(x) and all(user.kind in CHANNEL_AXES and x is not user.inputs[0] for user in x.users)


def choose_ranges(graph: Graph, calib: Calibration) -> None:
    """Fill in the observed ranges and those of the plan, from the observations."""
    extremes, softmax_inputs, rsqrt_inputs = calib.observations
    observed = {x: _as_range(found) for x, found in extremes.items()}
    levels = 256.0**calib.dtype.itemsize
    floors: dict[Op, float] = {}
    for x, found in extremes.items():
        if (by_channel := gate_floor(x)).ndim:
            floors |= dict.fromkeys(x.users, float(np.fmax(found.low, by_channel).min()))
    for op in graph.ops:
        for x in float_inputs(op):
            if x.constant and x not in observed and not _is_layer_weight(x):
                observed[x] = _range_of_constant(x)
        if op.kind in REARRANGEMENTS and op.inputs[0] in observed:
            observed[op.output] = observed[op.inputs[0]]
        if op.kind == "SOFTMAX":
            floors[op] = _softmax_floor(op.inputs[0], softmax_inputs[op.inputs[0]], observed, levels)
        elif op.kind == "ARG_MAX" and _compares_rows(op) and op.inputs[0] in softmax_inputs:
            floors[op] = _arg_max_floor(op.inputs[0], softmax_inputs[op.inputs[0]], observed, levels)
        elif op.kind == "RSQRT":
            observed[op.output] = _range_of_rsqrt(rsqrt_inputs[op.inputs[0]], observed[op.inputs[0]], levels)
        elif _is_split_rsqrt(op):
            observed[op.output] = Range(0, RSQRT_HEADROOM * observed[op.output].high)
    observed |= {y: _range_of_constant(y) for y in float_inputs(graph.sink) if y.constant and y not in observed}
    ranges = _RangeCutter(graph, observed, floors).cut()
    if uneven := uneven_tensors(graph, observed, ranges, calib.dtype):
        ranges = _RangeCutter(graph, observed, floors, set(ops_from_joins(graph, uneven))).cut()
    if calib.dtype == INT8 and "BATCH_MATMUL" in calib.target.mixed.slow_in_int8 and not calib.widens_to_float:
        ranges |= symmetric_factors(graph, ranges)
    calib.observed_ranges, calib.plan.ranges, calib.plan.uneven = observed, ranges, uneven
    for x in graph.inputs:
        if observed.get(x) == (0, 0) and x.users:
            graph.note(
                Caution(f"input '{x.name}' is 0 in all of the calibration data, so its scale fits no other value")
            )


def gate_floor(x: Value) -> Array:
    """Return the value below which the activation of `x` gives 0, or -inf if that is not known.

    For x * gate(x) with a depthwise layer as the gate, it is a vector with a value for each channel.
    """
    if [user.kind for user in x.users] == ["HARD_SWISH"]:
        return np.array(_HARD_SWISH_FLOOR)
    by_kind = {user.kind: user for user in x.users}
    gate, product = by_kind.get("DEPTHWISE_CONV_2D"), by_kind.get("MUL")
    if gate and product and len(x.users) == 2 and product.inputs == [x, gate.output] and len(gate.output.users) == 1:
        _, slopes, offsets = gate.inputs
        is_pointwise = slopes.size == x.shape[-1] and gate.output.shape == x.shape
        is_known = slopes.is_constant and offsets.is_constant
        if is_pointwise and is_known and gate.activation == "RELU6" and (slopes.array > 0).all():
            return np.minimum(-offsets.array / slopes.array.ravel(), 0)
    return np.array(-np.inf)


def _as_range(extremes: Extremes) -> Range:
    """Return the range over all channels. It is unbounded for a tensor that was always empty, or had a NaN."""
    low, high = float(extremes.low.min()), float(extremes.high.max())
    return UNBOUNDED if not extremes.rows or math.isnan(low) else Range(low, high)


def _range_of_constant(x: Value) -> Range:
    extremes = Extremes()
    extremes.add(x.array)
    return _as_range(extremes)


def _softmax_floor(x: Value, rows: LeastRowMaximum, observed: dict[Value, Range], levels: float) -> float:
    """Return a score so low that a whole row of them would add up to less than one scale of the SOFTMAX's result."""
    least = rows.of_unmasked if _masks_small_scores(x, observed) else rows.of_all
    scale = (observed.get(x, UNBOUNDED).high - min(least, 0)) / levels
    return min(least - max(math.log(rows.length * levels), 2 * scale), 0)


def _arg_max_floor(x: Value, rows: LeastRowMaximum, observed: dict[Value, Range], levels: float) -> float:
    """Return a value just below all scores and all winners, at which hidden classes may saturate and still lose."""
    scores = observed.get(float_inputs(_hiding_ops(x)[-1])[0], UNBOUNDED)
    least = min(scores.low, rows.of_all)
    return least - _HIDDEN_DEPTH * (scores.high - least) / levels


def _masks_small_scores(x: Value, observed: dict[Value, Range]) -> bool:
    """Return whether `x` is a sum with small scores, so that a very low row can only be one that is fully masked."""
    masking = looking_through(x, *REARRANGEMENTS).made_by("ADD")
    computed = [each for each in masking.inputs if not each.constant] if masking else []
    return any(observed.get(each, UNBOUNDED).magnitude < SMALLEST_FILL / 4 for each in computed)


def _range_of_rsqrt(inputs: LeastPerExponent, input_range: Range, levels: float) -> Range:
    """Return the range of an RSQRT's result. Inputs that round to 0, as a padding row's variance does, are ignored."""
    least = inputs.least_from(input_range.high / levels / 2)
    return Range(0, RSQRT_HEADROOM * least**-0.5) if math.isfinite(least) else UNBOUNDED


def _is_split_rsqrt(op: Op) -> bool:
    """Return whether `op` multiplies the two parts of an RSQRT that tuning has split, or scales their product."""
    scaling = with_scalar(op) if op.kind == "MUL" else None
    product = scaling[0].producer if scaling and scaling[1] > 0 else op
    return product is not None and product.kind == "MUL" and all(x.made_by("RSQRT") for x in product.inputs)


class _RangeCutter:
    """Cuts the observed ranges, from the outputs backward, where no reader would notice that a tensor saturates.

    `floors` has the least input that matters to each SOFTMAX, ARG_MAX and gate.
    The inputs of `joins` keep their own scales.
    """

    def __init__(
        self, graph: Graph, observed: dict[Value, Range], floors: dict[Op, float], joins: Container[Op] = ()
    ) -> None:
        self.graph, self.observed, self.floors, self.joins = graph, observed, floors, joins
        self.ranges: dict[Value, Range] = {}
        fills = [x for x, span in observed.items() if x.constant and span.magnitude >= SMALLEST_FILL]
        self.masked = downstream(fills, lambda op: op.kind in SELECTIONS or op.kind in ("ADD", "MUL"), subgraphs=False)

    def cut(self) -> dict[Value, Range]:
        for x in (*(y for op in reversed(self.graph.ops) for y in op.outputs), *self.observed):
            if x in self.observed and x not in self.ranges:
                self.ranges[x] = self._range_of(x)
        return self.ranges

    def _range_of(self, x: Value) -> Range:
        users = [user for user in x.users if user.outputs or user is self.graph.sink]
        # A constant may have users in a subgraph too, where nothing was measured.
        if not users or any(user.outputs and user.output.graph is not self.graph for user in users):
            return self.observed[x]
        needed = union(self._needed_by(user, x) for user in users)
        # A tensor that only a selection reads takes its range, wide as that may be, and then needs no requantization.
        is_passed_on = len(users) == len(users[0].outputs) == 1 and users[0].kind in SELECTIONS and not x.constant
        if is_passed_on and users[0] not in self.joins and math.isfinite(needed.width):
            return needed
        low, high = self.observed[x]
        if x in self.masked and needed.low > -SMALLEST_FILL / 2:
            low = -math.inf  # The range needs room for a mask, even if the samples hide nothing.
        return Range(min(max(low, needed.low), 0), max(min(high, needed.high), 0))

    def _needed_by(self, op: Op, x: Value) -> Range:
        """Return the range outside which `op` cannot tell the values of its input `x` apart."""
        if op.kind == "GATHER" and not op.inputs[1].is_constant:  # Other indices may pick what the samples' did not.
            return UNBOUNDED
        if op.kind in SELECTIONS or op.kind in CLAMPS:
            return union(self.ranges.get(result, UNBOUNDED) for result in op.outputs)
        if op.kind == "ADD":
            first, second = op.inputs
            total, other = self.ranges[op.output], self.observed[second if x is first else first]
            return Range(total.low - other.high, total.high - other.low) if math.isfinite(total.width) else UNBOUNDED
        if op.kind == "MUL":
            scaling = with_scalar(op)
            if scaling and not x.constant and 0 < abs(scaling[1]) < math.inf:
                return Range(*sorted(bound / scaling[1] for bound in self.ranges[op.output]))
            gates = filter(None, (each.made_by("LOGISTIC") for each in op.inputs))
            if any(gate.inputs == [x] for gate in gates):
                return Range(_SWISH_FLOOR, math.inf)
        if op in self.floors:
            return Range(self.floors[op], math.inf)
        return _ACTIVE_RANGES.get(op.kind, UNBOUNDED)
