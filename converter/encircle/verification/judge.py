"""Decides whether a converted file computes what its source does, by the rules of docs/verification.md."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from encircle.errors import Caution, prefixed
from encircle.fidelity.bar import bar_for
from encircle.fidelity.metric import TaskMetric
from encircle.frontend.onnx.model import Model
from encircle.runtimes.browser import Browser, NoBrowserError
from encircle.runtimes.compiled_model import Compiled
from encircle.runtimes.litert import LiteRT
from encircle.runtimes.litert_gpu import SOFTWARE_DRIVER, Accelerator, NoAdapterError
from encircle.runtimes.runner import RunError, Runner
from encircle.runtimes.samples import Data, repeatable
from encircle.verification.converted_file import Converted
from encircle.verification.decoders import DecoderTrials
from encircle.verification.detections import before_suppression, judge_detections
from encircle.verification.encoders import Encoding
from encircle.verification.fixed_random import can_be_fixed, source_with_fixed_draws
from encircle.verification.float_rules import FloatRules
from encircle.verification.io_matching import ChannelsLast
from encircle.verification.quantized_rules import GOOD_SQNR, QuantizedRules
from encircle.verification.source_model import Source, UnverifiableError
from encircle.verification.suggested_inputs import Demands, input_ranges, suggested_samples
from encircle.verification.tracing import trace
from encircle.verification.trial import Feeding, SampleTrials, Series, Trials, run_series
from encircle.verification.verdict import Verdict
from encircle.verification.wording import notes_by_reason

TOLERANCE = 2e-4
FLOAT16_TOLERANCE = 1e-2
_FLOAT16_ADVICE = (
    "float16 holds three digits and ends at 65,504. The file is right in float32, so force that in the app "
    "(enforce_f32), and verify it for a target file with tensors.half_precision = false"
)


@dataclass(frozen=True)
class _Request:
    """What stays the same on each runtime that a file is judged on."""

    source: Source
    trials: Trials
    tolerance: float | None
    by_layer: bool
    allows_float32: bool
    fixes_draws: bool = False
    min_decibels: float | None = None
    metric: TaskMetric | None = None


def judge(
    model: Model,
    converted: Converted,
    *,
    data: Data | None = None,
    channels_last: ChannelsLast = None,
    tolerance: float | None = None,
    by_layer: bool = True,
    allows_float32: bool = False,
    min_decibels: float | None = None,
    metric: TaskMetric | None = None,
    encoding: Encoding | None = None,
) -> Verdict:
    """Run the source and the file on the same inputs, and compare them.

    `by_layer` compares the inner tensors too, which needs the names that encircle gives them. A decoder with a fixed
    cache is judged through all its signatures, after its `encoding` if it has an encoder.
    """
    if isinstance(converted.runner, Compiled):
        converted = converted.on(_compiled_for(converted))
    source, decode = Source(model), converted.decode_step()
    if decode:
        converted, others = decode, []
        request = _Request(source, DecoderTrials(source, decode, encoding, data), tolerance, False, False)
    else:
        others = converted.other_signatures
        fixes_draws = converted.is_ours and any(map(can_be_fixed, source.all_nodes))
        if fixes_draws:
            source = Source(source_with_fixed_draws(model))
        trials = SampleTrials(source, None if data is None else repeatable(data), channels_last)
        request = _Request(source, trials, tolerance, by_layer, allows_float32, fixes_draws)
    request = replace(request, min_decibels=min_decibels, metric=metric)

    def judge_on(runner: Runner) -> Verdict:
        return _Comparison(request, converted.on(runner)).verdict()

    runner = converted.runner
    try:
        if isinstance(runner, Browser):
            verdict = _judge_in_browser(runner, judge_on)
        else:
            verdict = _judge_on_gpu(runner, judge_on) if isinstance(runner, Accelerator) else judge_on(runner)
    except UnverifiableError as error:
        verdict = Verdict(converted.runtime_title, request.trials.in_words(False), False, TOLERANCE, samples=0)
        verdict.unverifiable = str(error)
        verdict.failure = f"not verifiable, which is no mismatch: {error}"
    verdict.other_signatures = others
    return verdict


def _compiled_for(converted: Converted) -> LiteRT:
    """Return CompiledModel, or the interpreter for a file that was not made for it."""
    own_buffers = converted.interface.own_buffers
    is_untold = own_buffers is None and any(None in port.shape for port in converted.outputs)
    if is_untold or not (converted.is_ours and converted.loads_as_compiled_model()):
        return LiteRT(xnnpack=True)
    return Compiled(own_buffers or ())


def _judge_on_gpu(accelerator: Accelerator, judge_on: Callable[[Runner], Verdict]) -> Verdict:
    """Judge in float32, and then in float16, which an app gets unless it asks for float32.

    Without an adapter the CPU stands in. It can show that the file is wrong, but not that the GPU computes it rightly.
    """
    try:
        verdict = judge_on(accelerator)
    except NoAdapterError:
        verdict = judge_on(LiteRT(xnnpack=True))
        reason = Caution(f"the GPU was not tried, as no adapter was found. For a software driver: {SOFTWARE_DRIVER}")
        return replace(verdict, inconclusive=reason, notes=[*verdict.notes, reason])
    if verdict.failure or verdict.inconclusive or not accelerator.may_be_half:
        return verdict
    in_float16 = judge_on(Accelerator(half=True))
    if in_float16.failure:
        return replace(in_float16, failure=f"in float16, {in_float16.failure}; {_FLOAT16_ADVICE}")
    verdict.runtime = f"{accelerator.title} (in float32 and float16)"
    sqnrs = [each.sqnr for name, each in in_float16.outputs.items() if name not in in_float16.decisions]
    if math.isfinite(least := min(sqnrs, default=math.inf)):
        verdict.notes.append(f"in float16 the outputs keep {least:.1f} dB of SQNR or more")
    verdict.notes += [prefixed("in float16, ", note) for note in in_float16.notes if note not in verdict.notes]
    return verdict


def _judge_in_browser(browser: Browser, judge_on: Callable[[Runner], Verdict]) -> Verdict:
    """Judge on WebAssembly and then on WebGPU. Without a browser, the CompiledModel that it is built on stands in."""
    try:
        verdict = judge_on(browser)
    except NoBrowserError as error:
        verdict = judge_on(Compiled())
        return replace(verdict, notes=[*verdict.notes, Caution(f"the browser was not tried, as {error}")])
    if verdict.failure or verdict.inconclusive:
        return verdict
    try:
        on_gpu = judge_on(Browser("webgpu"))
    except NoAdapterError as error:
        return replace(verdict, notes=[*verdict.notes, Caution(f"WebGPU was not tried, as {error}")])
    if on_gpu.failure:
        return replace(on_gpu, failure=f"on WebGPU, {on_gpu.failure}")
    return replace(verdict, runtime=f"{browser.title} (on WebAssembly and WebGPU)")


def _is_quantized(source: Source, converted: Converted) -> bool:
    """Tell whether either side rounds more coarsely than its floats do."""
    is_rounded = converted.holds_float16() and not source.has_float16()
    is_rounded |= converted.holds_integer_weights() and not source.has_integer_weights()
    return is_rounded or converted.computes_quantized() or source.quantizes()


def _has_narrowed_interface(source: Source, converted: Converted) -> bool:
    """Tell whether the file has float32 for a float64 input or output, which shows that it was made with --float32."""
    ports = (*converted.inputs, *converted.outputs)
    return any(port.type == "float32" and source.is_float64(port.name) for port in ports)


class _Comparison:
    """The comparison of a source with a file on one runtime."""

    def __init__(self, request: _Request, converted: Converted) -> None:
        source, runner = request.source, converted.runner
        self.request, self.source, self.written = request, source, converted
        self.converted = converted.with_fixed_draws() if request.fixes_draws else converted
        if converted.interface.detections:
            self.converted = before_suppression(self.converted, converted.interface.detections)
        self.is_quantized = _is_quantized(source, self.converted)
        self.is_noisy = self.is_quantized or runner.half
        given = None if runner.half else request.tolerance  # The user's tolerance is meant for float32.
        self.tolerance = given or max(FLOAT16_TOLERANCE if source.has_float16() else TOLERANCE, runner.tolerance)
        self.by_sqnr = self.is_noisy and not given
        self.lowest_sqnr = bar_for(request.min_decibels) if self.is_quantized else GOOD_SQNR
        self.narrows_float64 = source.has_float64() and (
            request.allows_float32 or _has_narrowed_interface(source, converted)
        )
        self.rules: QuantizedRules | FloatRules
        if self.is_noisy:
            by_parts = self.is_quantized and not given and isinstance(request.trials, SampleTrials)
            self.rules = QuantizedRules(source, self.converted, given, self.lowest_sqnr, by_parts, request.metric)
        else:
            self.rules = FloatRules(source, self.tolerance, request.trials.are_seeded, self.narrows_float64)

    def verdict(self) -> Verdict:
        request, source = self.request, self.source
        try:
            series = request.trials.run(self.converted, self.tolerance, self.rules.badness, is_noisy=self.is_noisy)
            if request.fixes_draws:
                list(self.written.run([series.worst.inputs]))  # The file must also run with its own random numbers.
        except RunError as error:
            return self._new_verdict(failure=f"the converted model fails: {error}")
        verdict = self._verdict_on(series)
        if request.trials.are_seeded and series.replay and not verdict.failure:
            verdict = self._with_suggested_inputs(verdict, series, series.replay.feeding)
        if self.written.interface.detections and series.replay and not (verdict.failure or verdict.unjudged):
            lowest = 0 if request.metric else self.lowest_sqnr  # The user's metric has judged the noise.
            bar = lowest if self.is_noisy else None
            judge_detections(verdict, self.written, series.replay, self.tolerance, bar)
        constant_outputs = set(source.outputs) - source.live
        if verdict.unjudged and constant_outputs.union(verdict.unjudged).issuperset(verdict.outputs):
            verdict.inconclusive = "; ".join(dict.fromkeys(verdict.unjudged.values()))
        if request.fixes_draws:
            verdict.notes.insert(0, "for the comparison, the normal and uniform random operators drew a fixed number")
        if self.is_quantized and request.trials.are_seeded:
            verdict.notes.append(
                Caution("seeded inputs say little about a quantized model's accuracy: give real ones with --data")
            )
            if verdict.failure:
                verdict.failure += "; these inputs are seeded, and real ones (--data) may do better"
        return verdict

    def _new_verdict(self, failure: str | None = None) -> Verdict:
        limit = self.lowest_sqnr if self.by_sqnr else self.tolerance
        inputs = self.request.trials.in_words(self.is_noisy)
        return Verdict(self.converted.runtime_title, inputs, self.by_sqnr, limit, failure=failure)

    def _verdict_on(self, series: Series) -> Verdict:
        verdict, trial = self._new_verdict(), series.worst
        verdict.shapes, verdict.outputs = {name: array.shape for name, array in trial.feeds.items()}, trial.outputs
        verdict.samples = len(series.differences)
        for note, outputs in notes_by_reason(series.blind_spots).items():
            verdict.leave_unjudged(outputs, note)
        if self.request.by_layer:
            try:
                verdict.layers = trace(self.source, self.converted, trial, self.tolerance, whole=self.is_noisy)
            except RunError as error:
                verdict.notes.append(f"only the outputs are compared, as the inner tensors cannot be exposed: {error}")
        self.rules.decide(verdict, series)
        return verdict

    def _with_suggested_inputs(self, first: Verdict, ordinary: Series, feeding: Feeding) -> Verdict:
        """Return the verdict after a second series, on the inputs that the model's constants suggest, if any."""
        is_half = self.source.has_float16() or self.converted.runner.half
        samples = suggested_samples(feeding, ordinary.worst, Demands(self.is_noisy, is_half, self.narrows_float64))
        if not samples:
            return first
        runs, expected = [feeds for feeds, _ in samples], [results for _, results in samples]
        try:
            series = run_series(feeding, (lambda: runs, expected), self.tolerance, self.rules.badness)
        except RunError as error:
            return self._new_verdict(f"the converted model fails on inputs that its constants suggest: {error}")
        second = self._verdict_on(series)
        if second.failure:
            ranges = input_ranges(series.worst, ordinary.worst)
            second.failure += f"; the inputs are those that the model's constants suggest: {ranges}"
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
