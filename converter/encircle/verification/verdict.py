"""What a verification found, and the limits that it is judged by."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from encircle.verification.difference import Difference
from encircle.verification.layers import Layer

TOLERANCE = 2e-4
FLOAT16_TOLERANCE = 1e-2
LOWEST_SNR = 10.0


@dataclass
class Verdict:
    """`limit` is the lowest signal-to-noise if `quantized`, else the largest error. `failure` is one line.

    Among the outputs, `decisions` are judged by the scores behind them, and `unjudged` showed nothing on any sample.
    """

    runtime: str
    quantized: bool
    limit: float
    samples: int = 1
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    outputs: Mapping[str, Difference] = field(default_factory=dict)
    decisions: list[str] = field(default_factory=list)
    unjudged: list[str] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    losses: list[Layer] = field(default_factory=list)
    culprit: Layer | None = None
    failure: str | None = None
    notes: list[str] = field(default_factory=list)
