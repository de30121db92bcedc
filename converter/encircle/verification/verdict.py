"""Whether a converted file computes what its source computes, and if not, why. docs/verification.md has the rules."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Self

from encircle.onnx_tools.model import Model
from encircle.runtimes.runner import RunError, Runner
from encircle.runtimes.runners.accelerator import Accelerator
from encircle.runtimes.samples import Data, repeatable
from encircle.verification.converted import Converted
from encircle.verification.difference import Difference
from encircle.verification.draws import can_be_fixed, source_with_fixed_draws
from encircle.verification.layers import Layer
from encircle.verification.matching import ChannelsLast
from encircle.verification.noise import GOOD_SNR, LOWEST_SNR, NoiseJudge
from encircle.verification.notes import said_once
from encircle.verification.precisions import judge_on_gpu
from encircle.verification.rounding import RoundingJudge
from encircle.verification.source import Source, UnverifiableError
from encircle.verification.tracing import trace
from encircle.verification.trial import run_trials

TOLERANCE = 2e-4
FLOAT16_TOLERANCE = 1e-2


@dataclass
class Verdict:
    """`limit` is the lowest signal-to-noise if `quantized`, else the largest error. `failure` is one line.

    Among the outputs, `decisions` are judged by the scores behind them, and `unjudged` showed nothing on any sample,
    each for the reason that it maps to. `inconclusive` says why the verdict as a whole shows nothing.
    """

    runtime: str
    quantized: bool
    limit: float
    samples: int = 1
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    outputs: Mapping[str, Difference] = field(default_factory=dict)
    decisions: list[str] = field(default_factory=list)
    unjudged: dict[str, str] = field(default_factory=dict)
    layers: list[Layer] = field(default_factory=list)
    losses: list[Layer] = field(default_factory=list)
    culprit: Layer | None = None
    failure: str | None = None
    inconclusive: str | None = None
    notes: list[str] = field(default_factory=list)
    verifiable: bool = True

    @classmethod
    def of_unverifiable(cls, converted: Converted, error: UnverifiableError) -> Self:
        failure = f"not verifiable, which is no mismatch: {error}"
        return cls(converted.runtime_title, False, TOLERANCE, samples=0, failure=failure, verifiable=False)

    def leave_unjudged(self, outputs: Collection[str], reason: str) -> None:
        self.unjudged |= dict.fromkeys(outputs, reason)
        self.notes.append(reason)

    def conclude(self, telling: Collection[str]) -> None:
        """Mark the verdict as inconclusive if no output of `telling` was judged. A constant one tells nothing."""
        if self.unjudged and all(name in self.unjudged for name in telling):
            self.inconclusive = "; ".join(dict.fromkeys(self.unjudged.values()))


def judge(
    model: Model,
    converted: Converted,
    *,
    data: Data | None = None,
    channels_last: ChannelsLast = None,
    tolerance: float | None = None,
    by_layer: bool = True,
) -> Verdict:
    """`by_layer` needs a file whose tensors bear the names that encircle gives them."""
    source, data = Source(model), None if data is None else repeatable(data)
    fixes_draws = converted.is_ours and any(map(can_be_fixed, source.all_nodes))
    if fixes_draws:
        source = Source(source_with_fixed_draws(model))

    def judge_on(runner: Runner) -> Verdict:
        return _judge(source, converted.on(runner), data, channels_last, tolerance, by_layer, fixes_draws)

    runner = converted.runner
    return judge_on_gpu(runner, judge_on) if isinstance(runner, Accelerator) else judge_on(runner)


def has_noise(source: Source, converted: Converted) -> bool:
    """Whether the two may differ by more than the rounding of their floats."""
    is_rounded = converted.holds_float16() and not source.has_float16()
    is_rounded |= converted.holds_integer_weights() and not source.has_integer_weights()
    return is_rounded or converted.computes_quantized() or source.quantizes()


def _judge(
    source: Source,
    converted: Converted,
    data: Data | None,
    channels_last: ChannelsLast,
    tolerance: float | None,
    by_layer: bool,
    fixes_draws: bool,
) -> Verdict:
    written, converted = converted, converted.with_fixed_draws() if fixes_draws else converted
    is_half = source.has_float16()
    is_noisy = has_noise(source, converted)
    lowest_snr, runner = LOWEST_SNR if is_noisy else GOOD_SNR, converted.runner
    tolerance = None if runner.half else tolerance  # the user's is for float32
    by_noise = is_noisy or runner.half
    by_snr = by_noise and not tolerance
    given, tolerance = tolerance, tolerance or max(FLOAT16_TOLERANCE if is_half else TOLERANCE, runner.tolerance)
    rules = NoiseJudge(source, converted, given, lowest_snr) if by_noise else RoundingJudge(source, tolerance)
    verdict = Verdict(converted.runtime_title, by_snr, lowest_snr if by_snr else tolerance)
    try:
        series = run_trials(
            source, converted, data, channels_last, tolerance, rules.badness, is_rounded=by_noise or is_half
        )
        if fixes_draws:
            list(written.run([series.worst.inputs]))  # it must also run with its own draws
            verdict.notes.append("for the comparison, the normal and uniform random operators drew a fixed number")
    except RunError as error:
        verdict.failure = f"the converted model fails: {error}"
        return verdict

    trial = series.worst
    verdict.shapes, verdict.outputs = {name: array.shape for name, array in trial.feeds.items()}, trial.outputs
    verdict.samples = len(series.differences)
    for note, outputs in said_once(series.blind_spots).items():
        verdict.leave_unjudged(outputs, note)
    if by_layer:
        try:
            verdict.layers = trace(source, converted, trial, tolerance, whole=by_noise)
        except RunError as error:
            verdict.notes.append(f"only the outputs are compared, as the inner tensors cannot be exposed: {error}")
    rules.decide(verdict, series)
    verdict.conclude(source.live.intersection(source.outputs))
    if is_noisy and data is None:
        verdict.notes.append("seeded inputs say little about a quantized model's accuracy: give real ones with --data")
        if verdict.failure:
            verdict.failure += "; these inputs are seeded, and real ones (--data) may do better"
    return verdict
