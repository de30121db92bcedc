"""What the passes of one calibrated conversion share."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from encircle.ir.copying import GraphCopy
from encircle.ir.dtypes import Array, DType
from encircle.ir.graph import Op, Origin, Value
from encircle.quantization.calibration.measuring import Bench
from encircle.quantization.calibration.statistics import Extremes, LeastOfOctaves, LeastRowMaximum
from encircle.targets.spec.target import Target


class Range(NamedTuple):
    low: float
    high: float

    @property
    def reach(self) -> float:
        return max(-self.low, self.high)

    @property
    def width(self) -> float:
        return self.high - self.low


class Weights(NamedTuple):
    """A layer's weights in int8, with one scale or one for each output channel."""

    steps: Array
    scales: Array


class Observed(NamedTuple):
    """What the samples showed of the float graph's tensors."""

    extremes: dict[Value, Extremes]
    scores: dict[Value, LeastRowMaximum]
    """For the operand of each SOFTMAX."""
    radicands: dict[Value, LeastOfOctaves]
    """For the operand of each RSQRT."""

    def on(self, twin: GraphCopy) -> Observed:
        """The same for a copy of the graph."""
        return Observed._make({twin(x): found for x, found in kind.items()} for kind in self)


@dataclass
class Plan:
    """All that is decided about a float graph. `pairs.py` carries it out."""

    types: dict[Op, DType] = field(default_factory=dict)
    """The operators that become integer kernels, each with the type of its activations."""
    ranges: dict[Value, Range] = field(default_factory=dict)
    """What the grid of each float tensor must hold, for constants too."""
    weights: dict[Op, Weights] = field(default_factory=dict)
    """For the layers whose weights are not simply rounded to the nearest step."""
    biases: dict[Op, Array] = field(default_factory=dict)
    """In floats, for the layers whose bias is corrected."""

    def copy(self) -> Plan:
        return Plan(dict(self.types), dict(self.ranges), dict(self.weights), dict(self.biases))

    def on(self, twin: GraphCopy) -> Plan:
        """The same for a copy of the graph."""
        return Plan(
            {twin(op): dtype for op, dtype in self.types.items()},
            {twin(value): span for value, span in self.ranges.items()},
            {twin(op): weights for op, weights in self.weights.items()},
            {twin(op): bias for op, bias in self.biases.items()},
        )


@dataclass
class Job:
    target: Target
    dtype: DType
    """Of the activations, unless the plan says otherwise."""
    bench: Bench
    per_tensor: bool = False
    input_type: str = "float32"
    output_type: str = "float32"
    """The name of a type, or "integer" for that of the kernels beside the edge."""
    kept: set[Origin] = field(default_factory=set)
    """The nodes that stay in float."""
    min_decibels: float | None = None
    """What each output should keep in the mode `mixed`."""
    caution: float = 0
    """The standard errors over the samples that a trial adds to the noise that it measures."""
    plan: Plan = field(default_factory=Plan)
    observed: Observed = field(default_factory=lambda: Observed({}, {}, {}))
    seen: dict[Value, Range] = field(default_factory=dict)
    """The extremes of each float tensor as a whole, and of constants."""
    figures: dict[str, float] = field(default_factory=dict)
    """The decibels that each float output keeps under the plan."""
    exact: dict[tuple[int, int, int], list[list[Array]]] = field(default_factory=dict)
    """The float model's outputs, by the part of the samples that they are for."""
