"""Whether a converted file computes what its source computes, and if not, why. docs/verification.md has the rules."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from encircle.frontend.onnx.model import Model
from encircle.runtimes.litert_gpu import Accelerator
from encircle.runtimes.runner import RunError, Runner
from encircle.runtimes.samples import Data, repeatable
from encircle.verification.converted_file import Converted
from encircle.verification.difference import Difference, said_once
from encircle.verification.fault_location import Layer
from encircle.verification.fixed_random import can_be_fixed, source_with_fixed_draws
from encircle.verification.float_judge import RoundingJudge
from encircle.verification.io_matching import ChannelsLast
from encircle.verification.precisions import judge_on_gpu
from encircle.verification.quantized_judge import GOOD_SNR, LOWEST_SNR, NoiseJudge
from encircle.verification.source_model import Source, UnverifiableError
from encircle.verification.suggested_samples import Demands, ranges, suggested_samples
from encircle.verification.tracing import trace
from encircle.verification.trial import Series, run_trials, summed_up

TOLERANCE = 2e-4
FLOAT16_TOLERANCE = 1e-2


@dataclass
class Verdict:
    """`limit` is the lowest SQNR if `quantized`, else the largest error. `failure` is one line.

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
    unstable_at: Layer | None = None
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
    allows_float32: bool = False,
) -> Verdict:
    """`by_layer` needs a file whose tensors bear the names that encircle gives them."""
    source, data = Source(model), None if data is None else repeatable(data)
    fixes_draws = converted.is_ours and any(map(can_be_fixed, source.all_nodes))
    if fixes_draws:
        source = Source(source_with_fixed_draws(model))
    request = _Request(data, channels_last, tolerance, by_layer, allows_float32, fixes_draws)

    def judge_on(runner: Runner) -> Verdict:
        return _Comparison(source, converted.on(runner), request).verdict()

    runner = converted.runner
    return judge_on_gpu(runner, judge_on) if isinstance(runner, Accelerator) else judge_on(runner)


def has_noise(source: Source, converted: Converted) -> bool:
    """Whether the two may differ by more than the rounding of their floats."""
    is_rounded = converted.holds_float16() and not source.has_float16()
    is_rounded |= converted.holds_integer_weights() and not source.has_integer_weights()
    return is_rounded or converted.computes_quantized() or source.quantizes()


def _has_narrowed_edge(source: Source, converted: Converted) -> bool:
    """Whether the file has float32 for an input or output of float64, which tells that it was made with --float32."""
    ports = (*converted.inputs, *converted.outputs)
    return any(port.type == "float32" and source.is_float64(port.name) for port in ports)


@dataclass(frozen=True)
class _Request:
    data: Data | None
    channels_last: ChannelsLast
    tolerance: float | None
    by_layer: bool
    allows_float32: bool
    fixes_draws: bool


class _Comparison:
    """The comparison of a source with a file on one runtime."""

    def __init__(self, source: Source, converted: Converted, request: _Request) -> None:
        self.source, self.written, self.request = source, converted, request
        self.converted = converted.with_fixed_draws() if request.fixes_draws else converted
        runner = converted.runner
        self.is_noisy = has_noise(source, self.converted)
        self.by_noise, self.is_half = self.is_noisy or runner.half, source.has_float16() or runner.half
        given = None if runner.half else request.tolerance  # the user's is for float32
        self.tolerance = given or max(FLOAT16_TOLERANCE if source.has_float16() else TOLERANCE, runner.tolerance)
        self.by_snr, self.lowest_snr = self.by_noise and not given, LOWEST_SNR if self.is_noisy else GOOD_SNR
        self.narrows_float64 = source.has_float64() and (
            request.allows_float32 or _has_narrowed_edge(source, converted)
        )
        self.rules = (
            NoiseJudge(source, self.converted, given, self.lowest_snr)
            if self.by_noise
            else RoundingJudge(source, self.tolerance, request.data is None, self.narrows_float64)
        )

    def verdict(self) -> Verdict:
        request = self.request
        try:
            series = run_trials(
                self.source,
                self.converted,
                request.data,
                request.channels_last,
                self.tolerance,
                self.rules.badness,
                is_rounded=self.by_noise or self.is_half,
            )
            if request.fixes_draws:
                list(self.written.run([series.worst.inputs]))  # it must also run with its own draws
        except RunError as error:
            return self._new_verdict(failure=f"the converted model fails: {error}")
        verdict = self._verdict_on(series)
        if request.data is None and not verdict.failure:
            verdict = self._with_suggested_inputs(verdict, series)
        verdict.conclude(self.source.live.intersection(self.source.outputs))
        if request.fixes_draws:
            verdict.notes.insert(0, "for the comparison, the normal and uniform random operators drew a fixed number")
        if self.is_noisy and request.data is None:
            verdict.notes.append(
                "seeded inputs say little about a quantized model's accuracy: give real ones with --data"
            )
            if verdict.failure:
                verdict.failure += "; these inputs are seeded, and real ones (--data) may do better"
        return verdict

    def _new_verdict(self, failure: str | None = None) -> Verdict:
        limit = self.lowest_snr if self.by_snr else self.tolerance
        return Verdict(self.converted.runtime_title, self.by_snr, limit, failure=failure)

    def _verdict_on(self, series: Series) -> Verdict:
        verdict, trial = self._new_verdict(), series.worst
        verdict.shapes, verdict.outputs = {name: array.shape for name, array in trial.feeds.items()}, trial.outputs
        verdict.samples = len(series.differences)
        for note, outputs in said_once(series.blind_spots).items():
            verdict.leave_unjudged(outputs, note)
        if self.request.by_layer:
            try:
                verdict.layers = trace(self.source, self.converted, trial, self.tolerance, whole=self.by_noise)
            except RunError as error:
                verdict.notes.append(f"only the outputs are compared, as the inner tensors cannot be exposed: {error}")
        self.rules.decide(verdict, series)
        return verdict

    def _with_suggested_inputs(self, first: Verdict, ordinary: Series) -> Verdict:
        """The verdict after a second series, on the inputs that the model's constants suggest, if there are any."""
        demands = Demands(self.by_noise, self.is_half, self.narrows_float64)
        if not (samples := suggested_samples(ordinary, demands)):
            return first
        runs, expected = [feeds for feeds, _ in samples], [results for _, results in samples]
        try:
            series = summed_up(ordinary.feeding, (runs.copy, expected), self.tolerance, self.rules.badness)
        except RunError as error:
            return self._new_verdict(f"the converted model fails on inputs that its constants suggest: {error}")
        second = self._verdict_on(series)
        if second.failure:
            second.failure += (
                f"; the inputs are those that the model's constants suggest: {ranges(series.worst, ordinary.worst)}"
            )
            return second
        # An output that was blank on ordinary inputs is judged now. An unstable one stays in doubt.
        shown = ordinary.blind_spots.keys() - second.unjudged.keys()
        unjudged = {name: reason for name, reason in first.unjudged.items() if name not in shown}
        outdated = {*first.unjudged.values(), *second.unjudged.values()}.difference(unjudged.values())
        is_worse = self.rules.badness(series.worst) > self.rules.badness(ordinary.worst)
        if second.unstable_at and not first.unstable_at:
            first.notes.append(
                f"on the inputs that its constants suggest, the source is unstable at {second.unstable_at}"
            )
        return replace(
            second if is_worse and not second.unjudged else first,
            samples=first.samples + second.samples,
            unjudged=unjudged,
            unstable_at=first.unstable_at,
            notes=[note for note in dict.fromkeys(first.notes + second.notes) if note not in outdated],
        )
