"""The outcome of comparing a converted file with its source."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from encircle.errors import Caution
from encircle.verification.difference import Difference
from encircle.verification.fault_location import Layer


@dataclass
class Verdict:
    runtime: str
    inputs: str
    """This says in words where the inputs came from."""
    quantized: bool
    limit: float
    """The limit is the lowest SQNR if `quantized`, and else the largest error."""
    samples: int = 1
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    outputs: Mapping[str, Difference] = field(default_factory=dict)
    decisions: list[str] = field(default_factory=list)
    """These outputs hold indices or truth values, and are judged by the scores behind them."""
    parts: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """Each output of a quantized model keeps this many dB in each of its parts, over all samples."""
    pooled: list[str] = field(default_factory=list)
    """These outputs are judged by their parts alone."""
    unjudged: dict[str, str] = field(default_factory=dict)
    """These outputs showed nothing, each for the given reason."""
    layers: list[Layer] = field(default_factory=list)
    losses: list[Layer] = field(default_factory=list)
    culprit: Layer | None = None
    unstable_at: Layer | None = None
    failure: str | None = None
    inconclusive: str | None = None
    """This says why the verdict as a whole shows nothing."""
    notes: list[str] = field(default_factory=list)
    unverifiable: str | None = None
    """This says why the source gives nothing to compare with."""
    other_signatures: list[str] = field(default_factory=list)
    """The file has these signatures too, and they were not run."""

    def leave_unjudged(self, outputs: Collection[str], reason: str) -> None:
        self.unjudged |= dict.fromkeys(outputs, reason)
        self.notes.append(Caution(reason))
