"""Defines what the passes of one calibrated conversion share: the options, the observations and the plan."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import NamedTuple

from encircle.fidelity.meanings import Meaning
from encircle.fidelity.metric import TaskMetric
from encircle.ir import FLOAT32, Array, DType, Op, Origin, Value
from encircle.ir.compact_weights import Codes
from encircle.ir.copying import GraphCopy
from encircle.ir.interface import Interface
from encircle.quantization.measuring.runner import SampleRunner
from encircle.quantization.measuring.statistics import Extremes, LeastPerExponent, LeastRowMaximum
from encircle.targets.spec.target import Target


class Range(NamedTuple):
    low: float
    high: float

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def width(self) -> float:
        return self.high - self.low


UNBOUNDED = Range(-math.inf, math.inf)


def union(ranges: Iterable[Range]) -> Range:
    lows, highs = zip(*ranges, strict=True)
    return Range(min(lows), max(highs))


class Observations(NamedTuple):
    """Holds the statistics of the float graph's tensors over the samples."""

    extremes: dict[Value, Extremes]
    softmax_inputs: dict[Value, LeastRowMaximum]
    rsqrt_inputs: dict[Value, LeastPerExponent]

    def for_copy(self, copy: GraphCopy) -> Observations:
        return Observations._make({copy(x): found for x, found in statistics.items()} for statistics in self)


@dataclass
class Plan:
    """Holds all decisions on how to quantize a float graph. `insert_qdq` carries them out."""

    types: dict[Op, DType] = field(default_factory=dict)
    """These operators become integer kernels, with activations of this type."""
    ranges: dict[Value, Range] = field(default_factory=dict)
    """The quantization parameters of each float tensor or constant must cover this range."""
    weights: dict[Op, Codes] = field(default_factory=dict)
    """These layers have weights from GPTQ. Those of all others are rounded to nearest."""
    biases: dict[Op, Array] = field(default_factory=dict)
    """These layers have a corrected float bias."""
    uneven: set[Value] = field(default_factory=set)
    """These tensors join parts whose sizes differ too much for one scale of the activations' type."""
    widened: dict[Op, Codes | None] = field(default_factory=dict)
    """The mode `mixed` computes these operators in float, on these int8 weights if they have any."""

    def copy(self) -> Plan:
        return Plan(*(getattr(self, each.name).copy() for each in fields(self)))

    def for_copy(self, copy: GraphCopy) -> Plan:
        return Plan(
            {copy(op): dtype for op, dtype in self.types.items()},
            {copy(value): span for value, span in self.ranges.items()},
            {copy(op): weights for op, weights in self.weights.items()},
            {copy(op): bias for op, bias in self.biases.items()},
            {copy(value) for value in self.uneven},
            {copy(op): weights for op, weights in self.widened.items()},
        )


@dataclass
class Calibration:
    """Holds the state of one calibrated conversion. A pass that rewrites the graph must keep it up to date."""

    target: Target
    dtype: DType
    """Activations have this type, unless the plan widens them."""
    runner: SampleRunner
    per_tensor: bool = False
    input_type: str = "float32"
    output_type: str = "float32"
    """Each is the name of a type, or "integer" for the type of the adjacent kernels."""
    keep_float: set[Origin] = field(default_factory=set)
    int16_outputs: set[int] = field(default_factory=set)
    """The outputs at these indices are int16 whatever integer type is asked for, since they are uneven."""
    sqnr_target: float | None = None
    """In the mode `mixed`, each output should reach this many dB."""
    min_decibels: float | None = None
    metric: TaskMetric | None = None
    """These two set the bar below which the conversion is refused."""
    standard_errors: float = 0
    """A trial adds this many standard errors over the samples to the noise that it measures."""
    plan: Plan = field(default_factory=Plan)
    observations: Observations = field(default_factory=lambda: Observations({}, {}, {}))
    observed_ranges: dict[Value, Range] = field(default_factory=dict)
    """These are the ranges of tensors and constants before they are cut to what their readers need."""
    sqnr: dict[str, float] = field(default_factory=dict)
    """Each part of each output has this many dB under the plan."""
    meanings: dict[str, Meaning] = field(default_factory=dict)
    interface: Interface = field(default_factory=Interface)
    """These two say how the outputs are compared. A copy of the graph lacks its interface."""
    references: dict[range, list[list[Array]]] = field(default_factory=dict)
    """Maps a subset of the samples to the float model's results there, by output and then by sample."""

    @property
    def widens_to_float(self) -> bool:
        """Whether this is the mode `mixed` on a target that widens to float. No rewrite may add operators then."""
        return self.sqnr_target is not None and self.target.mixed.widen_to == FLOAT32
