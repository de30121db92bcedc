"""Decides on a quantized model, or on a run in float16, whose results are noisy by design."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from encircle.errors import Caution
from encircle.fidelity.bar import MIN_SQNR, list_sqnr, ruined_parts
from encircle.fidelity.metric import TaskMetric
from encircle.fidelity.outputs import Outputs, all_parts, measure_outputs
from encircle.runtimes.runner import RunError
from encircle.verification.converted_file import Converted
from encircle.verification.difference import Difference, measure
from encircle.verification.fault_location import Layer, greatest_losses, held_by_file, upstream
from encircle.verification.source_model import Source
from encircle.verification.trial import Series, Trial
from encircle.verification.verdict import Verdict
from encircle.verification.wording import outputs_in_words

GOOD_SQNR = 20.0
_LOSSES_SHOWN = 5


@dataclass(frozen=True)
class QuantizedRules:
    """An output must be within the user's `tolerance` if there is one, and else keep `lowest_sqnr`.

    That holds for each part over all samples, by the quantizer's own measure. No single sample may be ruined either.
    Indices and truth values are called decisions. Noise may tip those, so they are judged by the scores behind them.
    """

    source: Source
    converted: Converted
    tolerance: float | None
    lowest_sqnr: float
    by_parts: bool = False
    """A run in float16 and a decoder are judged by whole outputs only."""
    metric: TaskMetric | None = None

    @cached_property
    def _pooled(self) -> set[str]:
        """The outputs of which one sample shows little: a row may come or go, and an image may hold no object."""
        if not self.by_parts:
            return set()
        return {name for name, meaning in self.source.meanings.items() if meaning.needs_all_samples}

    def badness(self, trial: Trial) -> tuple[float, ...]:
        """Rank a trial that fails worst, and next one with a changed decision, which needs tracing."""
        outputs = self._judged_alone(trial)
        numeric = [each for name, each in outputs.items() if not self._is_decision(name, each)]
        is_changed = any(not each.agrees for name, each in outputs.items() if self._is_decision(name, each))
        return any(map(self._complaint, numeric)), is_changed, max(map(self._noise, numeric), default=0)

    def decide(self, verdict: Verdict, series: Series) -> None:
        """Give the verdict its failure, or notes on the noise."""
        verdict.losses = greatest_losses(verdict.layers, _LOSSES_SHOWN)
        if self.metric and series.kept:
            self._judge_metric(verdict, series, self.metric)
            return
        self._judge_worst_sample(verdict, series)
        if self.by_parts and not verdict.failure:
            self._judge_parts(verdict, series)

    def _judged_alone(self, trial: Trial) -> dict[str, Difference]:
        """Return the outputs that are judged on this sample by itself. A missing output and a NaN always are."""

        def is_broken(name: str, difference: Difference) -> bool:
            return name not in trial.results or (difference.has_right_shape and not difference.is_numeric)

        return {name: each for name, each in trial.outputs.items() if name not in self._pooled or is_broken(name, each)}

    def _judge_metric(self, verdict: Verdict, series: Series, metric: TaskMetric) -> None:
        if missing := [name for name in verdict.outputs if name not in series.worst.results]:
            verdict.failure = f"the file lacks {outputs_in_words(missing)}"
            return
        figure = metric.measure(*_outputs_of(series, list(verdict.outputs)))
        verdict.failure = metric.complaint(figure)
        verdict.notes.append(f"metric on {len(series.kept):,} verified samples: {figure:.4g}")

    def _judge_parts(self, verdict: Verdict, series: Series) -> None:
        def is_measured(name: str) -> bool:
            is_float = series.worst.expected[name].dtype.kind == "f"
            return name not in series.blind_spots and (is_float or name in self._pooled)

        names = list(filter(is_measured, verdict.outputs))
        verdict.parts = measure_outputs(*_outputs_of(series, names), self.source.meanings)
        verdict.pooled = [name for name in names if name in self._pooled]
        for name, parts in verdict.parts.items():
            if ruined := ruined_parts(parts, self.lowest_sqnr):
                self._fail(verdict, name, f": SQNR below {self.lowest_sqnr:g} dB in {list_sqnr(ruined)}")
                return
        unnoted = {name: parts for name, parts in verdict.parts.items() if name in self._pooled or len(parts) > 1}
        if low := ruined_parts(all_parts(unnoted), GOOD_SQNR):
            verdict.notes.append(Caution(f"the SQNR is low in {list_sqnr(low)}: check the task's accuracy"))

    def _judge_worst_sample(self, verdict: Verdict, series: Series) -> None:
        outputs = self._judged_alone(series.worst)
        decisions = [name for name, each in outputs.items() if self._is_decision(name, each)]
        verdict.decisions = decisions
        numeric = [(name, "", each) for name, each in outputs.items() if name not in decisions]
        for name in decisions:
            scores = _scores_behind(name, verdict.layers, self.source)
            numeric += [(name, f" in the scores '{layer.tensor}'", layer.difference) for layer in scores]
        if numeric:
            self._judge_numbers(verdict, *max(numeric, key=lambda entry: self._noise(entry[-1])))
        for name in decisions:
            if not verdict.failure:
                self._judge_decision(verdict, name, series)

    def _judge_numbers(self, verdict: Verdict, output: str, where: str, difference: Difference) -> None:
        if complaint := self._complaint(difference):
            self._fail(verdict, output, f"{where}: {complaint}")
        elif difference.sqnr < GOOD_SQNR:
            figure = f"{difference.sqnr:.1f} dB of SQNR{where}"
            verdict.notes.append(Caution(f"output '{output}' has only {figure}: check the task's accuracy"))

    def _fail(self, verdict: Verdict, output: str, details: str) -> None:
        verdict.failure = f"output '{output}' differs from the source{details}"
        if losses := greatest_losses(upstream(verdict.layers, output), 1):
            verdict.culprit = losses[0]
            verdict.failure += f"; most is lost at {verdict.culprit}"

    def _judge_decision(self, verdict: Verdict, output: str, series: Series) -> None:
        share = series.mean_share(output)
        allowed = self.tolerance or 10 ** (-min(self.lowest_sqnr, MIN_SQNR) / 10)
        changed = f"output '{output}' differs from the source in {100 * share:.3g}% of its values"
        if share > allowed:
            scores = _scores_behind(output, verdict.layers, self.source)
            if _share_unexplained(output, scores, self.source, self.converted, series.worst) > allowed:
                verdict.failure = f"{changed}, above {100 * allowed:.3g}%"
                return
            changed += ", where noise tips a close call"
        if share:
            verdict.notes.append(changed)

    def _is_decision(self, name: str, difference: Difference) -> bool:
        """Tell whether an output holds indices or truth values. One of a wrong shape fails like any other."""
        return name in self.source.decisions and difference.is_numeric

    def _noise(self, difference: Difference) -> float:
        return difference.error if self.tolerance else -difference.sqnr

    def _complaint(self, difference: Difference) -> str | None:
        if not difference.is_numeric:
            return difference.description
        if self.tolerance and difference.error > self.tolerance:
            return f"error {difference.error:.1e}, above --tolerance {self.tolerance:g}"
        lowest = min(self.lowest_sqnr, MIN_SQNR) if self.by_parts else self.lowest_sqnr
        if not self.tolerance and difference.sqnr < lowest:
            return f"SQNR {difference.sqnr:.1f} dB, below {lowest:g} dB"
        return None


def _outputs_of(series: Series, names: Sequence[str]) -> tuple[Outputs, Outputs]:
    """Return these outputs of the file and of the source, on the samples that were kept."""
    results = {name: [trial.results[name] for trial in series.kept] for name in names}
    return results, {name: [trial.expected[name] for trial in series.kept] for name in names}


def _scores_behind(output: str, layers: Sequence[Layer], source: Source) -> list[Layer]:
    """Return the last layers before `output` that hold the scores from which its decisions are made."""
    found = upstream(layers, output, through=lambda layer: layer.tensor in source.decisions)
    return [layer for layer in found if layer.tensor not in source.decisions]


def _share_unexplained(output: str, scores: Sequence[Layer], source: Source, file: Converted, trial: Trial) -> float:
    """Return the share of `output` that still differs when the source decides from the file's `scores`."""
    if not scores:
        return 1
    try:
        held = held_by_file([output, *(layer.tensor for layer in scores)], source, file, trial.feeds, trial.inputs)
        decided = held.pop(output)
        (expected,) = source.fed_with(held).run([{**trial.feeds, **held}], [output])
    except RunError:
        return 1
    return measure(decided, expected, 0).share
